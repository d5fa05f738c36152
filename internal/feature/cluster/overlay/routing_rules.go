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

// A VPN may have all packets looked up in a table of its own first, where a default route would take
// those for other nodes' containers. Each range then gets a routing rule that comes just before the
// VPN's, and leads to the main table. A host without such a VPN gets none.

// mainPriority is that of the kernel's own rule for the main table.
const mainPriority = 32766

// routingRule is one of ours. Only those of release 1.1.0 have a source.
type routingRule struct {
	priority, table int
	from, to        netip.Prefix
}

func (rule routingRule) request() *netlink.Rule {
	request := netlink.NewRule()
	request.Priority = rule.priority
	request.Table = rule.table
	request.Protocol = rtnl.Protocol
	if rule.from.IsValid() {
		request.Src = model.IPNet(rule.from)
	}
	if rule.to.IsValid() {
		request.Dst = model.IPNet(rule.to)
	}
	return request
}

func syncRoutingRules(r *run, meshes []topology.Mesh) {
	all, err := netlink.RuleList(unix.AF_UNSPEC)
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT) {
		return
	}
	if err != nil {
		r.fail("list routing rules", err)
		return
	}
	var have, want []routingRule
	var foreign []netlink.Rule
	for _, rule := range all {
		if rule.Protocol == rtnl.Protocol && (rule.Src != nil || rule.Dst != nil) {
			have = append(have, routingRule{rule.Priority, rule.Table, selectorOf(rule.Src), selectorOf(rule.Dst)})
		} else {
			foreign = append(foreign, rule)
		}
	}
	for _, m := range meshes {
		for _, whole := range m.Prefixes() {
			want = append(want, exemption(whole, foreign)...)
		}
	}
	name := func(rule routingRule) string { return fmt.Sprintf("the cluster's routing rule %d", rule.priority) }
	missing, stale := differ(want, have, func(rule routingRule) routingRule { return rule })
	changeAll(r, missing, name, "missing", func(rule routingRule) error { return netlink.RuleAdd(rule.request()) })
	changeAll(r, stale, name, "stale", func(rule routingRule) error { return netlink.RuleDel(rule.request()) })
}

// exemption returns the rule that a range needs among the others, if any. Those are in the kernel's order.
func exemption(whole netip.Prefix, others []netlink.Rule) []routingRule {
	family := unix.AF_INET6
	if whole.Addr().Is4() {
		family = unix.AF_INET
	}
	others = slices.DeleteFunc(slices.Clone(others), func(rule netlink.Rule) bool {
		isForOthers := rule.Dst != nil && !rule.Invert && !selectorOf(rule.Dst).Overlaps(whole)
		return rule.Family != family || rule.Priority == 0 || rule.Priority >= mainPriority || isForOthers
	})
	at := slices.IndexFunc(others, divertsAll)
	if at < 0 {
		return nil
	}
	// A rule without a table may be the operator's drop, which ours must not get around.
	hidesDrop := slices.ContainsFunc(others[at:], func(rule netlink.Rule) bool { return rule.Table == unix.RT_TABLE_UNSPEC })
	if hidesDrop {
		return nil
	}
	return []routingRule{{priority: others[at].Priority - 1, table: unix.RT_TABLE_MAIN, to: whole}}
}

// divertsAll reports whether a rule sends every packet to another table than the usual ones, or every
// packet but the VPN's own. One that picks packets is the operator's choice for just those.
func divertsAll(rule netlink.Rule) bool {
	usual := []int{unix.RT_TABLE_UNSPEC, unix.RT_TABLE_MAIN, unix.RT_TABLE_LOCAL}
	byAddr := rule.Src != nil || rule.Dst != nil
	byLink := rule.IifName != "" || rule.OifName != ""
	byHeader := rule.Tos != 0 || rule.IPProto != 0 || rule.Sport != nil || rule.Dport != nil
	bySender := rule.Mark != 0 || rule.UIDRange != nil
	picks := byAddr || byLink || byHeader || bySender
	return !slices.Contains(usual, rule.Table) && picks == rule.Invert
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
