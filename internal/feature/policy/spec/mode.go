package spec

import "slices"

// The values of the key "mode", of the file or of a rule.
const (
	Enforce = "enforce"
	Audit   = "audit"
)

// Mode returns the file's mode.
func (p *Policy) Mode() string {
	if p.Audit {
		return Audit
	}
	return Enforce
}

// AllRules returns the rules of both modes.
func (p *Policy) AllRules() []Rule { return slices.Concat(p.Rules, p.Audited) }

// Trial returns the policy as it would be if its audited rules were enforced. What p allows and the
// trial denies is noted, and passes. What p denies stays closed, whatever the trial would allow.
func (p *Policy) Trial() *Policy {
	trial := *p
	trial.Rules = p.AllRules()
	trial.Audited = nil
	return &trial
}

// UnderTrial returns the same realm under the policy's Trial.
func (d *Evaluator) UnderTrial() *Evaluator { return d.Trial().In(d.Realm, d.host) }
