package spec

import (
	"cmp"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Warnings returns what is valid in text, which p was parsed from, but can have no effect.
func (p *Policy) Warnings(text string) (warnings []*Error) {
	for _, rule := range p.AllRules() {
		if !rule.limitsAny() {
			warnings = append(warnings, errorAt(text, rule.Offset, `the rule has neither "ingress" nor "egress", so it limits nothing`))
		}
		if p.Audit && rule.saysEnforce {
			warnings = append(warnings, errorAt(text, rule.Offset, `the file's "mode" is "audit", so this rule drops nothing either`))
		}
		for _, entry := range slices.Concat(rule.Entries[:]...) {
			if len(entry.Peers) == 0 || len(entry.Ports) == 0 {
				const message = "the entry has an empty list, so it allows nothing; leave the key out to mean any"
				warnings = append(warnings, errorAt(text, entry.Offset, message))
			}
		}
	}
	return warnings
}

// Unmatched returns a warning for each selector that matches none of the running jobs. where
// says where those run, such as "on this node".
func (p *Policy) Unmatched(text string, running []model.Job, where string) (warnings []*Error) {
	selectors := indexOf(p)
	matched := map[Selector]bool{}
	for _, job := range running {
		for _, s := range selectors.matching(job) {
			matched[s] = true
		}
	}
	check := func(s Selector, at Offset) {
		if !matched[s] {
			warnings = append(warnings, errorAt(text, at, "nothing running "+where+" matches "+s.String()))
		}
	}
	for _, rule := range p.AllRules() {
		check(rule.Select, rule.Offset)
	}
	p.eachPeer(func(peer Peer) {
		if peer.Kind.BySelector() {
			check(peer.Selector, peer.Offset)
		}
	})
	slices.SortStableFunc(warnings, func(a, b *Error) int { return cmp.Compare(a.Line, b.Line) })
	return warnings
}
