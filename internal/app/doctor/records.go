package doctor

import (
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/hostports"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
)

// checkDrift words the reconciler's difference.
func checkDrift(x *survey.Survey) {
	inUse := survey.ErrorIf(len(x.Seen.In(model.Attached)) > 0)
	kinds := map[model.DriftKind]survey.Finding{
		model.Missing:        {Severity: inUse, Code: survey.RulesMissing, Cause: "rules are missing, as after a firewall reload"},
		model.Shadowed:       {Severity: survey.Error, Code: survey.RulesShadowed, Cause: "older rules for the same host ports come first"},
		model.OrderDrift:     {Severity: inUse, Code: survey.RulesOrder, Cause: "our accepts belong after your drops and Docker's, and before any catch-all"},
		model.FirewalldDrift: {Severity: inUse, Code: survey.FirewalldWrong, Cause: "firewalld's zones or policies are not as the networks need them"},
		model.Duplicated:     {Severity: survey.Warning, Code: survey.RulesDuplicated, Cause: "rules are there more than once"},
		model.Stale:          {Severity: survey.Warning, Code: survey.RulesStale, Cause: "rules serve no running container"},
		model.LinkDrift:      {Severity: inUse, Code: survey.LinkWrong, Cause: "links or routes are not as the networks need them"},
		model.SysctlDrift:    {Severity: inUse, Code: survey.SysctlWrong, Cause: "sysctls are not as the networks need them"},
		model.NamespaceDrift: {Severity: survey.Error, Code: survey.AllocationCutOff, Cause: "a restart of dockerd has left allocations with no network, and Nomad does not notice"},
		model.LeaseDrift:     {Severity: survey.Warning, Code: survey.LeaseLost, Cause: "addresses in use have no lease, so stock plugins may give them out again"},
	}
	for _, d := range x.Seen.Drift {
		// Unfinished calls are among the leftovers.
		if f, worded := kinds[d.Kind]; worded {
			f.Details, f.Fix = []string{d.What}, x.CommandOnNomad("repair")
			x.Report(f)
		}
	}
}

// checkAdminChains reports the operator's rules that a flush has taken.
func checkAdminChains(x *survey.Survey) {
	for _, chain := range x.Seen.AdminChains {
		if len(chain.Lost) == 0 {
			continue
		}
		x.Report(survey.Finding{Severity: survey.Error, Code: survey.AdminRulesLost, Details: chain.Lost, Fix: survey.Command("repair"),
			Cause: fmt.Sprintf("a flush has taken your rules from %s chain %s; while one cannot be put back, as when its ipset is gone, "+
				"nothing is forwarded for containers (`%s` gives it up)", iptables.Program(chain.Family), chain.Name, survey.Command("repair --acknowledge"))})
	}
}

// checkLeftovers reports what gc would remove.
func checkLeftovers(x *survey.Survey) {
	for _, left := range x.Leftovers {
		if left.Kind == heal.LeftLock {
			continue
		}
		words := []string{string(left.Kind)}
		if left.ContainerID != "" {
			words = append(words, "of", left.ContainerID)
		}
		if left.Network != "" {
			words = append(words, "on", left.Network)
		}
		if len(left.Addrs) > 0 {
			words = append(words, fmt.Sprint(left.Addrs))
		}
		x.Report(survey.Finding{Severity: survey.Warning, Code: survey.Leftovers, Details: []string{strings.Join(words, " ")}, Fix: x.CommandOnFiles("gc"),
			Cause: "dead containers or unfinished calls still hold addresses or rules"})
	}
}

// checkRecords finds records that are damaged, untrue of their container, or hold a warning.
func checkRecords(x *survey.Survey) {
	for _, key := range x.Seen.Damaged {
		id, _ := key.Split()
		if !slices.ContainsFunc(x.Leftovers, func(l heal.Leftover) bool { return l.Kind == heal.LeftDamaged && l.ContainerID == id }) {
			x.Report(survey.Finding{Severity: survey.Warning, Code: survey.RecordDamaged, Details: []string{string(key)},
				Cause: "records of containers that may be running cannot be read, so repair cannot restore their rules",
				Fix:   "restart those allocations, or the Nomad agent if it sends CHECK"})
		}
	}
	for _, rec := range x.Seen.In(model.Attached) {
		if err := sandbox.Verify(rec); err != nil {
			x.Report(survey.Finding{Severity: survey.Error, Code: survey.ContainerBroken, Network: rec.Network.Name, Cause: cnierr.Message(err),
				Fix: "nomad alloc stop " + rec.ContainerID})
		}
		for _, text := range rec.Warnings {
			if strings.Contains(text, hostports.Taken) {
				continue // CheckSockets knows whether that is still so
			}
			cause, fix := cnierr.CauseAndFix(text, "remove the cause, and restart the allocation")
			x.Report(survey.Finding{Severity: survey.Warning, Code: survey.StoredWarning, Network: rec.Network.Name, Details: []string{rec.String()},
				Cause: "an earlier call warned: " + cause, Fix: fix})
		}
	}
}
