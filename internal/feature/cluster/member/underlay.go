package member

import (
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
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// underlay is how the other nodes reach this one.
type underlay struct {
	placement
	// index is that of the link that has the node's addresses.
	index int
	// node is what the other nodes must be told of it. It has no ID, name or subnets.
	node topology.Node
	// otherAddrs are the machine's other addresses, on any link. omittedAddrs counts those beyond the limit.
	otherAddrs   []netip.Addr
	omittedAddrs int
}

// placement is what only this node needs to know of its underlay. The fields are those of a Membership.
type placement struct {
	name    string
	uplinks []string
	former  []netip.Addr
}

func (p placement) addTo(m *topology.Membership) {
	m.Interface = p.name
	m.Uplinks = p.uplinks
	m.Former = p.former
}

// lookAtUnderlay sets m.link, unless that is still good. No event tells of the routes from which
// uplinks are found, so a node that has some looks each time.
func (m *member) lookAtUnderlay() (err error) {
	if m.link != nil && m.link.uplinks == nil {
		return nil
	}
	f := finder{settings: m.settings(), cluster: m.inForce.Cluster, last: m.mesh.Membership, locate: m.Locate}
	for _, n := range m.directory.SharedNodes() {
		if n.ID != m.id {
			f.peers = append(f.peers, n)
		} else if f.last.Self.Addrs == nil {
			f.last.Self = n // The node has lost its files, and the servers remember its address.
		}
	}
	m.link, err = f.find()
	return err
}

// finder chooses the node's link and addresses.
type finder struct {
	settings *cluster.Settings
	cluster  topology.Cluster
	// last is zero for a node that has never joined.
	last   topology.Membership
	peers  []topology.Node
	locate func() conflist.Locations
	// addrs are those of the host's addresses that other nodes could use. find sets them.
	addrs []rtnl.Addr
}

func (f finder) find() (*underlay, error) {
	all, err := rtnl.Host.Addrs(0)
	if err != nil {
		return nil, err
	}
	f.addrs = slices.DeleteFunc(all, func(a rtnl.Addr) bool {
		return !f.cluster.CanBeOwn(a.Addr()) || a.Flags&unix.IFA_F_DADFAILED != 0
	})
	told, err := f.toldAddr()
	if err != nil {
		return nil, err
	}
	link, err := f.chooseLink(told)
	if err != nil {
		return nil, err
	}

	u := &underlay{placement: placement{name: link.Name}, index: link.Index, node: topology.Node{MTU: link.MTU}}
	if err := f.addAddrs(&u.node, link, told); err != nil {
		return nil, err
	}
	if carriesNothing(link) {
		if err := f.addUplinks(u); err != nil {
			return nil, err
		}
	}
	history := preference{last: f.last.Self.LocalEndpoint(), former: f.last.Former}
	u.former = history.formerAfter(u.node.LocalEndpoint(), f.own(history.last) != nil)

	u.node = overlay.Publish(f.cluster, u.node, *link)
	joined := u.node
	joined.Subnets = f.cluster.SubnetsAt(0) // any slot will do for the check
	if err := f.cluster.CheckNode(joined); err != nil {
		return nil, underlayProblem("link %s cannot serve: %v", link.Name, err)
	}
	return u, u.addOtherAddrs(f.cluster)
}

// own returns nil unless the host has the address.
func (f finder) own(addr netip.Addr) *rtnl.Addr {
	if at := slices.IndexFunc(f.addrs, func(a rtnl.Addr) bool { return a.Addr() == addr }); at >= 0 {
		return &f.addrs[at]
	}
	return nil
}

func (f finder) hasAddr(link *model.Link) bool {
	return link != nil && slices.ContainsFunc(f.addrs, func(a rtnl.Addr) bool { return a.Link == link.Index })
}

// addAddrs gives the node its addresses. If told is valid, it becomes the first.
func (f finder) addAddrs(node *topology.Node, link *model.Link, told netip.Addr) error {
	for _, family := range model.Families {
		addr := f.bestAddr(link, family)
		switch {
		case !told.IsValid():
		case model.FamilyOf(told) != family:
			if family == model.IPv4 {
				continue // It would come before the one that peers are to use.
			}
		case f.own(told) != nil:
			addr = prefixOn(link, *f.own(told))
		case addr.IsValid():
			node.Inside = addr.Addr()
			addr = model.HostPrefix(told)
		default:
			return underlayProblem("link %s has no IPv%d address that a router could translate %s to", link.Name, family, told)
		}
		// The first address can carry a tunnel for either family. A second is of use only to its own.
		needed := len(node.Addrs) == 0 || f.cluster.Serves(family)
		if addr.IsValid() && needed {
			node.Addrs = append(node.Addrs, addr)
		}
	}
	if len(node.Addrs) == 0 {
		return underlayProblem("link %s has no address outside the ranges", link.Name)
	}
	return nil
}

// bestAddr is not valid if the link has no address of the family.
func (f finder) bestAddr(link *model.Link, family model.Family) netip.Prefix {
	addrs := slices.DeleteFunc(slices.Clone(f.addrs), func(a rtnl.Addr) bool {
		return a.Link != link.Index || model.FamilyOf(a.Addr()) != family
	})
	if len(addrs) == 0 {
		return netip.Prefix{}
	}
	p := preference{last: f.last.Self.Addr(family).Addr(), former: f.last.Former, source: f.sourceOn(link, family)}
	if p.last == f.last.Self.Endpoint() {
		p.last = f.last.Self.LocalEndpoint()
	}
	return prefixOn(link, p.best(addrs))
}

// prefixOn leaves out an address's subnet unless the link leads to neighbours in it.
func prefixOn(link *model.Link, a rtnl.Addr) netip.Prefix {
	if a.Link != link.Index || carriesNothing(link) {
		return model.HostPrefix(a.Addr())
	}
	return a.Prefix
}

// addUplinks notes the links that carry the packets of an address on lo or a dummy, and their MTU.
func (f finder) addUplinks(u *underlay) error {
	from := u.node.LocalEndpoint()
	links, err := f.uplinksOf(from)
	if err != nil {
		return err
	}
	if len(links) == 0 {
		return underlayProblem("no route leads from %s on %s to other nodes", from, u.name)
	}
	u.node.MTU = links[0].MTU
	for _, link := range links {
		u.uplinks = append(u.uplinks, link.Name)
		u.node.MTU = min(u.node.MTU, link.MTU)
	}
	return nil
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

func underlayProblem(format string, args ...any) error {
	const fix = "bring it up, or name the link that leads to the other nodes in cluster.interface"
	return topology.Problemf(topology.HostProblem, fix, format, args...)
}

// ownLinks returns the indexes of the links that may have a network's gateways. The node may be about to
// switch between a bridge and routed veths, so it has those of both.
func ownLinks(store ledger.Store, n *config.Network) (map[int]bool, error) {
	names := []string{n.VethEntry().Link.Bridge, topology.BridgeName(n.Name), plan.GatewayHolderName(n.Name)}
	if stored := store.Network(n.Name); stored != nil {
		names = append(names, stored.Links.SharedNames()...)
	}
	links, err := rtnl.Host.Links()
	own := map[int]bool{}
	for _, link := range links {
		isRoutedVeth := link.Kind == "veth" && link.ParentNS != model.NoNSID && model.PTPLinks.Matches(link.Name)
		own[link.Index] = isRoutedVeth || slices.Contains(names, link.Name)
	}
	return own, err
}

// checkOverlaps fails if routes for the ranges would take over one of the host's networks. A
// wider route through a router is no such network.
func checkOverlaps(store ledger.Store, n *config.Network) error {
	addrs, addrsErr := rtnl.Host.Addrs(0)
	routes, routesErr := hostnet.MainRoutes()
	ours, oursErr := overlay.TaggedRoutes()
	own, ownErr := ownLinks(store, n)
	if err := errors.Join(addrsErr, routesErr, oursErr, ownErr); err != nil {
		return err
	}
	tagged := map[netip.Prefix]bool{}
	for _, route := range ours {
		tagged[route.Dst] = true
	}
	others, _ := cluster.FilesIn(store).Memberships() // their own members report them
	for _, whole := range n.Spans {
		overlap := func(what string) error {
			const fix = "choose cluster.ranges that no node's `ip route` shows"
			return topology.Problemf(topology.HostProblem, fix, "range %s overlaps %s", whole, what)
		}
		for _, a := range addrs {
			if !own[a.Link] && whole.Overlaps(a.Prefix) {
				return overlap(fmt.Sprintf("the network of the host's address %s", a.Prefix))
			}
		}
		for _, r := range routes {
			foreign := !own[r.Link.Index] && !tagged[r.To]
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
