package policy

import (
	"context"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

// checkIdentities finds containers under a policy whose job is not known, or not well enough.
func (e examination) checkIdentities() {
	for _, d := range e.inForce {
		for _, m := range d.Members {
			f := survey.Finding{Code: policyUnidentified, Network: m.Network}
			switch {
			case !m.Job.Identified():
				f.Severity = survey.Warning
				f.Cause = "containers have no job identity, so no rule of the policy limits or admits them"
				f.Fix = "restart Nomad 1.9.4 or later, which then says whose they are; or stop those allocations"
			case d.Undecided(m.Job) != nil:
				f.Severity = survey.Error
				f.Cause = "containers lack the name of their job or group, and so escape a rule that may be meant for them"
				f.Fix = "stop those allocations, and remove any semicolon from the job's ID and the group's name"
			default:
				continue
			}
			f.Details = []string{e.describe(m)}
			e.Report(f)
		}
	}
}

func (e examination) describe(m spec.Member) string {
	if m.ContainerID != "" {
		return fmt.Sprintf("container %s at %s", m.ContainerID, m.Addrs[0])
	}
	for _, c := range e.Containers {
		if slices.Contains(c.Addrs, m.Addrs[0]) {
			return fmt.Sprintf("%s at %s", c, m.Addrs[0])
		}
	}
	return fmt.Sprintf("the container at %s, behind %s", m.Addrs[0], m.Veths[0].Veth)
}

// checkAllocations compares the policies with what Nomad says that this node runs.
func (e examination) checkAllocations(ctx context.Context) {
	if len(e.inForce) == 0 {
		return
	}
	census := e.feature.census(ctx, e.Host)
	if census.Failure != "" {
		e.Report(survey.Finding{
			Severity: survey.Warning,
			Code:     policyUnchecked,
			Cause:    "could not look at all of Nomad's allocations on this node, so some may run outside the policy",
			Details:  []string{census.Failure},
			Fix: "grant a token the capability read-job in every namespace, and give it to " + duty.AgentName +
				" with --nomad-address and --nomad-token-file, or to this command with NOMAD_ADDR and NOMAD_TOKEN",
		})
	}
	bypasses, err := PartOf(e.Seen.Snapshot).Bypasses(census.Allocations)
	e.Failed("read the policies in force", err)
	for _, b := range bypasses {
		e.Report(survey.Finding{
			Severity: survey.Error,
			Code:     policyBypassed,
			File:     b.File,
			Cause:    "allocations of a namespace that the policy limits run outside it",
			Details:  []string{describeAllocation(b.Job) + ": " + b.How},
			Fix: "give each group a network that is under the policy, and remove its tasks' network_mode; " +
				`or, if you trust the job, list it in the policy's "mayRunOutside"`,
		})
	}
	for _, allocation := range census.Allocations {
		e.checkName(allocation.Job)
	}
}

// checkName finds a container that the policy takes for another job than the one that Nomad runs in it.
func (e examination) checkName(actual model.Job) {
	for _, d := range e.inForce {
		for _, m := range d.Members {
			if m.ContainerID != actual.Alloc || !contradicts(m.Job, actual) {
				continue
			}
			e.Report(survey.Finding{
				Severity: survey.Error,
				Code:     policyMisnamed,
				Network:  m.Network,
				Cause:    "allocations pass for another job than their own",
				Details:  []string{describeAllocation(actual) + " passes for " + nameOf(m.Job.Root())},
				Fix:      "stop those allocations, or run " + duty.AgentName + ", which gives them their true names",
			})
		}
	}
}

// contradicts reports whether any part of a claimed identity is false. A part that is missing is not.
func contradicts(claimed, actual model.Job) bool {
	differs := func(claimed, actual string) bool { return claimed != "" && claimed != actual }
	posesAsLaunch := claimed.ID != "" && claimed.Standalone != actual.Standalone
	return posesAsLaunch || differs(claimed.Namespace, actual.Namespace) || differs(claimed.ID, actual.ID) ||
		differs(claimed.Group, actual.Group)
}
