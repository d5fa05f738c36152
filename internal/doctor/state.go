package doctor

import (
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/attach"
	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/model"
)

// checkDrift words the reconciler's difference.
func (x *exam) checkDrift() {
	inUse := severityIf(len(x.seen.Live) > 0)
	kinds := map[attach.DriftKind]Finding{
		attach.DriftKind(model.Missing):     {Severity: inUse, Code: RulesMissing, Cause: "rules are missing, as after a firewall reload"},
		attach.DriftKind(model.Shadowed):    {Severity: Error, Code: RulesShadowed, Cause: "older rules for the same host ports come first"},
		attach.DriftKind(model.Duplicated):  {Severity: Warning, Code: RulesDuplicated, Cause: "rules are there more than once"},
		attach.DriftKind(model.Stale):       {Severity: Warning, Code: RulesStale, Cause: "rules serve no running container"},
		attach.DriftKind(model.LinkDrift):   {Severity: inUse, Code: LinkWrong, Cause: "links or routes are not as the networks need them"},
		attach.DriftKind(model.SysctlDrift): {Severity: inUse, Code: SysctlWrong, Cause: "sysctls are not as the networks need them"},
		attach.DriftLease:                   {Severity: Warning, Code: LeaseLost, Cause: "addresses in use have no lease, so stock plugins may give them out again"},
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
	return slices.ContainsFunc(x.seen.Drift, func(d attach.Drift) bool { return d.Kind == attach.DriftKind(problem) })
}

func (x *exam) checkLeftovers() {
	for _, left := range x.leftovers {
		if left.Kind == attach.LeftLock {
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
		if !slices.ContainsFunc(x.leftovers, func(l attach.Leftover) bool { return l.Kind == attach.LeftDamaged && l.ContainerID == id }) {
			x.report(Finding{Severity: Warning, Code: RecordDamaged, Details: []string{string(key)},
				Cause: "records of containers that may be running cannot be read, so repair cannot restore their rules",
				Fix:   "restart those allocations, or the Nomad agent if it sends CHECK"})
		}
	}
	for _, rec := range x.seen.Live {
		if err := attach.Verify(rec); err != nil {
			x.report(Finding{Severity: Error, Code: ContainerBroken, Network: rec.Network.Name, Cause: cnierr.Message(err),
				Fix: "nomad alloc stop " + rec.ContainerID})
		}
		for _, text := range rec.Warnings {
			cause, fix := cnierr.CauseAndFix(text, "remove the cause, and restart the allocation")
			x.report(Finding{Severity: Warning, Code: StoredWarning, Network: rec.Network.Name, Details: []string{rec.String()},
				Cause: "an earlier call warned: " + cause, Fix: fix})
		}
	}
}
