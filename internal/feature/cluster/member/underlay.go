package member

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// underlay is the link over which the other nodes reach this one.
type underlay struct {
	name  string
	index int
	// node is what the other nodes must be told of it. It has no ID, name or subnets.
	node topology.Node
	// otherAddrs are the machine's other addresses, on any link. omittedAddrs counts those beyond the limit.
	otherAddrs   []netip.Addr
	omittedAddrs int
}

// findUnderlay describes the link with its addresses. It keeps the published addresses while
// the link has them, so that a floating address moves nothing.
func findUnderlay(name string, c topology.Cluster, last topology.Membership) (*underlay, error) {
	link, err := underlayLink(name, last.Interface)
	if err != nil {
		return nil, err
	}
	all, err := rtnl.Host.Addrs(link.Index)
	if err != nil {
		return nil, err
	}
	node := topology.Node{MTU: link.MTU}
	for _, family := range model.Families {
		addr := steadyAddr(all, family, last.Self.Addr(family))
		// The first address can carry a tunnel for either family. A second is of use only to its own.
		needed := len(node.Addrs) == 0 || c.Serves(family)
		if addr.IsValid() && needed {
			node.Addrs = append(node.Addrs, addr)
		}
	}
	if len(node.Addrs) == 0 {
		return nil, underlayProblem("link %s has no address", link.Name)
	}
	node = overlay.Publish(c, node, *link)
	joined := node
	joined.Subnets = c.SubnetsAt(0) // any slot will do for the check
	if err := c.CheckNode(joined); err != nil {
		return nil, underlayProblem("link %s cannot serve: %v", link.Name, err)
	}
	found := &underlay{name: link.Name, index: link.Index, node: node}
	return found, found.addOtherAddrs(c)
}

// addOtherAddrs takes those of the underlay's own link first, since containers can surely reach them.
func (u *underlay) addOtherAddrs(c topology.Cluster) error {
	all, err := rtnl.Host.Addrs(0)
	var onLink, rest []netip.Addr
	for _, a := range all {
		switch {
		case !c.CanBeOwn(a.Addr()) || model.HasAddr(u.node.Addrs, a.Addr()):
		case a.Link == u.index:
			onLink = append(onLink, a.Addr())
		default:
			rest = append(rest, a.Addr())
		}
	}
	others := model.Union(nil, slices.Concat(onLink, rest)...)
	u.otherAddrs = others[:min(len(others), topology.MostOtherAddrs)]
	u.omittedAddrs = len(others) - len(u.otherAddrs)
	slices.SortFunc(u.otherAddrs, netip.Addr.Compare)
	return err
}

// underlayLink takes the configured link, or else the default route's, or else the one that
// the node has published before. Either name may be empty.
func underlayLink(configured, published string) (*model.Link, error) {
	if configured == "" {
		link, err := hostnet.Uplink()
		if link != nil || err != nil {
			return link, err
		}
	}
	name := cmp.Or(configured, published)
	if name == "" {
		return nil, underlayProblem("the host has no default route")
	}
	link, err := rtnl.Host.LinkNamed(name)
	if link == nil && err == nil {
		return nil, underlayProblem("the host has no link %s", name)
	}
	return link, err
}

func underlayProblem(format string, args ...any) error {
	const fix = "bring it up, or name the link that leads to the other nodes in cluster.interface"
	return cluster.Problemf(cluster.HostProblem, fix, format, args...)
}

// steadyAddr returns last if the link still has it, and otherwise its first address that is meant to last.
func steadyAddr(all []rtnl.Addr, family model.Family, last netip.Prefix) (found netip.Prefix) {
	const fleeting = unix.IFA_F_TEMPORARY | unix.IFA_F_TENTATIVE | unix.IFA_F_DEPRECATED // the first is also IPv4's "secondary"
	for _, a := range slices.Backward(all) {
		if a.Addr() == last.Addr() {
			return a.Prefix
		}
		if model.FamilyOf(a.Addr()) == family && a.Addr().IsGlobalUnicast() && a.Flags&fleeting == 0 {
			found = a.Prefix
		}
	}
	return found
}

// checkOverlaps fails if routes for the ranges would take over one of the host's networks. A
// wider route through a router is no such network.
func checkOverlaps(store ledger.Store, n *config.Network) error {
	addrs, addrsErr := rtnl.Host.Addrs(0)
	routes, routesErr := hostnet.MainRoutes()
	ours, oursErr := overlay.TaggedRoutes()
	bridge, bridgeErr := rtnl.Host.LinkNamed(n.Find(config.TypeBridge).Link.Bridge)
	if err := errors.Join(addrsErr, routesErr, oursErr, bridgeErr); err != nil {
		return err
	}
	own := cmp.Or(bridge, &model.Link{}).Index
	tagged := map[netip.Prefix]bool{}
	for _, route := range ours {
		tagged[route.Dst] = true
	}
	others, _ := cluster.FilesIn(store).Memberships() // their own members report them
	for _, whole := range n.Spans {
		overlap := func(what string) error {
			const fix = "choose cluster.ranges that no node's `ip route` shows"
			return cluster.Problemf(cluster.HostProblem, fix, "range %s overlaps %s", whole, what)
		}
		for _, a := range addrs {
			if a.Link != own && whole.Overlaps(a.Prefix) {
				return overlap(fmt.Sprintf("the network of the host's address %s", a.Prefix))
			}
		}
		for _, r := range routes {
			foreign := r.Link.Index != own && !tagged[r.To]
			inside := r.To.Bits() >= whole.Bits() && whole.Overlaps(r.To)
			if foreign && inside {
				return overlap(fmt.Sprintf("the host's route to %s on %s", r.To, r.Link.Name))
			}
		}
		for _, other := range others {
			if other.Network != n.Name && slices.ContainsFunc(other.Prefixes(), whole.Overlaps) {
				return overlap("that of cluster network " + other.Network)
			}
		}
	}
	return nil
}
