package overlay

import (
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// way is a mesh with the indexes of its links. One that is missing or down has 0.
type way struct {
	topology.Mesh
	tunnel, carrier int
}

func (r *run) wayOf(m topology.Mesh) way {
	w := way{Mesh: m}
	if m.Tunnel != topology.TunnelNever {
		w.tunnel = r.tunnel(m)
	}
	if len(m.Peers) == 0 {
		return w
	}
	if link, err := rtnl.Host.LinkNamed(m.Interface); !r.fail("look for "+m.Interface, err) && link != nil && link.Up {
		w.carrier = link.Index
	}
	return w
}

// routes returns those that the kernel can take as the host is now. A link or an address
// that is gone has taken its routes along, and they are missing only once it is back.
func (w way) routes(addrs []rtnl.Addr) (routes []TaggedRoute) {
	for i, own := range w.Self.Subnets {
		// Or packets for a subnet that no peer has would follow the default route.
		routes = append(routes, TaggedRoute{Table: unix.RT_TABLE_MAIN, Dst: w.Ranges[i].Subnet})
		family, gateway := model.FamilyOf(own.Addr()), model.GatewayOf(own)
		if !slices.ContainsFunc(addrs, func(a rtnl.Addr) bool { return a.Addr() == gateway && !a.Tentative() }) {
			continue
		}
		onLAN := slices.ContainsFunc(addrs, func(a rtnl.Addr) bool { return a.Link == w.carrier && a.Masked() == w.Self.Addr(family).Masked() })
		for _, peer := range w.Peers {
			route := TaggedRoute{Table: unix.RT_TABLE_MAIN, Dst: peer.Subnets[i], Src: gateway, MTU: min(w.ContainerMTU(w.Self), w.ContainerMTU(peer))}
			node := peer.Addr(family).Addr()
			switch path := w.PathTo(peer, family); {
			case path == topology.Direct && onLAN:
				route.Link, route.Gateway = w.carrier, node
				routes = append(routes, route)
			case path == topology.VXLAN && w.tunnel != 0:
				route.Link, route.Gateway, route.OnLink = w.tunnel, nextHop(peer, route.Dst), family == model.IPv4
				if routes = append(routes, route); w.TunnelsToNodes() && node.IsValid() {
					route.Table, route.Dst = nodeTable(w.Mesh), model.HostPrefix(node)
					routes = append(routes, route)
				}
			}
		}
	}
	return routes
}

func (r *run) routes(ways []way) {
	addrs, err := rtnl.Host.Addrs(0)
	have, listErr := TaggedRoutes()
	if r.fail("read the host's addresses", err) || r.fail("read the routes to other nodes", listErr) {
		return
	}
	type key struct {
		table uint32
		dst   netip.Prefix
	}
	keyOf := func(route TaggedRoute) key { return key{route.Table, route.Dst} }
	var want []TaggedRoute
	taken := map[key]bool{}
	for _, w := range ways {
		for _, route := range w.routes(addrs) {
			if !taken[keyOf(route)] { // a node that is gone may have left its address to another
				want, taken[keyOf(route)] = append(want, route), true
			}
		}
	}
	describe := func(state string) func(TaggedRoute) string {
		return func(route TaggedRoute) string {
			return fmt.Sprintf("the cluster's route to %s is %s", route.Dst, state)
		}
	}
	missing, stale := differ(want, have, keyOf)
	changeAll(r, missing, describe("missing"), TaggedRoute.Replace)
	changeAll(r, stale, describe("stale"), TaggedRoute.Delete)
}
