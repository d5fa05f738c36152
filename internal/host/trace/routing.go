// Package routing finds policy routing that sends a container's packets the wrong way.
// It asks the kernel for each route, and sends nothing.
package trace

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// Routing is the host's routing rules in one family, and the ways by which clients come.
type Routing struct {
	family model.Family
	// rules leaves out those that every host has.
	rules   []netlink.Rule
	origins []origin
}

// origin is a kind of client: those within a prefix, on one link.
type origin struct {
	link *model.Link
	// host is the host's address on the link, and client one within prefix.
	host, client netip.Addr
	prefix       netip.Prefix
	// table has the route to prefix. main says that the main table prefers that route.
	table int
	main  bool
}

// far reports whether the clients are behind a default route.
func (o origin) far() bool { return o.prefix.Bits() == 0 }

func (o origin) String() string {
	if o.far() {
		return "clients beyond the router of " + o.link.Name
	}
	return fmt.Sprintf("clients in %s on %s", o.prefix, o.link.Name)
}

// Elsewhere returns an address that stands for the rest of the world in a lookup. It
// is one of those kept for documentation.
func Elsewhere(family model.Family) netip.Addr {
	if family == model.IPv4 {
		return netip.MustParseAddr("203.0.113.113")
	}
	return netip.MustParseAddr("2001:db8:ffff::113")
}

// ReadRouting returns nil if the host has no policy routing in the family.
func ReadRouting(family model.Family) (*Routing, error) {
	rules, err := netlink.RuleList(addressFamily(family))
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil, nil
	} else if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, fmt.Errorf("list routing rules: %w", err)
	}
	usual := map[int]int{0: unix.RT_TABLE_LOCAL, 32766: unix.RT_TABLE_MAIN, 32767: unix.RT_TABLE_DEFAULT}
	rules = slices.DeleteFunc(rules, func(r netlink.Rule) bool {
		return r.Family != addressFamily(family) || (r.Table != 0 && usual[max(r.Priority, 0)] == r.Table)
	})
	if len(rules) == 0 {
		return nil, nil
	}
	p := &Routing{family: family, rules: rules}
	return p, p.findOrigins()
}

func addressFamily(family model.Family) int {
	if family == model.IPv4 {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// route is one path of a route in any table.
type route struct {
	dst           netip.Prefix
	table, metric int
	direct        bool
}

// findOrigins gives each link that has an address its nearest clients, and those behind
// its default route if any table has one.
func (p *Routing) findOrigins() error {
	near, far := map[int]route{}, map[int]route{}
	// The main table's word counts first, and of its routes a link's own subnet.
	rank := func(r route) int {
		rank := 0
		if r.table != unix.RT_TABLE_MAIN {
			rank = 2
		}
		if !r.direct && r.dst.Bits() > 0 {
			rank++
		}
		return rank
	}
	note := func(link int, r route) {
		best := near
		if r.dst.Bits() <= 1 { // VPNs cover the default route with its two halves
			best, r.dst = far, netip.PrefixFrom(p.family.Unspecified(), 0)
		} else if !r.dst.Addr().IsGlobalUnicast() {
			return
		}
		if old, found := best[link]; !found || cmp.Or(cmp.Compare(rank(r), rank(old)), cmp.Compare(r.dst.Bits(), old.dst.Bits()), cmp.Compare(r.metric, old.metric)) < 0 {
			best[link] = r
		}
	}
	err := netlink.RouteListFilteredIter(addressFamily(p.family), &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE, func(r netlink.Route) bool {
		if r.Type == unix.RTN_UNICAST && r.Dst != nil {
			dst, _ := netipx.FromStdIPNet(r.Dst)
			note(r.LinkIndex, route{dst, r.Table, r.Priority, r.Gw == nil})
			for _, path := range r.MultiPath {
				note(path.LinkIndex, route{dst, r.Table, r.Priority, path.Gw == nil})
			}
		}
		return true
	})
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return fmt.Errorf("list routes: %w", err)
	}
	main, mainErr := rtnl.DefaultRoutes(addressFamily(p.family))
	links, linksErr := net.Interfaces()
	addrs, addrsErr := rtnl.Host.Addrs(0)
	for _, l := range links {
		own := slices.IndexFunc(addrs, func(a rtnl.Addr) bool { return a.Link == l.Index && a.Usable() && model.FamilyOf(a.Addr()) == p.family })
		link, _ := rtnl.Host.LinkAt(l.Index) // it has gone meanwhile
		// A ptp container's veth has a single address.
		if own < 0 || link == nil || l.Flags&net.FlagRunning == 0 || link.Kind == "dummy" || (strings.HasPrefix(l.Name, "veth") && addrs[own].IsSingleIP()) {
			continue
		}
		o := origin{link: link, host: addrs[own].Addr()}
		if r, found := near[l.Index]; found {
			o.prefix, o.client, o.table, o.main = r.dst, Neighbour(r.dst, addrs), r.table, r.table == unix.RT_TABLE_MAIN
			if o.client.IsValid() {
				p.origins = append(p.origins, o)
			}
		}
		if r, found := far[l.Index]; found {
			o.prefix, o.client, o.table, o.main = r.dst, Elsewhere(p.family), r.table, main.RepliesThrough(l.Index, p.family)
			p.origins = append(p.origins, o)
		}
	}
	return cmp.Or(mainErr, linksErr, addrsErr)
}

// Neighbour returns an address in prefix that another machine could have, if there is
// one. own are the host's.
func Neighbour(prefix netip.Prefix, own []rtnl.Addr) netip.Addr {
	addr := prefix.Masked().Addr()
	if prefix.Bits() < addr.BitLen()-1 {
		addr = addr.Next() // the first is the subnet's own
	}
	for ; prefix.Contains(addr); addr = addr.Next() {
		if !slices.ContainsFunc(own, func(a rtnl.Addr) bool { return a.Addr() == addr }) {
			return addr
		}
	}
	return netip.Addr{}
}

// describe says what has become of a packet, and by which table and rules.
func (p *Routing) describe(way rtnl.Way, err error) string {
	if err != nil {
		return "nowhere"
	}
	where := "to the host itself"
	if link, _ := rtnl.Host.LinkAt(way.Link); link != nil && !way.Local {
		where = "out of " + link.Name
	}
	var priorities []string
	for _, r := range p.rules {
		if r.Table == way.Table {
			priorities = append(priorities, strconv.Itoa(r.Priority))
		}
	}
	if where += ", by table " + tableName(way.Table); len(priorities) > 0 {
		where += " (rule " + strings.Join(slices.Compact(priorities), ", ") + ")"
	}
	return where
}

func tableName(table int) string {
	if table == unix.RT_TABLE_MAIN {
		return "main"
	}
	return strconv.Itoa(table)
}

// addRule returns the command for a rule that comes before all of the operator's.
func (p *Routing) addRule(selector string, table int) string {
	first := slices.MinFunc(p.rules, func(a, b netlink.Rule) int { return cmp.Compare(a.Priority, b.Priority) }).Priority
	program := "ip"
	if p.family == model.IPv6 {
		program = "ip -6"
	}
	return fmt.Sprintf("%s rule add pref %d %s lookup %s", program, min(max(first-1, 0), 32765), selector, tableName(table))
}
