package overlay

import (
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

// The priorities of a detour's routing rules. They come before those of a VPN, which may take every destination.
const (
	priorityOfPlain = 110 + iota
	priorityOfContainers
	priorityOfMarked
)

// routingRule is one of the host's routing rules that is tagged as ours by rtnl.Protocol.
type routingRule struct {
	priority int
	family   model.Family
	// from, to, in and mark select packets. Each may be left out.
	from, to netip.Prefix
	in       string
	mark     uint32
	// mask has the bits of mark that count. The rules of release 1.1.0 have others than ours.
	mask uint32
	// table is 0 for a rule that drops them.
	table uint32
}

func (rule routingRule) String() string {
	return fmt.Sprintf("the cluster's IPv%d routing rule %d", rule.family, rule.priority)
}

func (rule routingRule) request() *netlink.Rule {
	request := netlink.NewRule()
	request.Protocol = rtnl.Protocol
	request.Priority = rule.priority
	request.Family = unix.AF_INET
	if rule.family == model.IPv6 {
		request.Family = unix.AF_INET6
	}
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
	if rule.table == 0 {
		request.Type = unix.FR_ACT_BLACKHOLE
	}
	return request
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
		want = append(want, m.routingRules()...)
		for _, whole := range m.Prefixes() {
			want = append(want, exemption(whole, foreign)...)
		}
	}
	missing, stale := differ(want, have, func(rule routingRule) routingRule { return rule })
	if anyIncomplete(meshes) {
		stale = slices.DeleteFunc(stale, func(rule routingRule) bool { return rule.priority == priorityOfContainers })
	}
	changeAll(r, missing, routingRule.String, "missing", func(rule routingRule) error { return netlink.RuleAdd(rule.request()) })
	changeAll(r, stale, routingRule.String, "stale", func(rule routingRule) error { return netlink.RuleDel(rule.request()) })
}

// LacksRoutingRules reports whether one of a network's routing rules has been deleted, as systemd-networkd
// does with those of other programs.
func LacksRoutingRules(m topology.Membership) bool {
	want := linkedMesh{Mesh: topology.Mesh{Membership: m}}.routingRules()
	if len(want) == 0 {
		return false
	}
	have, _, err := readRoutingRules()
	for i := range have {
		// These two depend on the node's other networks.
		have[i].mark = 0
		have[i].table = 0
	}
	return err == nil && slices.ContainsFunc(want, func(rule routingRule) bool { return !slices.Contains(have, rule) })
}

// readRoutingRules returns ours, and all others. A kernel without policy routing has none.
func readRoutingRules() (ours []routingRule, foreign []netlink.Rule, err error) {
	rules, err := netlink.RuleList(unix.AF_UNSPEC)
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT) {
		return nil, nil, nil
	}
	for _, found := range rules {
		if found.Protocol != rtnl.Protocol {
			foreign = append(foreign, found)
			continue
		}
		rule := routingRule{priority: found.Priority, family: model.IPv4, in: found.IifName, mark: found.Mark, table: uint32(found.Table)}
		if found.Family == unix.AF_INET6 {
			rule.family = model.IPv6
		}
		if found.Mask != nil {
			rule.mask = *found.Mask
		}
		rule.from = selectorOf(found.Src)
		rule.to = selectorOf(found.Dst)
		ours = append(ours, rule)
	}
	return ours, foreign, err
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
