package trace

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// Elsewhere returns an address that stands for the rest of the world in a lookup. It
// is one of those kept for documentation.
func Elsewhere(family model.Family) netip.Addr {
	if family == model.IPv4 {
		return netip.MustParseAddr("203.0.113.113")
	}
	return netip.MustParseAddr("2001:db8:ffff::113")
}

// Neighbour returns an address in prefix that another machine could have, if there is
// one. own are the host's.
func Neighbour(prefix netip.Prefix, own []rtnl.Addr) netip.Addr {
	addr := prefix.Masked().Addr()
	if prefix.Bits() < addr.BitLen()-1 {
		addr = addr.Next() // The first address names the subnet itself.
	}
	for ; prefix.Contains(addr); addr = addr.Next() {
		if !slices.ContainsFunc(own, func(a rtnl.Addr) bool { return a.Addr() == addr }) {
			return addr
		}
	}
	return netip.Addr{}
}

// Origin is a kind of client: those within a prefix, on one link.
type Origin struct {
	Link   *model.Link
	Prefix netip.Prefix
	// Table has the route to Prefix.
	Table int
	// Uplink numbers the origins that are Far, from 0.
	Uplink int

	// host is the host's address on the link, and client an address within Prefix.
	host, client netip.Addr
	// main says that the main table prefers this route to Prefix.
	main bool
}

// Far reports whether the clients are behind a default route.
func (o Origin) Far() bool { return o.Prefix.Bits() == 0 }

func (o Origin) String() string {
	if o.Far() {
		return "clients beyond the router of " + o.Link.Name
	}
	return fmt.Sprintf("clients in %s on %s", o.Prefix, o.Link.Name)
}

// findOrigins gives each link that has an address its nearest clients, and those behind
// its default route if any table has one.
func (p *Routing) findOrigins() error {
	best, err := readBestRoutes(p.family)
	if err != nil {
		return err
	}
	defaults, defaultsErr := rtnl.DefaultRoutes(addressFamily(p.family))
	links, linksErr := net.Interfaces()
	addrs, addrsErr := rtnl.Host.Addrs(0)
	uplinks := 0
	for _, l := range links {
		link, host := p.facingClients(l, addrs)
		if link == nil {
			continue
		}
		if r, found := best.near[l.Index]; found {
			o := Origin{Link: link, Prefix: r.dst, Table: r.table, host: host}
			o.client = Neighbour(r.dst, addrs)
			o.main = r.table == unix.RT_TABLE_MAIN
			if o.client.IsValid() {
				p.origins = append(p.origins, o)
			}
		}
		if r, found := best.far[l.Index]; found {
			o := Origin{Link: link, Prefix: r.dst, Table: r.table, Uplink: uplinks, host: host}
			o.client = Elsewhere(p.family)
			o.main = defaults.RepliesThrough(l.Index, p.family)
			p.origins = append(p.origins, o)
			uplinks++
		}
	}
	return cmp.Or(defaultsErr, linksErr, addrsErr)
}

// facingClients returns a link with the host's address on it, or nil if no client can come that way.
func (p *Routing) facingClients(l net.Interface, addrs []rtnl.Addr) (*model.Link, netip.Addr) {
	own := slices.IndexFunc(addrs, func(a rtnl.Addr) bool {
		return a.Link == l.Index && a.Usable() && model.FamilyOf(a.Addr()) == p.family
	})
	if own < 0 || l.Flags&net.FlagRunning == 0 {
		return nil, netip.Addr{}
	}
	link, _ := rtnl.Host.LinkAt(l.Index) // The link may have gone since it was listed.
	leadsToPTPContainer := strings.HasPrefix(l.Name, "veth") && addrs[own].IsSingleIP()
	if link == nil || link.Kind == "dummy" || leadsToPTPContainer {
		return nil, netip.Addr{}
	}
	return link, addrs[own].Addr()
}

// route is one path of a route in any table.
type route struct {
	dst           netip.Prefix
	table, metric int
	// direct means that it has no gateway.
	direct bool
}

// rank puts the main table's routes first, and among those of a table a link's own subnet.
func (r route) rank() int {
	rank := 0
	if r.table != unix.RT_TABLE_MAIN {
		rank = 2
	}
	if !r.direct && r.dst.Bits() > 0 {
		rank++
	}
	return rank
}

func (r route) betterThan(o route) bool {
	return cmp.Or(cmp.Compare(r.rank(), o.rank()), cmp.Compare(r.dst.Bits(), o.dst.Bits()), cmp.Compare(r.metric, o.metric)) < 0
}

// bestRoutes has, by the index of each link, its best default route (far) and its best other one (near).
type bestRoutes struct {
	family    model.Family
	near, far map[int]route
}

func readBestRoutes(family model.Family) (bestRoutes, error) {
	best := bestRoutes{family: family, near: map[int]route{}, far: map[int]route{}}
	everyTable := &netlink.Route{Table: unix.RT_TABLE_UNSPEC}
	err := netlink.RouteListFilteredIter(addressFamily(family), everyTable, netlink.RT_FILTER_TABLE, func(r netlink.Route) bool {
		if r.Type == unix.RTN_UNICAST && r.Dst != nil {
			dst, _ := netipx.FromStdIPNet(r.Dst)
			best.consider(r.LinkIndex, route{dst, r.Table, r.Priority, r.Gw == nil})
			for _, path := range r.MultiPath {
				best.consider(path.LinkIndex, route{dst, r.Table, r.Priority, path.Gw == nil})
			}
		}
		return true
	})
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return best, fmt.Errorf("list routes: %w", err)
	}
	return best, nil
}

func (b bestRoutes) consider(link int, r route) {
	best := b.near
	// VPNs cover the default route with its two halves.
	if r.dst.Bits() <= 1 {
		best = b.far
		r.dst = netip.PrefixFrom(b.family.Unspecified(), 0)
	} else if !r.dst.Addr().IsGlobalUnicast() {
		return
	}
	if old, found := best[link]; !found || r.betterThan(old) {
		best[link] = r
	}
}
