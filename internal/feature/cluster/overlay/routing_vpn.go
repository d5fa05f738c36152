package overlay

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
)

// A VPN may have all packets looked up in a table of its own first, where a default route would take
// those for other nodes' containers. Each range then gets a routing rule that comes just before the
// VPN's, and leads to the main table. A host without such a VPN gets none.
// The rules of a detour must come before the VPN's too, or their packets would leave unencrypted.

// mainPriority is that of the kernel's own rule for the main table.
const mainPriority = 32766

// exemption returns the rule that a range needs among the others, if any. Those are in the kernel's order.
func exemption(whole netip.Prefix, others []netlink.Rule) []routingRule {
	family := addressFamily(model.FamilyOf(whole.Addr()))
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

// placeDetour gives a detour's rules their family and their priorities. Those begin at 110, unless another
// program has put a rule for all packets before that. wg-quick does, as it takes the two before the first in use.
func placeDetour(r *run, rules []routingRule, family model.Family, others []netlink.Rule) []routingRule {
	first := 110
	for _, other := range others {
		takesAll := other.Family == addressFamily(family) && other.Priority > 0 && looksUpAll(other)
		if takesAll {
			first = min(first, other.Priority-steps)
		}
	}
	if first < 1 && len(rules) > 0 {
		what := fmt.Sprintf("another program's IPv%d routing rule %d leaves no room for the cluster's", family, first+steps)
		r.fail(what, errors.New("give it a later priority"))
	}
	for i := range rules {
		rules[i].family = family
		rules[i].priority = max(first, 1) + rules[i].step
		rules[i].step = 0
	}
	return rules
}

// divertsAll is looksUpAll for another table than the main one.
func divertsAll(rule netlink.Rule) bool { return looksUpAll(rule) && rule.Table != unix.RT_TABLE_MAIN }

// looksUpAll reports whether a rule sends every packet to a table of routes, or every packet but the
// VPN's own. One that picks packets is the operator's choice for just those.
func looksUpAll(rule netlink.Rule) bool {
	hasRoutes := rule.Table != unix.RT_TABLE_UNSPEC && rule.Table != unix.RT_TABLE_LOCAL
	byAddr := rule.Src != nil || rule.Dst != nil
	byLink := rule.IifName != "" || rule.OifName != ""
	byHeader := rule.Tos != 0 || rule.IPProto != 0 || rule.Sport != nil || rule.Dport != nil
	bySender := rule.Mark != 0 || rule.UIDRange != nil
	picks := byAddr || byLink || byHeader || bySender
	return hasRoutes && picks == rule.Invert
}
