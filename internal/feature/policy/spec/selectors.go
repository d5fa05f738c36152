package spec

import (
	"strings"

	"nomad-bridge-cni/internal/model"
)

// selectorIndex finds the selectors that match a job. Most name one job, and those of other jobs are not tried.
type selectorIndex struct {
	byJob  map[string][]Selector
	others []Selector
}

// indexOf has each selector of the policies' rules and peers once.
func indexOf(policies ...*Policy) selectorIndex {
	x := selectorIndex{byJob: map[string][]Selector{}}
	seen := map[Selector]bool{}
	add := func(s Selector) {
		switch {
		case seen[s]:
		case s.Job == "" || strings.Contains(s.Job, "*"):
			x.others = append(x.others, s)
		default:
			x.byJob[s.Job] = append(x.byJob[s.Job], s)
		}
		seen[s] = true
	}
	for _, p := range policies {
		for _, rule := range p.AllRules() {
			add(rule.Select)
		}
		p.eachPeer(func(peer Peer) {
			if peer.Kind.BySelector() {
				add(peer.Selector)
			}
		})
	}
	return x
}

// matching returns those that match a job, always in the same order.
func (x selectorIndex) matching(job model.Job) (found []Selector) {
	try := func(selectors []Selector) {
		for _, s := range selectors {
			if s.Matches(job) {
				found = append(found, s)
			}
		}
	}
	try(x.others)
	for launch, more := job, true; more; launch, more = launch.Parent() {
		try(x.byJob[launch.ID])
	}
	return found
}
