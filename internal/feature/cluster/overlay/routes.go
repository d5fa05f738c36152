package overlay

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// linkedMesh is a mesh with the links that its routes lead through.
type linkedMesh struct {
	topology.Mesh
	detour detour
	tunnel tunnel
	// carrier is the index of the cluster's interface. It is 0 if that is missing or down.
	carrier int
}

// openLinks opens a mesh's tunnel, if it has one, and finds the cluster's interface.
func openLinks(r *run, linked linkedMesh, keys Keys) linkedMesh {
	m := linked.Mesh
	if t := TransportOf(m.Tunnel); t != nil {
		linked.tunnel = t.open(r, m, keys)
	}
	if len(m.Peers) == 0 {
		return linked
	}
	link, err := rtnl.Host.LinkNamed(m.Interface)
	if err != nil {
		r.fail("look for "+m.Interface, err)
	} else if link != nil && link.Up {
		linked.carrier = link.Index
	}
	return linked
}

func syncRoutes(r *run, meshes []linkedMesh) {
	addrs, err := rtnl.Host.Addrs(0)
	if err != nil {
		r.fail("read the host's addresses", err)
		return
	}
	have, err := TaggedRoutes()
	if err != nil {
		r.fail("read the routes to other nodes", err)
		return
	}
	name := func(route TaggedRoute) string { return fmt.Sprintf("the cluster's route to %s", route.Dst) }
	missing, stale := differ(wantedRoutes(meshes, addrs), have, TaggedRoute.key)
	if anyIncomplete(meshes) {
		stale = slices.DeleteFunc(stale, func(route TaggedRoute) bool { return route.Fallback })
	}
	changeAll(r, missing, name, "missing", TaggedRoute.Replace)
	changeAll(r, stale, name, "stale", TaggedRoute.Delete)
}

// anyIncomplete reports whether some peers may be unknown. What keeps containers from sending them plain
// packets must then stay.
func anyIncomplete(meshes []linkedMesh) bool {
	return slices.ContainsFunc(meshes, func(m linkedMesh) bool { return m.Incomplete })
}

// wantedRoutes returns the routes that the kernel can take while the host has these addresses. A link
// or an address that is gone has taken its routes along, and they count as missing only once it is back.
func wantedRoutes(meshes []linkedMesh, addrs []rtnl.Addr) (want []TaggedRoute) {
	for _, m := range meshes {
		for i := range m.Self.Subnets {
			want = append(want, m.routesInRange(i, addrs)...)
		}
		want = append(want, m.detourRoutes(addrs)...)
	}
	// Networks that encrypt share the tables of the ports, and the first that leads to a peer counts.
	return distinct(want, TaggedRoute.key)
}

// routesInRange returns the routes for the range at index i of m.Ranges.
func (m linkedMesh) routesInRange(i int, addrs []rtnl.Addr) []TaggedRoute {
	// The range as a whole is unreachable, or packets for a subnet that no peer has would follow the default route.
	routes := []TaggedRoute{{Table: unix.RT_TABLE_MAIN, Dst: m.Ranges[i].Subnet}}

	// The host's own packets to other nodes' containers come from the gateway's address.
	source := model.GatewayOf(m.Self.Subnets[i])
	hasSource := slices.ContainsFunc(addrs, func(a rtnl.Addr) bool { return a.Addr() == source && !a.Tentative() })
	if !hasSource {
		return routes
	}
	family := model.FamilyOf(source)
	lan := m.Self.Addr(family).Masked()
	isOnLAN := slices.ContainsFunc(addrs, func(a rtnl.Addr) bool { return a.Link == m.carrier && a.Masked() == lan })
	ownMTU := ContainerMTU(m.Cluster, m.Self)

	for _, peer := range m.Peers {
		route := TaggedRoute{Table: unix.RT_TABLE_MAIN, Dst: peer.Subnets[i], Src: source, MTU: min(ownMTU, ContainerMTU(m.Cluster, peer))}
		peerAddr := peer.Addr(family).Addr()
		path := PathTo(m.Membership, peer, route.Dst)
		switch {
		case path == Direct && isOnLAN:
			route.Link = m.carrier
			route.Gateway = peerAddr
			routes = append(routes, route)
		case path.IsTunnel() && m.tunnel.index != 0:
			route.Link = m.tunnel.index
			route.Gateway = TransportOf(m.Tunnel).nextHop(peer, route.Dst)
			route.OnLink = route.Gateway.Is4()
			routes = append(routes, route)
		}
	}
	return routes
}
