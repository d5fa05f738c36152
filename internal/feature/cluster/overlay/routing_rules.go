package overlay

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// The steps of a detour's routing rules. Each has a priority of its own, and those follow one another.
const (
	stepPlain = iota
	stepContainers
	stepMarked
	stepPastPorts
	stepPorts
	stepEnd
	steps
)

// action is what a routing rule does with the packets that it selects.
type action int

const (
	lookUp action = iota
	drop
	// skipPorts goes from stepPastPorts to stepEnd.
	skipPorts
	// goOn does nothing. The kernel can skip only to a priority that some rule has.
	goOn
)

// loopback is the link that the host's own packets come in on, as a routing rule sees it.
const loopback = "lo"

// routingRule is one of the host's routing rules that is tagged as ours by rtnl.Protocol.
type routingRule struct {
	// step is set only until the rule has its priority.
	step, priority int
	family         model.Family

	// These select packets, and each may be left out.
	from, to           netip.Prefix
	in                 string
	protocol           int
	srcPorts, dstPorts topology.PortRange
	mark               uint32
	// mask has the bits of mark that count. The rules of release 1.1.0 have others than ours.
	mask uint32

	action action
	table  uint32
}

func (rule routingRule) String() string {
	return fmt.Sprintf("the cluster's IPv%d routing rule %d", rule.family, rule.priority)
}

func (rule routingRule) request() *netlink.Rule {
	request := netlink.NewRule()
	request.Protocol = rtnl.Protocol
	request.Priority = rule.priority
	request.Family = addressFamily(rule.family)
	request.IPProto = rule.protocol
	request.Sport = portSelector(rule.srcPorts)
	request.Dport = portSelector(rule.dstPorts)
	request.IifName = rule.in
	request.Table = int(rule.table)
	if rule.from.IsValid() {
		request.Src = model.IPNet(rule.from)
	}
	if rule.to.IsValid() {
		request.Dst = model.IPNet(rule.to)
	}
	if rule.mask != 0 {
		request.Mark = rule.mark
		request.Mask = new(rule.mask)
	}
	switch rule.action {
	case lookUp:
	case drop:
		request.Type = unix.FR_ACT_BLACKHOLE
	case skipPorts:
		request.Goto = rule.priority + stepEnd - stepPastPorts
	case goOn:
		request.Type = unix.FR_ACT_NOP
	}
	return request
}

func addressFamily(family model.Family) int {
	if family == model.IPv6 {
		return unix.AF_INET6
	}
	return unix.AF_INET
}

func portSelector(ports topology.PortRange) *netlink.RulePortRange {
	if ports == (topology.PortRange{}) {
		return nil
	}
	return netlink.NewRulePortRange(ports.First, ports.Last)
}

// syncRoutingRules also deletes the rules that release 1.1.0 made under a policy. The routes in their
// tables are tagged as ours, and go like any other that is not wanted.
func syncRoutingRules(r *run, meshes []linkedMesh) {
	have, foreign, err := readRoutingRules()
	if err != nil {
		r.fail("list routing rules", err)
		return
	}
	var want []routingRule
	for _, m := range meshes {
		for i, whole := range m.Prefixes() {
			want = append(want, placeDetour(r, m.detourRules(i), model.FamilyOf(whole.Addr()), foreign)...)
			want = append(want, exemption(whole, foreign)...)
		}
	}
	itself := func(rule routingRule) routingRule { return rule }
	missing, stale := differ(distinct(want, itself), have, itself)
	if anyIncomplete(meshes) {
		stale = slices.DeleteFunc(stale, func(rule routingRule) bool { return rule.table != unix.RT_TABLE_MAIN })
	}

	// A rule that skips has no effect without its target, and those that it skips must never be without it.
	byAction := func(a, b routingRule) int { return cmp.Compare(a.action, b.action) }
	slices.SortStableFunc(missing, func(a, b routingRule) int { return byAction(b, a) })
	slices.SortStableFunc(stale, byAction)
	changeAll(r, missing, routingRule.String, "missing", func(rule routingRule) error { return netlink.RuleAdd(rule.request()) })
	changeAll(r, stale, routingRule.String, "stale", func(rule routingRule) error { return netlink.RuleDel(rule.request()) })
}

// readRoutingRules returns ours, and all others. A kernel without policy routing has none.
func readRoutingRules() (ours []routingRule, foreign []netlink.Rule, err error) {
	rules, err := netlink.RuleList(unix.AF_UNSPEC)
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT) {
		return nil, nil, nil
	}
	for _, found := range rules {
		if found.Protocol == rtnl.Protocol {
			ours = append(ours, parseRoutingRule(found))
		} else {
			foreign = append(foreign, found)
		}
	}
	return ours, foreign, err
}

func parseRoutingRule(found netlink.Rule) routingRule {
	rule := routingRule{
		priority: found.Priority,
		family:   model.IPv4,
		from:     selectorOf(found.Src),
		to:       selectorOf(found.Dst),
		in:       found.IifName,
		protocol: found.IPProto,
		srcPorts: portsOf(found.Sport),
		dstPorts: portsOf(found.Dport),
		mark:     found.Mark,
		table:    uint32(found.Table),
	}
	if found.Family == unix.AF_INET6 {
		rule.family = model.IPv6
	}
	if found.Mask != nil {
		rule.mask = *found.Mask
	}
	// The library does not read the action. Each of our rules that drop names a link.
	switch {
	case found.Table != unix.RT_TABLE_UNSPEC:
		rule.action = lookUp
	case found.Goto > 0:
		rule.action = skipPorts
	case found.IifName != "":
		rule.action = drop
	default:
		rule.action = goOn
	}
	return rule
}

func portsOf(selector *netlink.RulePortRange) topology.PortRange {
	if selector == nil {
		return topology.PortRange{}
	}
	return topology.PortRange{First: selector.Start, Last: selector.End}
}

// selectorOf returns the zero prefix for a rule that matches any address.
func selectorOf(n *net.IPNet) netip.Prefix {
	if n == nil {
		return netip.Prefix{}
	}
	addr, _ := netip.AddrFromSlice(n.IP)
	bits, _ := n.Mask.Size()
	return netip.PrefixFrom(addr, bits)
}
