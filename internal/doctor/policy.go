package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/conflist"
	"nomad-bridge-cni/internal/dropin"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/policy"
	"nomad-bridge-cni/internal/policyadmin"
)

// The kinds of finding about policies. What a policy means to drop is none.
const (
	PolicyInvalid      Code = "policy-invalid"
	PolicyPending      Code = "policy-pending"
	PolicyUnidentified Code = "policy-unidentified"
	PolicyOrphaned     Code = "policy-orphaned"
)

// checkPolicies notes the policies in force, for the checks that follow packets.
func (x *exam) checkPolicies() {
	var err error
	x.policies, err = x.host.PolicyDomains(x.seen.Scopes())
	x.failed("read the policies in force", err)
	x.checkPolicyFiles()

	choices, err := policyadmin.Choices(x.host, x.Files)
	x.failed("read the policies in force", err)
	pending := Finding{Severity: Warning, Code: PolicyPending, Cause: "the policy on disk is not the one in force", Fix: x.commandOnFiles("policy apply")}
	for _, choice := range choices {
		if d := cmp.Or(x.seen.DomainOf(choice.Network), &model.Domain{}); d.File != choice.File {
			pending.Details = append(pending.Details, fmt.Sprintf("network %s names %s, and is under %s", choice.Network, cmp.Or(choice.File, "no file"), cmp.Or(d.File, "none")))
		}
	}
	for _, d := range x.seen.Drift {
		if d.Kind == model.PolicyDrift {
			pending.Details = append(pending.Details, d.What)
		}
	}
	if len(pending.Details) > 0 {
		x.report(pending)
	}

	for _, d := range x.policies {
		for _, m := range d.Members {
			if !m.Job.Identified() {
				x.report(Finding{Severity: Warning, Code: PolicyUnidentified, Network: m.Network, Details: []string{x.nameOf(m)},
					Cause: "containers have no job identity, so no rule of the policy limits or admits them",
					Fix:   "restart Nomad 1.9.4 or later, which then says whose they are; or stop those allocations"})
			}
		}
	}
	if tables := x.seen.OrphanTables; len(tables) > 0 {
		x.report(Finding{Severity: Warning, Code: PolicyOrphaned, Details: tables, Fix: x.commandOnFiles("init") + ", and restart Nomad",
			Cause: "the record of a policy is lost; its tables stay as they are while they hold a container, and admit no new one"})
	}
}

func (x *exam) nameOf(m model.Member) string {
	if m.ContainerID != "" {
		return fmt.Sprintf("container %s at %s", m.ContainerID, m.Addrs[0])
	}
	for _, c := range x.containers {
		if slices.Contains(c.addrs, m.Addrs[0]) {
			return fmt.Sprintf("%s at %s", c, m.Addrs[0])
		}
	}
	return fmt.Sprintf("the container at %s, behind %s", m.Addrs[0], m.Plugs[0].Veth)
}

// checkPolicyFiles reads every file that is in force or is named.
func (x *exam) checkPolicyFiles() {
	files := []string{dropin.ReadSettings().PolicyFile}
	for _, n := range x.networks {
		files = append(files, n.cfg.PolicyFile)
	}
	for _, d := range x.policies {
		files = append(files, d.File)
	}
	for _, file := range slices.Compact(slices.Sorted(slices.Values(files))) {
		if file == "" {
			continue
		}
		_, _, err := x.host.ReadPolicy(file)
		if err == nil {
			continue
		}
		f := Finding{Severity: Error, Code: PolicyInvalid, File: file, Cause: cnierr.Message(err),
			Details: []string{"there is no earlier policy, so every ADD is refused"}, Fix: "edit the file until `" + command("policy check "+conflist.Quote(file)) + "` passes it"}
		if fault, located := errors.AsType[*policy.Error](err); located {
			f.Line, f.Column, f.Cause = fault.Line, fault.Column, fault.Message
		}
		if slices.ContainsFunc(x.policies, func(d *policy.Domain) bool { return d.File == file }) {
			f.Details = []string{"the last good policy stays in force until the next reboot, after which every ADD is refused"}
		}
		x.report(f)
	}
}

// policyAt says how a policy limits the clients of a container's port, or returns "".
func (x *exam) policyAt(p port) string {
	for _, d := range x.policies {
		if limit := d.At(p.to.Addr()).Admits(policy.PortOf(policy.Protocol(p.Protocol.Number()), p.to.Port()), d.Text); limit != "" && d.Audit {
			return d.File + ", once it is enforced: " + limit
		} else if limit != "" {
			return d.File + ": " + limit
		}
	}
	return ""
}

// policyAgainstPings says why a policy drops a container's pings, or returns "".
func (x *exam) policyAgainstPings(from, to netip.Addr) string {
	for _, d := range x.policies {
		if verdict := d.Judge(from, to, policy.PortOf(policy.ICMP, 0)); !verdict.Allowed() && !d.Audit {
			return "the policy's " + verdict.Denial(d.Text)
		}
	}
	return ""
}
