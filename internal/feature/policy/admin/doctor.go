// Package policies checks that the policies on disk are in force.
package admin

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/dropin"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Check compares the policies in force with their files. What a policy means to drop
// is no finding.
func Check(x *survey.Survey) {
	x.Failed("read the policies in force", x.PoliciesErr)
	checkPolicyFiles(x)

	choices, err := Choices(x.Host, x.Files)
	x.Failed("read the policies in force", err)
	pending := survey.Finding{Severity: survey.Warning, Code: survey.PolicyPending, Cause: "the policy on disk is not the one in force", Fix: x.CommandOnFiles("policy apply")}
	for _, choice := range choices {
		if d := cmp.Or(x.Seen.DomainOf(choice.Network), &model.StoredDomain{}); d.File != choice.File {
			pending.Details = append(pending.Details, fmt.Sprintf("network %s names %s, and is under %s", choice.Network, cmp.Or(choice.File, "no file"), cmp.Or(d.File, "none")))
		}
	}
	for _, d := range x.Seen.Drift {
		if d.Kind == model.PolicyDrift {
			pending.Details = append(pending.Details, d.What)
		}
	}
	if len(pending.Details) > 0 {
		x.Report(pending)
	}

	for _, d := range x.Policies {
		for _, m := range d.Members {
			if !m.Job.Identified() {
				x.Report(survey.Finding{Severity: survey.Warning, Code: survey.PolicyUnidentified, Network: m.Network, Details: []string{describeMember(x, m)},
					Cause: "containers have no job identity, so no rule of the policy limits or admits them",
					Fix:   "restart Nomad 1.9.4 or later, which then says whose they are; or stop those allocations"})
			}
		}
	}
	if tables := x.Seen.OrphanTables; len(tables) > 0 {
		x.Report(survey.Finding{Severity: survey.Warning, Code: survey.PolicyOrphaned, Details: tables, Fix: x.CommandOnFiles("init") + ", and restart Nomad",
			Cause: "the record of a policy is lost; its tables stay as they are while they hold a container, and admit no new one"})
	}
}

func describeMember(x *survey.Survey, m model.Member) string {
	if m.ContainerID != "" {
		return fmt.Sprintf("container %s at %s", m.ContainerID, m.Addrs[0])
	}
	for _, c := range x.Containers {
		if slices.Contains(c.Addrs, m.Addrs[0]) {
			return fmt.Sprintf("%s at %s", c, m.Addrs[0])
		}
	}
	return fmt.Sprintf("the container at %s, behind %s", m.Addrs[0], m.Veths[0].Veth)
}

// checkPolicyFiles reads every file that is in force or is named.
func checkPolicyFiles(x *survey.Survey) {
	files := []string{dropin.ReadSettings().PolicyFile}
	for _, n := range x.Networks {
		files = append(files, n.Config.PolicyFile)
	}
	for _, d := range x.Policies {
		files = append(files, d.File)
	}
	for _, file := range slices.Compact(slices.Sorted(slices.Values(files))) {
		if file == "" {
			continue
		}
		_, _, err := x.Host.ReadPolicy(file)
		if err == nil {
			continue
		}
		f := survey.Finding{Severity: survey.Error, Code: survey.PolicyInvalid, File: file, Cause: cnierr.Message(err),
			Details: []string{"there is no earlier policy, so every ADD is refused"}, Fix: "edit the file until `" + survey.Command("policy check "+conflist.Quote(file)) + "` passes it"}
		if fault, located := errors.AsType[*spec.Error](err); located {
			f.Line, f.Column, f.Cause = fault.Line, fault.Column, fault.Message
		}
		if slices.ContainsFunc(x.Policies, func(d *spec.Evaluator) bool { return d.File == file }) {
			f.Details = []string{"the last good policy stays in force until the next reboot, after which every ADD is refused"}
		}
		x.Report(f)
	}
}
