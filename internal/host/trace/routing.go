package trace

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// Routing is the host's routing rules in one family, and the ways by which clients come.
type Routing struct {
	family model.Family
	// rules leaves out those that every host has.
	rules   []netlink.Rule
	origins []Origin
}

// ReadRouting returns nil if the host has only the usual routing rules in the family.
func ReadRouting(family model.Family) (*Routing, error) {
	rules, err := netlink.RuleList(addressFamily(family))
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil, nil
	}
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, fmt.Errorf("list routing rules: %w", err)
	}
	// Every host has rules for these tables, at these priorities.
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

// AddCommand returns the command for a routing rule that comes before all of the operator's.
func (p *Routing) AddCommand(selector string, table int) string {
	program := "ip"
	if p.family == model.IPv6 {
		program = "ip -6"
	}
	return fmt.Sprintf("%s rule add pref %d %s lookup %s", program, p.firstPriority(), selector, TableName(table))
}

// firstPriority returns the priority for a new rule that must come before all of the operator's.
func (p *Routing) firstPriority() int {
	const beforeMain = 32765
	first := slices.MinFunc(p.rules, func(a, b netlink.Rule) int { return cmp.Compare(a.Priority, b.Priority) })
	return min(max(first.Priority-1, 0), beforeMain)
}

func addressFamily(family model.Family) int {
	if family == model.IPv4 {
		return unix.AF_INET
	}
	return unix.AF_INET6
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
	where += ", by table " + TableName(way.Table)
	var priorities []string
	for _, r := range p.rules {
		if r.Table == way.Table {
			priorities = append(priorities, strconv.Itoa(r.Priority))
		}
	}
	if len(priorities) > 0 {
		where += " (rule " + strings.Join(slices.Compact(priorities), ", ") + ")"
	}
	return where
}

// TableName returns what `ip rule` calls a routing table.
func TableName(table int) string {
	if table == unix.RT_TABLE_MAIN {
		return "main"
	}
	return strconv.Itoa(table)
}
