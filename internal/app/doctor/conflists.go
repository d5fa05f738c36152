package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/facts"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

const portMappings = "portMappings"

// checkConflists reports what is wrong in each file, with its line.
func checkConflists(x *survey.Survey) {
	for _, file := range x.Files {
		for _, fault := range file.Faults {
			f := survey.Finding{Severity: survey.Error, Code: survey.ConflistInvalid, Cause: fault.Cause, Fix: fault.Fix}
			switch fault.Kind {
			case conflist.Invalid:
			case conflist.Unloadable:
				f.Code, f.Cause = survey.ConflistUnloadable, "Nomad cannot load this file: "+f.Cause
			case conflist.Ignored:
				f.Severity, f.Code = survey.Warning, survey.ConflistIgnored
			case conflist.Duplicate:
				f.Severity, f.Code = survey.Warning, survey.ConflistDuplicate
			}
			x.ReportIn(file, fault.Position, f)
		}
		if !file.InForce() {
			continue
		}
		checkNameCase(x, file)
		if at := slices.IndexFunc(x.Networks, func(n survey.Network) bool { return n.File == file }); at >= 0 {
			checkNetwork(x, x.Networks[at])
		} else if _, err := file.Wrapped(); err != nil {
			checkStockFault(x, survey.Network{File: file, Stock: true}, *config.FaultOf(err))
		}
	}
}

// checkNameCase finds a network that no job can ask for. It leaves alone one that some
// other runtime evidently uses.
func checkNameCase(x *survey.Survey, file *conflist.File) {
	lower, dir := strings.ToLower(file.Name), filepath.Dir(file.Path)
	inUse := slices.ContainsFunc(x.Containers, func(c survey.Container) bool { return c.Network == file.Name })
	if lower == file.Name || inUse || x.OnlyOtherRuntimesRead(dir) {
		return
	}
	x.ReportIn(file, file.Locate("name"), survey.Finding{Severity: survey.Error, Code: survey.ConflistUnloadable,
		Cause: fmt.Sprintf("Nomad turns a job's network mode to lower case, so it never finds network %q", file.Name),
		Fix:   fmt.Sprintf("name it %q, and restart Nomad", lower)})
}

// checkStockFault reports the faults on which stock plugins agree with us. The
// rest of what we would refuse, they may well accept.
func checkStockFault(x *survey.Survey, n survey.Network, fault config.Error) {
	switch field := fault.Field; {
	case field == "name":
		x.ReportIn(n.File, n.File.Locate(field), invalid(survey.Error, &fault))
	case strings.Contains(field, ".ipam."):
		fault.Field = strings.Replace(field, "delegates", "plugins", 1)
		x.ReportIn(n.File, n.Locate(field), invalid(survey.Warning, &fault))
	}
}

func invalid(severity survey.Severity, fault *config.Error) survey.Finding {
	return survey.Finding{Severity: severity, Code: survey.ConflistInvalid, Cause: fault.Problem(), Fix: cmp.Or(fault.Fix, "correct the conflist")}
}

func checkNetwork(x *survey.Survey, n survey.Network) {
	// checkOverlaps reports a subnet that cuts the host off, for stock networks too.
	reportedElsewhere := errors.Is(n.Fault, facts.ErrCutsOff) || x.FeatureExplains(n.Fault)
	if n.Fault != nil && !n.Stock && !reportedElsewhere {
		fault := config.FaultOf(n.Fault)
		x.ReportIn(n.File, n.Locate(fault.Field), invalid(survey.Error, fault))
	}
	for _, text := range n.Config.Warnings {
		x.ReportIn(n.File, n.Locate(""), survey.Finding{Severity: survey.Warning, Code: survey.ConflistIgnored, Cause: text, Fix: "remove the key, or move it to a delegate"})
	}
	checkCapability(x, n)
	for _, d := range n.Config.Delegates {
		if d.Link == nil || !d.Link.Sibling(d.Type) || n.Config.HostAccess != nil {
			continue
		}
		fix := `add "hostAccess": {} to the ` + config.PluginName + " entry"
		if n.Stock {
			fix = "wrap the file with `" + survey.Command("migrate "+conflist.Quote(n.File.Path)) + "`, and " + fix
		}
		x.ReportIn(n.File, n.Locate(d.Field), survey.Finding{Severity: survey.Warning, Code: survey.NoHostAccess, Fix: fix,
			Cause: "the host cannot reach its own " + d.Type + " containers, so health checks and mapped ports get no answer"})
	}
}

func checkCapability(x *survey.Survey, n survey.Network) {
	portmap := n.Config.Find(config.TypePortmap)
	routed := n.Config.Routed()
	asks, entry, place := n.Config.Capabilities[portMappings], config.PluginName, n.Locate("capabilities")
	if n.Stock && portmap != nil {
		asks, entry, place = portmap.Capabilities[portMappings], config.TypePortmap, n.Locate(portmap.Field)
	}
	// A portmap entry of the runtime's own, after ours, does the job too.
	elsewhere := !n.Stock && slices.ContainsFunc(n.File.Plugins, func(p config.Object) bool {
		return p.Type() == config.TypePortmap && conflist.Declares(p, portMappings)
	})
	switch {
	case elsewhere, portmap != nil && len(portmap.Portmap.Mappings) > 0:
	case portmap != nil && !asks:
		x.ReportIn(n.File, place, survey.Finding{Severity: survey.Error, Code: survey.PortCapability,
			Cause: "the " + entry + " entry lacks the portMappings capability, so the runtime sends no ports and reports no error",
			Fix:   `add "capabilities": {"portMappings": true} to that entry, and restart Nomad`})
	// Many a stock network is meant to have no ports, so this waits until one is missed.
	case portmap == nil && n.Stock && routed && x.Port != 0:
		x.ReportIn(n.File, n.File.Locate("plugins"), survey.Finding{Severity: survey.Warning, Code: survey.PortCapability,
			Cause: "no plugin maps ports, so those that a job asks for do not answer",
			Fix:   `add {"type": "portmap", "capabilities": {"portMappings": true}} to "plugins", and restart its allocations`})
	case portmap == nil && !n.Stock && (asks || routed):
		x.ReportIn(n.File, n.Locate("delegates"), survey.Finding{Severity: survey.Warning, Code: survey.PortCapability,
			Cause: "no delegate maps ports, so those that a job asks for do not answer",
			Fix:   `add {"type": "portmap"} to "delegates", and "capabilities": {"portMappings": true} beside it`})
	}
}
