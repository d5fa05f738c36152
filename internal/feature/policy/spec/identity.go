package spec

import (
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Undecided returns a rule that may limit a job or not, depending on an ID or a group that is not
// known. It returns nil if there is none.
func (p *Policy) Undecided(job model.Job) *Rule {
	for i := range p.Rules {
		rule := &p.Rules[i]
		known := rule.Select
		if job.ID == "" {
			known.Job = ""
		}
		if job.Group == "" {
			known.Group = ""
		}
		if rule.limitsAny() && known.Matches(job) && !rule.Select.Matches(job) {
			return rule
		}
	}
	return nil
}

// LimitsNamespace reports whether the policy limits any job of a namespace. Whoever may submit that job
// may also submit it under another name, so all of the namespace's jobs belong under the policy.
func (p *Policy) LimitsNamespace(namespace string) bool {
	limits := func(rule Rule) bool { return rule.limitsAny() && matches(rule.Select.Namespace, namespace) }
	return p.IsolateNamespaces || slices.ContainsFunc(p.AllRules(), limits)
}

// LetsOutside reports whether the operator allows a job to run outside the policy.
func (p *Policy) LetsOutside(job model.Job) bool {
	return slices.ContainsFunc(p.MayRunOutside, func(s Selector) bool { return s.Matches(job) })
}

func (r *Rule) limitsAny() bool { return r.Limits(Ingress) || r.Limits(Egress) }

// Cite names the rule and its line. text is the policy's.
func (r *Rule) Cite(text string) string { return cite(text, r, r.Offset) }
