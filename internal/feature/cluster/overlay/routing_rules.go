package overlay

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
)

// removeRoutingRules deletes the routing rules that release 1.1.0 made under a policy. The routes
// in their tables are tagged as ours, and go like any other that is not wanted.
func removeRoutingRules(r *run) {
	rules, err := netlink.RuleList(unix.AF_UNSPEC)
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EAFNOSUPPORT) {
		return
	}
	if err != nil {
		r.fail("list routing rules", err)
		return
	}
	ours := slices.DeleteFunc(rules, func(rule netlink.Rule) bool { return rule.Protocol != rtnl.Protocol || rule.Src == nil })
	name := func(rule netlink.Rule) string {
		return fmt.Sprintf("the routing rule from %s to other nodes", rule.Src)
	}
	changeAll(r, ours, name, "stale", func(rule netlink.Rule) error { return netlink.RuleDel(&rule) })
}
