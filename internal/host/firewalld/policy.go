package firewalld

import (
	"fmt"
	"math"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"

	"github.com/godbus/dbus/v5"
)

// PolicyName is our policy, which admits routed clients to the open subnets, and the
// neighbours on other hosts to each subnet that has a span.
const PolicyName = "nomad-cni-open"

// settings describe a zone or a policy. Empty lists are left out.
type settings map[string]dbus.Variant

const rulesKey = "rich_rules"

const policyDescription = `Admits routed clients to container networks with "ingress": "open", ` +
	`and neighbours on other hosts to networks that span them. nomad-bridge-cni rewrites its rules.`

func newPolicy(rules []string) settings {
	return settings{
		"description":   dbus.MakeVariant(policyDescription),
		"ingress_zones": dbus.MakeVariant([]string{"ANY"}),
		"egress_zones":  dbus.MakeVariant([]string{"ANY"}),
		"target":        dbus.MakeVariant("CONTINUE"),
		// The operator's policies come first.
		"priority": dbus.MakeVariant(int32(math.MaxInt16)),
		rulesKey:   dbus.MakeVariant(rules),
	}
}

// acceptRules spells the rules as firewalld prints them.
func acceptRules(want model.Zoning) []string {
	rules := []string{}
	accept := func(source string, subnet netip.Prefix) {
		family := model.FamilyOf(subnet.Addr())
		rules = append(rules, fmt.Sprintf(`rule family="ipv%d" %sdestination address="%s" accept`, family, source, subnet))
	}
	for _, subnet := range want.Open {
		accept("", subnet)
	}
	for _, span := range want.Spans {
		accept(fmt.Sprintf(`source address="%s" `, span.Whole), span.Own)
	}
	return rules
}

func (s settings) hasRules(want []string) bool {
	have, _ := s[rulesKey].Value().([]string)
	return slices.Equal(slices.Sorted(slices.Values(have)), slices.Sorted(slices.Values(want)))
}

// storedPolicy returns the path of the permanent policy, or "".
func (r *run) storedPolicy() dbus.ObjectPath {
	if !slices.Contains(ask[[]string](r.bus, configPath, "config.getPolicyNames"), PolicyName) {
		return ""
	}
	return ask[dbus.ObjectPath](r.bus, configPath, "config.getPolicyByName", PolicyName)
}

func (r *run) policyLoaded() bool {
	return slices.Contains(ask[[]string](r.bus, mainPath, "policy.getPolicies"), PolicyName)
}

func describePolicy(state string, in configuration) string {
	return fmt.Sprintf("policy %s %s firewalld's %s configuration", PolicyName, state, in)
}

// syncPolicy leaves a policy that is no longer needed in place, without rules, so that
// no second reload is ever needed.
func (r *run) syncPolicy(rules []string) {
	if len(rules) == 0 && !r.owned.Policy {
		return // Nothing is asked of firewalld, which may be too old to know of policies.
	}
	if !r.owned.Policy && r.mayWrite() {
		r.owned.Policy = true
		r.err = r.owned.store()
	}
	r.setPermanentRules(rules)
	if r.policyLoaded() {
		r.setRunningRules(rules)
		return
	}
	// A reload helps only if firewalld has taken the permanent policy.
	if len(rules) > 0 && (r.dryRun || r.storedPolicy() != "") {
		r.change(describePolicy("is missing from", running), func() error { return r.Reload(r.ctx, r.reload) })
	}
}

func (r *run) setPermanentRules(rules []string) {
	path := r.storedPolicy()
	if path == "" {
		if len(rules) > 0 {
			r.change(describePolicy("is missing from", permanent), func() error {
				return r.do(configPath, "config.addPolicy", PolicyName, newPolicy(rules))
			})
		}
		return
	}
	have := ask[settings](r.bus, path, "config.policy.getSettings")
	if !have.hasRules(rules) {
		r.change(describePolicy("does not admit just the open subnets in", permanent), func() error {
			return r.do(path, "config.policy.update", settings{rulesKey: dbus.MakeVariant(rules)})
		})
	}
}

func (r *run) setRunningRules(rules []string) {
	have := ask[settings](r.bus, mainPath, "policy.getPolicySettings", PolicyName)
	if !have.hasRules(rules) {
		r.change(describePolicy("does not admit just the open subnets in", running), func() error {
			return r.do(mainPath, "policy.setPolicySettings", PolicyName, settings{rulesKey: dbus.MakeVariant(rules)})
		})
	}
}

// removePolicy does not reload, so the policy's name stays in the runtime configuration
// until something else does.
func (r *run) removePolicy() {
	if !r.owned.Policy {
		return
	}
	if r.policyLoaded() {
		r.setRunningRules([]string{})
	}
	if path := r.storedPolicy(); path != "" {
		r.change(describePolicy("is no longer needed in", permanent), func() error { return r.do(path, "config.policy.remove") })
	}
	if r.mayWrite() && r.refused == nil {
		r.owned.Policy = false
		r.refused = r.owned.store()
	}
}
