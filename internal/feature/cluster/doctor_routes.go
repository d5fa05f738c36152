package cluster

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// This file asks the kernel where it would send the packets for each peer. Nothing is sent.

// misroute is what is wrong with the host's routes to some peers.
type misroute struct {
	cause string
	// fix may have eachPeer in the place of a peer's address.
	fix string
}

const eachPeer = "$peer"

// checkRoutes reports the peers for which the host's routes are wrong, and blames their subnets on that.
func (e *examination) checkRoutes(m topology.Mesh) {
	var kinds []misroute
	peers := map[misroute][]topology.Node{}
	for _, peer := range m.Peers {
		for _, subnet := range peer.Subnets {
			found := e.misrouteTo(m.Membership, peer, subnet)
			if found == nil {
				continue
			}
			e.blamed[subnet] = survey.RouteWrong
			kinds = model.Union(kinds, *found)
			peers[*found] = append(peers[*found], peer)
		}
	}
	for _, kind := range kinds {
		f := survey.Finding{Severity: survey.Error, Code: survey.RouteWrong, Network: m.Network, Cause: kind.cause, Fix: kind.fix}
		var addrs []string
		for _, peer := range peers[kind] {
			addrs = model.Union(addrs, peer.Endpoint().String())
			f.Details = model.Union(f.Details, fmt.Sprintf("node %q at %s", peer.Name, peer.Endpoint()))
		}
		if len(addrs) == 1 {
			f.Fix = strings.ReplaceAll(f.Fix, eachPeer, addrs[0])
		} else if strings.Contains(f.Fix, eachPeer) {
			f.Fix = fmt.Sprintf("for peer in %s; do %s; done", strings.Join(addrs, " "), f.Fix)
		}
		e.Report(f)
	}
}

// misrouteTo returns nil if the routes to one subnet of a peer are as they should be.
func (e *examination) misrouteTo(m topology.Membership, peer topology.Node, subnet netip.Prefix) *misroute {
	path := overlay.PathTo(m, peer, subnet)
	if path == overlay.NoPath {
		return nil // The agent reports that there is no path.
	}
	if path.IsTunnel() && peer.Endpoint().BitLen() == m.Self.Endpoint().BitLen() {
		if found := e.outerMisroute(m, peer.Endpoint()); found != nil {
			return found
		}
	}
	if e.Drifted(model.LinkDrift) {
		return nil // Our own route may be missing, which is reported as that.
	}
	return e.innerMisroute(m, subnet, overlay.LinkOf(m, path))
}

// innerMisroute follows the host's and a container's packet for a peer's subnet, which must leave on link.
func (e *examination) innerMisroute(m topology.Membership, subnet netip.Prefix, link string) *misroute {
	at := slices.IndexFunc(m.Prefixes(), subnet.Overlaps)
	whole := m.Ranges[at].Subnet
	container := model.GatewayOf(m.Self.Subnets[at]).Next()
	queries := []rtnl.Query{{Dst: model.GatewayOf(subnet)}}
	if bridge, err := rtnl.Lookup(rtnl.Query{Dst: container}); err == nil {
		queries = append(queries, rtnl.Query{Src: container, In: bridge.Link, Dst: model.GatewayOf(subnet).Next()})
	}
	for _, q := range queries {
		way, err := rtnl.Lookup(q)
		taken := e.linkName(way.Link)
		if err != nil || taken == link {
			continue
		}
		cause := fmt.Sprintf("table %s sends packets for other nodes in %s out of %s, and not out of %s",
			trace.TableName(way.Table), whole, taken, link)
		if way.Table != unix.RT_TABLE_MAIN {
			return &misroute{cause, e.mainTableCommand(whole.Addr(), whole.String())}
		}
		// A wider route means that ours is missing, as it is while its link is down.
		if route, err := rtnl.Match(q); err == nil && route.Dst.Bits() >= subnet.Bits() {
			return &misroute{cause, fmt.Sprintf("ip route del %s dev %s", route.Dst, conflist.Quote(taken))}
		}
	}
	return nil
}

// outerMisroute follows one of the tunnel's own packets to a peer's address.
func (e *examination) outerMisroute(m topology.Membership, to netip.Addr) *misroute {
	from := m.Self.LocalEndpoint()
	if way, err := rtnl.Lookup(rtnl.Query{Dst: from}); err != nil || !way.Local {
		return &misroute{
			fmt.Sprintf("the other nodes know this one at %s, which %s no longer has", from, m.Interface),
			"give it that address again, or see in the log of " + agentName + " why it has not told them of another",
		}
	}
	q := rtnl.Query{Src: from, Dst: to, Protocol: unix.IPPROTO_UDP, DstPort: m.Port}
	usual, usualErr := rtnl.Lookup(q)
	bound, _ := overlay.BoundLink(m) // A link that cannot be read has no address either.
	if bound == 0 || !overlay.TransportOf(m.Tunnel).Traits().Pinned {
		if usualErr == nil {
			return nil
		}
		return &misroute{fmt.Sprintf("the host has no route to these nodes: %v", usualErr), "restore the route that leads to them"}
	}

	q.Out = bound
	route, err := rtnl.Match(q)
	hasRoute := err == nil && slices.Contains(route.Links, bound)
	isUsual := usualErr == nil && usual.Link == bound
	if !hasRoute {
		return e.offInterface(m, rtnl.Query{Dst: to, Out: bound}, usual, usualErr == nil)
	}
	if to.Is4() && !isUsual && checksReversePath(m.Interface) {
		return &misroute{
			fmt.Sprintf("rp_filter drops what these nodes send to %s, since the best route to them is on another link", m.Interface),
			survey.SetSysctls(conflist.Quote(string(sysctl.IPv4(m.Interface, "rp_filter")) + "=2")),
		}
	}
	return nil
}

// offInterface describes a peer to which the tunnel has no route on the cluster's interface. onLink asks
// for any route on that link. usual is where other packets go, if the peer is routed at all.
func (e *examination) offInterface(m topology.Membership, onLink rtnl.Query, usual rtnl.Way, routed bool) *misroute {
	found := &misroute{
		cause: fmt.Sprintf("the tunnel keeps to %s, on which the host has no route to these nodes", m.Interface),
		fix:   "restore the route to them on " + m.Interface,
	}
	if routed {
		other := e.linkName(usual.Link)
		found.cause += fmt.Sprintf("; table %s sends their packets out of %s", trace.TableName(usual.Table), other)
		found.fix += fmt.Sprintf(", or if they reach this node on %s, set cluster.interface to that here", other)
	}
	// IPv6 takes the best route even if the tunnel's link has one too.
	way, err := rtnl.Lookup(onLink)
	switch {
	case err != nil || !way.Gateway.IsValid() || !routed:
	case usual.Table != unix.RT_TABLE_MAIN && way.Table == unix.RT_TABLE_MAIN:
		found.fix = e.mainTableCommand(onLink.Dst, eachPeer)
	default:
		found.fix = fmt.Sprintf("ip route add %s via %s dev %s", eachPeer, way.Gateway, conflist.Quote(m.Interface))
	}
	return found
}

// checksReversePath reports whether rp_filter is strict on a link. The greater of two settings counts.
func checksReversePath(link string) bool {
	all, _ := sysctl.IPv4("all", "rp_filter").Get() // One that cannot be read counts as off.
	own, _ := sysctl.IPv4(link, "rp_filter").Get()
	return max(all, own) == "1"
}

// mainTableCommand returns the command that has packets to a destination go by the main table, before
// any of the operator's rules. like is an address of the same family.
func (e *examination) mainTableCommand(like netip.Addr, to string) string {
	rules, err := trace.ReadRouting(model.FamilyOf(like))
	if rules == nil {
		e.Failed("read the routing rules", err)
		return "see `ip rule`"
	}
	return rules.AddCommand("to "+to, unix.RT_TABLE_MAIN)
}

// linkName returns "" for a link that cannot be read.
func (e *examination) linkName(index int) string {
	if _, known := e.linkNames[index]; !known && index != 0 {
		if link, _ := rtnl.Host.LinkAt(index); link != nil {
			e.linkNames[index] = link.Name
		}
	}
	return e.linkNames[index]
}
