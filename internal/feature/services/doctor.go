package services

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
)

// Checks implements survey.Checker. It has none on a host where no network or container has the key.
func (Feature) Checks(x *survey.Survey) survey.Checks {
	config, faults := FindConfig(x.Files, x.Locations)
	if config == nil && len(Nameservers(x.Seen.InForce())) == 0 {
		return survey.Checks{}
	}
	return survey.Checks{At: map[survey.Stage]func(context.Context){
		survey.AfterFirewalls: func(ctx context.Context) { checkResolver(ctx, x) },
		survey.AfterHost: func(context.Context) {
			checkAgent(x)
			if config != nil {
				checkSettings(x, *config, faults)
				checkStored(x)
			}
		},
	}}
}

// checkSettings reports the networks whose value of the key does not hold. The core reports the files that are faulty.
func checkSettings(x *survey.Survey, config Config, faults map[string]error) {
	for _, n := range config.Networks {
		if fault := faults[n.File]; fault != nil {
			x.Report(survey.Finding{
				Severity: survey.Warning, Code: settingsDiffer, Network: n.Name, File: n.File,
				Cause: fmt.Sprintf("%q differs from that of %s, which holds for the whole host", Key, config.Networks[0].File),
				Fix:   "give every network of this host the same value",
			})
		}
	}
}

func checkAgent(x *survey.Survey) {
	if !duty.AgentRuns() {
		x.Report(survey.Finding{
			Severity: survey.Error, Code: agentStopped,
			Cause: duty.AgentName + " is not running, so containers can look up no name, and service addresses are not kept up to date",
			Fix:   "systemctl enable --now " + duty.AgentName,
		})
		return
	}
	problems, err := readProblems()
	x.Failed("read what the agent says of services", err)
	for _, p := range problems {
		x.Report(survey.Finding{Severity: survey.ErrorIf(!p.Warning), Code: p.Code, Cause: p.Cause, Fix: p.Fix})
	}
}

func checkStored(x *survey.Survey) {
	hasIPv6 := slices.ContainsFunc(Served(x.Seen.Snapshot), func(n model.Network) bool { return n.Serves(model.IPv6) })
	var unaddressed, cut []string
	hasty := map[string]bool{}
	err := FilesIn(x.Host.Store).Each(func(s catalog.Service) {
		if s.Lacks(model.IPv4) || (hasIPv6 && s.Lacks(model.IPv6)) {
			unaddressed = append(unaddressed, s.String())
		}
		if s.Omitted > 0 {
			cut = append(cut, fmt.Sprintf("%s: %s", s.Name, command.Count(s.Omitted, "instance")))
		}
		for _, i := range s.Instances {
			if i.NoShutdownDelay {
				hasty[fmt.Sprintf("%s of job %s", s.Name, i.Job.ID)] = true
			}
		}
	})

	if err != nil {
		x.Report(survey.Finding{
			Severity: survey.Error, Code: NotInForce,
			Cause: "some services are out of reach: " + cnierr.Message(err),
			Fix:   "systemctl restart " + duty.AgentName,
		})
	}
	reportAny(x, unaddressed, survey.Finding{
		Severity: survey.Error, Code: overLimit,
		Cause: fmt.Sprintf("some services have no address, since the range is full or %d others have one", catalog.MostServices),
		Fix:   "give " + Key + ".ranges a larger range, or stop services that are not needed",
	})
	reportAny(x, cut, survey.Finding{
		Severity: survey.Warning, Code: overLimit,
		Cause: fmt.Sprintf("some instances get no traffic, since a service may have %d and all together %d", catalog.MostOfOneService, catalog.MostInstances),
		Fix:   "run fewer instances under one name",
	})
	reportAny(x, slices.Collect(maps.Keys(hasty)), survey.Finding{
		Severity: survey.Warning, Code: noShutdownDelay,
		Cause: "some services' tasks are stopped before the nodes have stopped sending to them, so a deployment fails requests",
		Fix:   `set shutdown_delay = "2s" in the group or task that has the service block`,
	})
}

// reportAny reports a finding with the first few of its details, unless there are none.
func reportAny(x *survey.Survey, details []string, f survey.Finding) {
	const most = 20
	if len(details) == 0 {
		return
	}
	slices.Sort(details)
	f.Details = details
	if len(details) > most {
		f.Details = slices.Concat(details[:most], []string{fmt.Sprintf("and %d more", len(details)-most)})
	}
	x.Report(f)
}
