package overlay

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
)

// A packet for a peer's own address, as for one of its mapped ports, would take the host's ordinary
// route. In a network that encrypts, it takes a detour through the tunnel if a container is at either end:
//
//   - A routing rule sends all that comes from this node's subnets to the network's own routing table.
//     That needs no firewall rule, so it outlasts a flush, and it covers ports that no peer has listed.
//   - The host's own packets take that table only if they are for a listed port, for which the nftables
//     table marks them. All its other traffic, and so its way to Nomad's servers, stays as it is.
//
// The routing table leads each peer's own addresses into the tunnel. Behind each such route stands an
// unreachable one, which takes over when the link is lost.

// detour is how one network's packets find its routing table. It is the zero value if the network does not encrypt.
type detour struct {
	table uint32
	// mark is the value of markBits in a packet that is to take the table.
	mark uint32
}

// The bits of a packet's mark that choose a detour. They tell a node's networks apart.
const (
	markShift        = 28
	marks            = 7
	markBits  uint32 = marks << markShift
)

// detours returns the detour of each network that has one.
func detours(meshes []topology.Mesh) map[string]detour {
	// firstTable is far from the numbers that people choose.
	const firstTable = 0x6e << 24
	all := map[string]detour{}
	var taken uint32
	for _, m := range meshes {
		if Encrypts(m.Tunnel) {
			all[m.Network] = detour{table: firstTable + taken, mark: (taken%marks + 1) << markShift}
			taken++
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

// detourRoutes returns the routes in the network's own table.
func (m linkedMesh) detourRoutes() (routes []TaggedRoute) {
	if !Encrypts(m.Tunnel) {
		return nil
	}
	ownMTU := ContainerMTU(m.Cluster, m.Self)
	for _, peer := range peerHosts(m.Mesh) {
		isOpen := m.tunnel.index != 0 && UsesTunnel(m.Membership, peer.Node)
		mtu := min(ownMTU, ContainerMTU(m.Cluster, peer.Node))
		for _, addr := range peer.addrs {
			if !m.Serves(model.FamilyOf(addr)) {
				continue
			}
			dst := model.HostPrefix(addr)
			routes = append(routes, TaggedRoute{Table: m.detour.table, Dst: dst, Fallback: true})
			if isOpen && !peer.isTranslated(addr) {
				routes = append(routes, TaggedRoute{Table: m.detour.table, Dst: dst, Link: m.tunnel.index, MTU: mtu})
			}
		}
	}
	return routes
}

// routingRules returns the rules that lead to the network's own table. It adds those that refuse to
// forward a plain packet with a source in the ranges, which must not depend on the firewall either.
func (m linkedMesh) routingRules() (rules []routingRule) {
	if !Encrypts(m.Tunnel) {
		return nil
	}
	for i, r := range m.Ranges {
		family := model.FamilyOf(r.Subnet.Addr())
		for _, carrier := range m.Carriers() {
			rules = append(rules, routingRule{priority: priorityOfPlain, family: family, from: r.Subnet, in: carrier})
		}
		rules = append(rules,
			routingRule{priority: priorityOfContainers, family: family, from: m.Self.Subnets[i], table: m.detour.table},
			routingRule{priority: priorityOfMarked, family: family, mark: m.detour.mark, mask: markBits, table: m.detour.table})
	}
	return rules
}
