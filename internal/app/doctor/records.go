package doctor

import (
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/hostports"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
)

// checkRecords finds records that are damaged, that no longer match their container, or that hold a warning.
func checkRecords(x *survey.Survey) {
	for _, key := range x.Seen.Damaged {
		id, _ := key.Split()
		isLeftover := func(l heal.Leftover) bool { return l.Kind == heal.LeftDamaged && l.ContainerID == id }
		if !slices.ContainsFunc(x.Leftovers, isLeftover) {
			x.Report(survey.Finding{
				Severity: survey.Warning,
				Code:     survey.RecordDamaged,
				Cause:    "records of containers that may be running cannot be read, so repair cannot restore their rules",
				Details:  []string{string(key)},
				Fix:      "restart those allocations, or the Nomad agent if it sends CHECK",
			})
		}
	}
	for _, rec := range x.Seen.In(model.Attached) {
		if err := sandbox.Verify(rec); err != nil {
			x.Report(survey.Finding{
				Severity: survey.Error,
				Code:     survey.ContainerBroken,
				Network:  rec.Network.Name,
				Cause:    cnierr.Message(err),
				Fix:      "nomad alloc stop " + rec.ContainerID,
			})
		}
		for _, text := range rec.Warnings {
			if strings.Contains(text, hostports.Taken) {
				continue // checkHostSockets finds out whether the port is still taken.
			}
			cause, fix := cnierr.CauseAndFix(text, "remove the cause, and restart the allocation")
			x.Report(survey.Finding{
				Severity: survey.Warning,
				Code:     survey.StoredWarning,
				Network:  rec.Network.Name,
				Cause:    "an earlier call warned: " + cause,
				Details:  []string{rec.String()},
				Fix:      fix,
			})
		}
	}
}
