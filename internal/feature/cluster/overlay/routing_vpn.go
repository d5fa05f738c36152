package overlay

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
)

// A VPN may have all packets looked up in a table of its own first, where a default route would take
// those for other nodes' containers. Each range then gets a routing rule that comes just before the
// VPN's, and leads to the main table. A host without such a VPN gets none.

// mainPriority is that of the kernel's own rule for the main table.
const mainPriority = 32766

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
	return []routingRule{{priority: others[at].Priority - 1, family: model.FamilyOf(whole.Addr()), table: unix.RT_TABLE_MAIN, to: whole}}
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
