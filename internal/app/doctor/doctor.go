// Package doctor finds out why an address does not answer, by running the checks of its
// subpackages in order. It changes nothing.
package doctor

import (
	"cmp"
	"context"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/survey"
	clusteradmin "nomad-bridge-cni/internal/feature/cluster/admin"
	dropinadmin "nomad-bridge-cni/internal/feature/dropin/admin"
	policyadmin "nomad-bridge-cni/internal/feature/policy/admin"
	"nomad-bridge-cni/internal/model"
)

// Input is what to examine, besides the host.
type Input = survey.Input

// Report is the outcome of an examination.
type Report struct {
	// Findings has the errors first.
	Findings []survey.Finding `json:"findings"`
	// Paths says where Input.Port leads.
	Paths []PortPath `json:"paths,omitempty"`
	// Probes says what answered, under Input.Probe.
	Probes []Probed `json:"probes,omitzero"`
	// Peers says the same of the other nodes of cluster networks.
	Peers     []clusteradmin.Probed `json:"peers,omitempty"`
	Conflists int                   `json:"conflists"`
	Running   int                   `json:"running"`
	// DropIn is the drop-in's directory, if it is in effect.
	DropIn string `json:"dropIn,omitempty"`
}

// HasErrors reports whether any finding is more than a warning.
func (r *Report) HasErrors() bool {
	return slices.ContainsFunc(r.Findings, func(f survey.Finding) bool { return f.Severity == survey.Error })
}

// Examine fails only if the records cannot be read or ctx ends. A check that cannot
// be made is a finding.
func Examine(ctx context.Context, h *reconcile.Host, in Input) (*Report, error) {
	x, err := survey.Take(ctx, h, in)
	if err != nil {
		return nil, err
	}
	report := &Report{Conflists: len(in.Files), Running: len(x.Containers)}
	checkNomadConfig(x)
	checkConflists(x)
	checkDelegates(ctx, x)
	checkModules(x)
	checkDrift(x)
	policyadmin.Check(x)
	checkAdminChains(x)
	checkLeftovers(x)
	checkRecords(x)
	checkAllocations(ctx, x)
	checkForwardingSysctls(x)
	defer x.ReadFirewalls(ctx)()
	checkFirewalls(x)
	checkNetlinkBuffers(ctx, x)
	checkNeighbourTables(x)
	clusteradmin.Check(x)
	checkHostSockets(x)
	checkPools(x)
	checkOverlaps(x)
	checkNetworkMTUs(x)
	checkVethMTUs(x)
	checkLinkSpeed(x)
	report.DropIn = dropinadmin.CheckDropIn(x)
	if in.Port != 0 {
		report.Paths = followPort(x)
	}
	if in.Probe {
		report.Probes, report.Peers = probeContainers(ctx, x), clusteradmin.Probe(ctx, x)
	}
	// Checks that were cut short would blame what they did not get to see.
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	report.Findings = x.Findings
	slices.SortStableFunc(report.Findings, func(a, b survey.Finding) int { return cmp.Compare(a.Severity, b.Severity) })
	return report, nil
}

func checkFirewalls(x *survey.Survey) {
	checkIPTablesVariants(x)
	for _, family := range model.Families {
		checkRuleset(x, family)
		checkForwarding(x, family)
		checkObstacles(x, family)
		checkHostClients(x, family)
		x.Failed("read nftables", x.Firewalls[family].Foreign.Err())
	}
	checkSavedRulesets(x)
}
