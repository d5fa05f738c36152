package member

import (
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// This file asks the kernel how it would reach the other nodes. Nothing is sent.

// beyond has a reserved address of each family, to which only a default route leads.
var beyond = map[model.Family]netip.Addr{
	model.IPv4: netip.MustParseAddr("240.0.0.1"),
	model.IPv6: netip.MustParseAddr("2001:db8:ffff:ffff::1"),
}

// peerAddrs returns the addresses of a few peers, taken evenly from all.
func (f finder) peerAddrs(family model.Family) (addrs []netip.Addr) {
	const most = 16
	for group := range slices.Chunk(f.peers, 1+len(f.peers)/most) {
		if addr := group[0].Addr(family).Addr(); addr.IsValid() {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// destinations returns peerAddrs, and after them an address that stands for the nodes to come.
func (f finder) destinations(family model.Family) []netip.Addr {
	return append(f.peerAddrs(family), beyond[family])
}

// sourceOn returns the address that the kernel picks for packets to the other nodes on a link. It is
// not valid if the link has no route for them.
func (f finder) sourceOn(link *model.Link, family model.Family) netip.Addr {
	var q rtnl.Query
	if !carriesNothing(link) {
		q.Out = link.Index
	}
	for _, q.Dst = range f.destinations(family) {
		_, noRoute := rtnl.Match(q)
		way, err := rtnl.Lookup(q)
		if noRoute == nil && err == nil && !way.Local {
			return way.Src
		}
	}
	return netip.Addr{}
}

// leadsToPeers reports whether the kernel reaches any other node from one of a link's addresses.
func (f finder) leadsToPeers(link *model.Link) bool {
	for _, addr := range slices.Concat(f.peerAddrs(model.IPv4), f.peerAddrs(model.IPv6)) {
		way, err := rtnl.Lookup(rtnl.Query{Dst: addr})
		source := f.own(way.Src)
		fromLink := source != nil && source.Link == link.Index
		if err == nil && !way.Local && fromLink {
			return true
		}
	}
	return false
}

// uplinksOf returns, in the order of their names, the links that carry packets from an address to the
// other nodes. The default route counts only while no peer has a route.
func (f finder) uplinksOf(from netip.Addr) (uplinks []model.Link, err error) {
	family := model.FamilyOf(from)
	var indexes []int
	for _, to := range f.destinations(family) {
		if to == beyond[family] && len(indexes) > 0 {
			break
		}
		route, _ := rtnl.Match(rtnl.Query{Src: from, Dst: to}) // A peer without a route adds no link.
		indexes = model.Union(indexes, route.Links...)
	}
	for _, index := range indexes {
		link, err := rtnl.Host.LinkAt(index)
		if err != nil {
			return nil, err
		}
		if link != nil && !carriesNothing(link) {
			uplinks = append(uplinks, *link)
		}
	}
	slices.SortFunc(uplinks, func(a, b model.Link) int { return strings.Compare(a.Name, b.Name) })
	return uplinks, nil
}
