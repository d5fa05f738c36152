package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// progress is how far a node has come with a pushed policy.
type progress int

// Of two networks on a node, the later value counts.
const (
	// unconcerned is a node that has none of the variable's networks.
	unconcerned progress = iota
	enforcing
	lagging
	// unfollowing is a node whose network has another policy. Waiting does not help.
	unfollowing
)

// pendingNode is one that does not enforce the pushed policy.
type pendingNode struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
}

// nodeProgress is a node's latest answer.
type nodeProgress struct {
	name string
	progress
}

// awaitEnforcement returns once each node that answers has the policy in force, or cannot have it.
func (p *push) awaitEnforcement(ctx context.Context) error {
	nodes := map[string]nodeProgress{}
	take := func(n inquiry.Node, e Enforcement) { nodes[n.ID] = nodeProgress{n.Name, p.progressOf(e)} }
	shown, shownAt := 0, time.Now()
	enough := func(awaited int) bool {
		counts := map[progress]int{}
		for _, n := range nodes {
			counts[n.progress]++
		}
		left := counts[lagging] + awaited
		if left > 0 && left != shown && time.Since(shownAt) >= time.Second {
			shown, shownAt = left, time.Now()
			p.Notef("in force on %s; waiting for %d more", command.Count(counts[enforcing], "node"), left)
		}
		return counts[lagging] == 0
	}
	err := toolcommand.Watch(ctx, p.Program, EnforcementQuestion, take, enough)
	return errors.Join(err, p.conclude(nodes))
}

func (p *push) progressOf(e Enforcement) (worst progress) {
	for _, policy := range e.Policies {
		follows := policy.Variable == p.report.Variable
		switch {
		case follows && policy.Revision == p.report.Revision && e.Settled:
			worst = max(worst, enforcing)
		case follows:
			worst = max(worst, lagging)
		}
	}
	for _, network := range e.Networks {
		follows := func(policy toolcommand.Input) bool {
			return policy.Network == network && policy.Variable == p.report.Variable
		}
		if slices.Contains(p.networks, network) && !slices.ContainsFunc(e.Policies, follows) {
			worst = unfollowing
		}
	}
	return worst
}

// conclude completes the report, and fails unless the policy is in force on some nodes and pending on none.
func (p *push) conclude(nodes map[string]nodeProgress) (err error) {
	reasons := map[progress]string{
		lagging:     "it is not in force there yet; `" + p.Name + " status` says why",
		unfollowing: `its conflist does not name the variable as its "policyVariable"`,
	}
	names := map[progress][]string{}
	for _, n := range slices.SortedFunc(maps.Values(nodes), func(a, b nodeProgress) int { return cmp.Compare(a.name, b.name) }) {
		names[n.progress] = append(names[n.progress], n.name)
	}
	p.report.Enforcing = len(names[enforcing])
	for _, state := range []progress{lagging, unfollowing} {
		for _, name := range names[state] {
			p.report.Pending = append(p.report.Pending, pendingNode{name, reasons[state]})
		}
		if len(names[state]) > 0 {
			err = errors.Join(err, fmt.Errorf("the policy is pending on %s: %s", command.Few(names[state]), reasons[state]))
		}
	}
	if err == nil && p.report.Enforcing == 0 {
		return fmt.Errorf(`the policy is stored, but no node is known to enforce it; a node takes it once its "policyVariable" is %q`, p.report.Variable)
	}
	return err
}
