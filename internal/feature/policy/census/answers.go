package census

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"nomad-bridge-cni/internal/core/answer"
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/feature/policy"
	"nomad-bridge-cni/internal/feature/policy/remote"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// Answers implements answer.Giver.
func (f Feature) Answers(a duty.Agent) []inquiry.Responder {
	return []inquiry.Responder{
		answer.OnHost(a, remote.JobsQuestion, f.jobs),
		answer.OnHost(a, remote.HostQuestion, f.HostFacts),
		answer.OnHost(a, remote.ServicesQuestion, policy.OwnServices),
		answer.OnHost(a, remote.TextsQuestion, texts),
		answer.OnHost(a, remote.EnforcementQuestion, f.enforcement),
		answer.OnHost(a, remote.DropsQuestion, policy.DropsOn),
		answer.OnHost(a, remote.FlowsQuestion, policy.FlowsOn),
	}
}

// variableFollower is the feature that keeps policy files equal to variables.
type variableFollower interface {
	// PolicyVariables returns those by the names of their networks.
	PolicyVariables(conflist.Locations) map[string]string
}

// Inputs implements answer.InputReporter, for each network that is under a policy, or waits for one from a variable.
func (Feature) Inputs(h *reconcile.Host) ([]toolcommand.Input, error) {
	byNetwork := map[string]toolcommand.Input{}
	for _, follower := range reconcile.Implementing[variableFollower](h.Features) {
		for network, variable := range follower.PolicyVariables(h.Where) {
			byNetwork[network] = toolcommand.Input{Network: network, Variable: variable}
		}
	}
	part, err := policy.FilesIn(h.Store).Read()
	if err != nil {
		return nil, err
	}
	for _, d := range part.Realms {
		for _, n := range d.Networks {
			p, err := tables.Parse(d.File, d.Text)
			if err != nil {
				return nil, err
			}
			byNetwork[n.Name] = toolcommand.Input{
				Network: n.Name, Variable: byNetwork[n.Name].Variable, File: d.File, Revision: remote.RevisionOf(d.Text), Mode: p.Mode(),
			}
		}
	}
	return slices.SortedFunc(maps.Values(byNetwork), func(a, b toolcommand.Input) int { return cmp.Compare(a.Network, b.Network) }), nil
}

func (f Feature) jobs(_ context.Context, h *reconcile.Host) (jobs remote.Jobs, err error) {
	contents, err := h.WholeContents()
	if err != nil {
		return jobs, err
	}
	for _, facts := range policy.NetworkFacts(contents.Snapshot) {
		n := remote.NetworkJobs{Name: facts.Name, Families: facts.Families, WithoutResolver: facts.Naming == nil}
		for _, c := range facts.Containers {
			n.Jobs = model.Union(n.Jobs, c.Job.Identity())
		}
		jobs.Networks = append(jobs.Networks, n)
	}
	jobs.Policies, err = f.Inputs(h)
	return jobs, err
}

func texts(_ context.Context, h *reconcile.Host) (all []string, err error) {
	part, err := policy.FilesIn(h.Store).Read()
	for _, d := range part.Realms {
		all = append(all, d.Text)
	}
	return all, err
}

func (f Feature) enforcement(_ context.Context, h *reconcile.Host) (e remote.Enforcement, err error) {
	// The ledger changes before the kernel, so it is read first.
	e.Policies, err = f.Inputs(h)
	networks, _ := h.Store.Networks() // A repair reports this error.
	for _, n := range networks {
		e.Networks = append(e.Networks, n.Name)
	}
	e.Settled = h.Store.Digest() != nil && !h.Store.HasTasks()
	return e, err
}
