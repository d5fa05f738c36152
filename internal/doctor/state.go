package doctor

import (
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/gc"
	"nomad-bridge-cni/internal/hostports"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/sandbox"
)

// checkDrift words the reconciler's difference.
func (x *exam) checkDrift() {
	inUse := severityIf(len(x.seen.In(model.Attached)) > 0)
	kinds := map[model.DriftKind]Finding{
		model.Missing:        {Severity: inUse, Code: RulesMissing, Cause: "rules are missing, as after a firewall reload"},
		model.Shadowed:       {Severity: Error, Code: RulesShadowed, Cause: "older rules for the same host ports come first"},
		model.OrderDrift:     {Severity: inUse, Code: RulesOrder, Cause: "container traffic is accepted before Docker's isolation and DOCKER-USER see it"},
		model.FirewalldDrift: {Severity: inUse, Code: FirewalldWrong, Cause: "firewalld's zones or policies are not as the networks need them"},
		model.Duplicated:     {Severity: Warning, Code: RulesDuplicated, Cause: "rules are there more than once"},
		model.Stale:          {Severity: Warning, Code: RulesStale, Cause: "rules serve no running container"},
		model.LinkDrift:      {Severity: inUse, Code: LinkWrong, Cause: "links or routes are not as the networks need them"},
		model.SysctlDrift:    {Severity: inUse, Code: SysctlWrong, Cause: "sysctls are not as the networks need them"},
		model.NamespaceDrift: {Severity: Error, Code: AllocationCutOff, Cause: "a restart of dockerd has left allocations with no network, and Nomad does not notice"},
		model.LeaseDrift:     {Severity: Warning, Code: LeaseLost, Cause: "addresses in use have no lease, so stock plugins may give them out again"},
	}
	for _, d := range x.seen.Drift {
		// Unfinished calls are among the leftovers.
		if f, worded := kinds[d.Kind]; worded {
			f.Details, f.Fix = []string{d.What}, command("repair")
			x.report(f)
		}
	}
}

func (x *exam) drifted(problem model.DriftKind) bool {
	return slices.ContainsFunc(x.seen.Drift, func(d model.Drift) bool { return d.Kind == problem })
}

func (x *exam) checkLeftovers() {
	for _, left := range x.leftovers {
		if left.Kind == gc.Lock {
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
		x.report(Finding{Severity: Warning, Code: Leftovers, Details: []string{strings.Join(words, " ")}, Fix: x.commandOnFiles("gc"),
			Cause: "dead containers or unfinished calls still hold addresses or rules"})
	}
}

func (x *exam) checkRecords() {
	for _, key := range x.seen.Damaged {
		id, _ := key.Split()
		if !slices.ContainsFunc(x.leftovers, func(l gc.Leftover) bool { return l.Kind == gc.Damaged && l.ContainerID == id }) {
			x.report(Finding{Severity: Warning, Code: RecordDamaged, Details: []string{string(key)},
				Cause: "records of containers that may be running cannot be read, so repair cannot restore their rules",
				Fix:   "restart those allocations, or the Nomad agent if it sends CHECK"})
		}
	}
	for _, rec := range x.seen.In(model.Attached) {
		if err := sandbox.Verify(rec); err != nil {
			x.report(Finding{Severity: Error, Code: ContainerBroken, Network: rec.Network.Name, Cause: cnierr.Message(err),
				Fix: "nomad alloc stop " + rec.ContainerID})
		}
		for _, text := range rec.Warnings {
			if strings.Contains(text, hostports.Taken) {
				continue // checkSockets knows whether that is still so
			}
			cause, fix := cnierr.CauseAndFix(text, "remove the cause, and restart the allocation")
			x.report(Finding{Severity: Warning, Code: StoredWarning, Network: rec.Network.Name, Details: []string{rec.String()},
				Cause: "an earlier call warned: " + cause, Fix: fix})
		}
	}
}
