package overlay

import (
	"math"
	"net/netip"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
)

// A host cannot tell a peer's mapped port from that peer's own service. So each node publishes the ranges in
// which its ports may be mapped, and a packet between two nodes takes the tunnel if its port at either end is in
// that node's ranges. Both nodes decide alike, so the two directions take the same way, as rp_filter demands.
//
// Each range has a routing rule, and a table with the peers that publish it. Most nodes have the same few.

// tableOfPorts returns the routing table for a range. Should two ranges get the same, more is encrypted.
func tableOfPorts(ports topology.PortRange) uint32 {
	const firstTable, widths = 0x6f << 24, 251
	width := uint32(ports.Last - ports.First)
	return firstTable | (width%widths)<<16 | uint32(ports.First)
}

// nomadPorts are the TCP ports of Nomad's API, RPC and gossip. They never depend on the tunnel, whichever port
// their client has, since a node needs them to mend the tunnel.
var nomadPorts = topology.PortRange{First: 4646, Last: 4648}

// portRules returns the routing rules that choose by port, for one family.
func (m linkedMesh) portRules() []routingRule {
	rules := []routingRule{
		// The tunnel's own packets may be for any port, if a NAT has chosen that.
		{step: stepPastPorts, action: skipPorts, in: loopback, protocol: unix.IPPROTO_UDP, srcPorts: onePort(m.Port)},
		{step: stepPastPorts, action: skipPorts, in: loopback, protocol: unix.IPPROTO_TCP, srcPorts: nomadPorts},
		{step: stepPastPorts, action: skipPorts, in: loopback, protocol: unix.IPPROTO_TCP, dstPorts: nomadPorts},
	}
	// The peers would not take another machine's packets from the tunnel.
	for _, carrier := range m.Carriers() {
		rules = append(rules, routingRule{step: stepPastPorts, action: skipPorts, in: carrier})
	}

	for _, ports := range m.Self.PortRanges {
		if ports, ok := selectable(ports); ok {
			rules = append(rules, routingRule{step: stepPorts, in: loopback, srcPorts: ports, table: m.detour.table})
		}
	}
	seen := map[topology.PortRange]bool{}
	for _, peer := range m.Peers {
		for _, published := range peer.PortRanges {
			if ports, ok := selectable(published); ok && !seen[published] {
				rules = append(rules, routingRule{step: stepPorts, dstPorts: ports, table: tableOfPorts(published)})
			}
			seen[published] = true
		}
	}
	return rules
}

func onePort(port uint16) topology.PortRange { return topology.PortRange{First: port, Last: port} }

// selectable leaves out the last port, which no routing rule can name. The nftables table's mark covers it.
func selectable(ports topology.PortRange) (_ topology.PortRange, ok bool) {
	ports.Last = min(ports.Last, math.MaxUint16-1)
	return ports, ports.First <= ports.Last
}

// errorRules send the host's ICMP errors for peers through the tunnel, since each quotes the packet that it
// is about. To a routing rule, a message's type and code are its destination port.
func (m linkedMesh) errorRules(family model.Family) (rules []routingRule) {
	types := func(first, last uint16) topology.PortRange {
		return topology.PortRange{First: first << 8, Last: last<<8 | math.MaxUint8}
	}
	protocol := unix.IPPROTO_ICMP
	errorTypes := []topology.PortRange{types(3, 5), types(11, 12)}
	if family == model.IPv6 {
		protocol = unix.IPPROTO_ICMPV6
		errorTypes = []topology.PortRange{types(1, 4)}
	}
	for _, ports := range errorTypes {
		rules = append(rules, routingRule{step: stepPorts, in: loopback, protocol: protocol, dstPorts: ports, table: m.detour.table})
	}
	return rules
}

// sourceFor returns the address from which the host is to reach a peer's, since the tunnel's link has none:
// its own in the same subnet, or else the one that the cluster knows it by. own are the host's addresses.
func (m linkedMesh) sourceFor(to netip.Addr, own []netip.Prefix) netip.Addr {
	usual := m.Self.Addr(model.FamilyOf(to)).Addr()
	if usual == m.Self.Endpoint() {
		usual = m.Self.LocalEndpoint()
	}
	var source netip.Addr
	for _, prefix := range own {
		isUsual := prefix.Addr() == usual
		switch {
		case isUsual && prefix.Contains(to):
			return usual
		case isUsual && !source.IsValid():
			source = usual
		case prefix.Contains(to) && (!source.IsValid() || source == usual):
			source = prefix.Addr()
		}
	}
	return source
}
