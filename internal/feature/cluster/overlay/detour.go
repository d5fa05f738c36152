package overlay

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/guard"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// A packet for a peer's own address, as for one of its mapped ports, would take the host's ordinary
// route. In a network that encrypts, it takes a detour through the tunnel if a container is at either end:
//
//   - A routing rule sends all that comes from this node's subnets to the network's own routing table.
//     That needs no firewall rule, so it outlasts a flush, and it covers ports that no peer has listed.
//   - The host's own packets take it only for a port that may be mapped, as detour_ports.go describes.
//     All its other traffic, and so its way to Nomad's servers, stays as it is.
//   - The nftables table marks what no routing rule can pick, such as the replies of another network's
//     container. A third rule sends marked packets to that table.
//
// The routing table leads each peer's own addresses into the tunnel. Behind each such route stands an
// unreachable one, which takes over when the link is lost.

// detour is how one network's packets find its routing table. It is the zero value if the network does not encrypt.
type detour struct {
	table uint32
	// mark is the value of markBits in a packet that is to take the table.
	mark uint32
	// label is on each connection that a peer's host has opened through the tunnel.
	label nft.Label
	// outerPorts are those of all the node's tunnels that encrypt.
	outerPorts []uint16
}

// The bits of a packet's mark that choose a detour. They tell a node's networks apart.
const (
	markShift = 28
	marks     = 7
	markBits  = guard.DetourBits
)

// detours returns the detour of each network that has one.
func detours(meshes []topology.Mesh) map[string]detour {
	// firstTable is far from the numbers that people choose.
	const firstTable = 0x6e << 24
	const firstLabel = 110
	encrypting := slices.DeleteFunc(slices.Clone(meshes), func(m topology.Mesh) bool { return !Encrypts(m.Tunnel) })
	var ports []uint16
	for _, m := range encrypting {
		ports = append(ports, m.Port)
	}
	all := map[string]detour{}
	for i, m := range encrypting {
		all[m.Network] = detour{
			table:      firstTable + uint32(i),
			mark:       uint32(i%marks+1) << markShift,
			label:      nft.Label(firstLabel + i%marks),
			outerPorts: ports,
		}
	}
	return all
}

// peerHost is a peer, with the addresses outside the ranges that mean it and no other node.
type peerHost struct {
	topology.Node
	addrs []netip.Addr
}

// peerHosts returns all peers. An address that several nodes have belongs to the one that is reached at
// it, if any. None of this node's own belongs to a peer.
func peerHosts(m topology.Mesh) []peerHost {
	holders := map[netip.Addr]int{}
	for _, peer := range m.Peers {
		for _, addr := range hostAddrs(m.Cluster, peer) {
			holders[addr]++
		}
	}
	taken := map[netip.Addr]bool{}
	for _, addr := range hostAddrs(m.Cluster, m.Self) {
		taken[addr] = true
	}

	hosts := make([]peerHost, len(m.Peers))
	for i, peer := range m.Peers {
		hosts[i].Node = peer
		for _, addr := range hostAddrs(m.Cluster, peer) {
			meansPeer := holders[addr] == 1 || model.HasAddr(peer.Addrs, addr)
			if meansPeer && !taken[addr] {
				taken[addr] = true
				hosts[i].addrs = append(hosts[i].addrs, addr)
			}
		}
	}
	return hosts
}

// hostAddrs returns a node's addresses outside the ranges, each once.
func hostAddrs(c topology.Cluster, n topology.Node) []netip.Addr {
	addrs := slices.DeleteFunc(append(n.AllAddrs(), n.Inside), func(addr netip.Addr) bool { return !c.CanBeOwn(addr) })
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}

// isTranslated reports whether addr is a NAT's, which the peer's kernel would not take for its own.
func (p peerHost) isTranslated(addr netip.Addr) bool {
	return p.Inside.IsValid() && addr == p.Endpoint()
}

// detourRoutes returns the routes in the network's own table, and in those of the peers' ranges of ports.
func (m linkedMesh) detourRoutes(addrs []rtnl.Addr) (routes []TaggedRoute) {
	if !Encrypts(m.Tunnel) {
		return nil
	}
	published := m.Self.AllAddrs()
	var own []netip.Prefix
	for _, a := range addrs {
		if slices.Contains(published, a.Addr()) && !a.Tentative() || a.Addr() == m.Self.Inside {
			own = append(own, a.Prefix)
		}
	}

	ownMTU := ContainerMTU(m.Cluster, m.Self)
	for _, peer := range peerHosts(m.Mesh) {
		tables := []uint32{m.detour.table}
		for _, ports := range peer.PortRanges {
			tables = append(tables, tableOfPorts(ports))
		}
		isOpen := m.tunnel.index != 0 && UsesTunnel(m.Membership, peer.Node)
		mtu := min(ownMTU, ContainerMTU(m.Cluster, peer.Node))
		for _, addr := range peer.addrs {
			if !m.Serves(model.FamilyOf(addr)) {
				continue
			}
			dst := model.HostPrefix(addr)
			source := m.sourceFor(addr, own)
			for _, table := range tables {
				routes = append(routes, TaggedRoute{Table: table, Dst: dst, Fallback: true})
				if isOpen {
					routes = append(routes, TaggedRoute{Table: table, Dst: dst, Link: m.tunnel.index, MTU: mtu, Src: source})
				}
			}
		}
	}
	return routes
}

// detourRules returns the routing rules for the range at index i of m.Ranges. They have no priorities yet.
func (m linkedMesh) detourRules(i int) (rules []routingRule) {
	if !Encrypts(m.Tunnel) {
		return nil
	}
	whole := m.Ranges[i].Subnet
	family := model.FamilyOf(whole.Addr())

	// Refusing a plain packet with a source in the range must not depend on the firewall either.
	for _, carrier := range m.Carriers() {
		rules = append(rules, routingRule{step: stepPlain, action: drop, from: whole, in: carrier})
	}
	// A peer that has lost its nftables table sends to the address of this node's NAT. That must not leave again.
	if outside := m.Self.Endpoint(); m.Self.Inside.IsValid() && model.FamilyOf(outside) == family {
		link := linkName(TransportOf(m.Tunnel), m.Network)
		rules = append(rules, routingRule{step: stepPlain, action: drop, to: model.HostPrefix(outside), in: link})
	}
	rules = append(rules,
		routingRule{step: stepContainers, from: m.Self.Subnets[i], table: m.detour.table},
		routingRule{step: stepMarked, mark: m.detour.mark, mask: markBits, table: m.detour.table},
		routingRule{step: stepEnd, action: goOn})
	return slices.Concat(rules, m.portRules(), m.errorRules(family))
}
