// Package doctor finds out why an address does not answer, by running the checks of its
// subpackages in order. It changes nothing.
package doctor

import (
	"cmp"
	"context"
	"slices"

	"nomad-bridge-cni/internal/app/doctor/buffers"
	"nomad-bridge-cni/internal/app/doctor/finding"
	"nomad-bridge-cni/internal/app/doctor/forwarding"
	"nomad-bridge-cni/internal/app/doctor/mtus"
	"nomad-bridge-cni/internal/app/doctor/neighbours"
	"nomad-bridge-cni/internal/app/doctor/peers"
	"nomad-bridge-cni/internal/app/doctor/policies"
	"nomad-bridge-cni/internal/app/doctor/ports"
	"nomad-bridge-cni/internal/app/doctor/records"
	"nomad-bridge-cni/internal/app/doctor/rulesets"
	"nomad-bridge-cni/internal/app/doctor/setup"
	"nomad-bridge-cni/internal/app/doctor/subnets"
	"nomad-bridge-cni/internal/app/doctor/survey"
	"nomad-bridge-cni/internal/app/doctor/trials"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model"
)

// Input is what to examine, besides the host.
type Input = survey.Input

// Report is the outcome of an examination.
type Report struct {
	// Findings has the errors first.
	Findings []finding.Finding `json:"findings"`
	// Paths says where Input.Port leads.
	Paths []ports.Path `json:"paths,omitempty"`
	// Probes says what answered, under Input.Probe.
	Probes []trials.Probed `json:"probes,omitzero"`
	// Peers says the same of the other nodes of cluster networks.
	Peers     []peers.Probed `json:"peers,omitempty"`
	Conflists int            `json:"conflists"`
	Running   int            `json:"running"`
	// DropIn is the drop-in's directory, if it is in effect.
	DropIn string `json:"dropIn,omitempty"`
}

// HasErrors reports whether any finding is more than a warning.
func (r *Report) HasErrors() bool {
	return slices.ContainsFunc(r.Findings, func(f finding.Finding) bool { return f.Severity == finding.Error })
}

// Examine fails only if the records cannot be read or ctx ends. A check that cannot
// be made is a finding.
func Examine(ctx context.Context, h *reconcile.Host, in Input) (*Report, error) {
	x, err := survey.Take(ctx, h, in)
	if err != nil {
		return nil, err
	}
	report := &Report{Conflists: len(in.Files), Running: len(x.Containers)}
	setup.CheckNomadConfig(x)
	setup.CheckConflists(x)
	setup.CheckDelegates(ctx, x)
	setup.CheckModules(x)
	records.CheckDrift(x)
	policies.Check(x)
	records.CheckAdminChains(x)
	records.CheckLeftovers(x)
	records.CheckContainers(x)
	records.CheckAllocations(ctx, x)
	forwarding.CheckSysctls(x)
	defer x.ReadFirewalls(ctx)()
	checkFirewalls(x)
	buffers.Check(ctx, x)
	neighbours.Check(x)
	peers.Check(x)
	ports.CheckSockets(x)
	subnets.CheckPools(x)
	subnets.CheckOverlaps(x)
	mtus.CheckNetworks(x)
	mtus.CheckVeths(x)
	setup.CheckLinkSpeed(x)
	report.DropIn = setup.CheckDropIn(x)
	if in.Port != 0 {
		report.Paths = ports.Follow(x)
	}
	if in.Probe {
		report.Probes, report.Peers = trials.Run(ctx, x), peers.Probe(ctx, x)
	}
	// Checks that were cut short would blame what they did not get to see.
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	report.Findings = x.Findings
	slices.SortStableFunc(report.Findings, func(a, b finding.Finding) int { return cmp.Compare(a.Severity, b.Severity) })
	return report, nil
}

func checkFirewalls(x *survey.Survey) {
	rulesets.CheckVariants(x)
	for _, family := range model.Families {
		rulesets.Check(x, family)
		forwarding.CheckFlows(x, family)
		forwarding.CheckObstacles(x, family)
		forwarding.CheckHostClients(x, family)
		x.Failed("read nftables", x.Firewalls[family].Foreign.Err())
	}
	rulesets.CheckSavedFiles(x)
}
