package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

const portMappings = "portMappings"

// checkConflists reports what is wrong in each file, with its line.
func checkConflists(x *survey.Survey) {
	for _, file := range x.Files {
		reportFileFaults(x, file)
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

// reportFileFaults reports what was found when the file was loaded.
func reportFileFaults(x *survey.Survey, file *conflist.File) {
	for _, fault := range file.Faults {
		f := survey.Finding{Severity: survey.Error, Code: survey.ConflistInvalid, Cause: fault.Cause, Fix: fault.Fix}
		switch fault.Kind {
		case conflist.Invalid:
		case conflist.Unloadable:
			f.Code = survey.ConflistUnloadable
			f.Cause = "Nomad cannot load this file: " + f.Cause
		case conflist.Ignored:
			f.Severity, f.Code = survey.Warning, survey.ConflistIgnored
		case conflist.Duplicate:
			f.Severity, f.Code = survey.Warning, survey.ConflistDuplicate
		}
		x.ReportIn(file, fault.Position, f)
	}
}

// checkNameCase finds a network that no job can ask for. It leaves alone one that some
// other runtime evidently uses.
func checkNameCase(x *survey.Survey, file *conflist.File) {
	lower := strings.ToLower(file.Name)
	inUse := slices.ContainsFunc(x.Containers, func(c survey.Container) bool { return c.Network == file.Name })
	if lower == file.Name || inUse || x.OnlyOtherRuntimesRead(filepath.Dir(file.Path)) {
		return
	}
	x.ReportIn(file, file.Locate("name"), survey.Finding{
		Severity: survey.Error,
		Code:     survey.ConflistUnloadable,
		Cause:    fmt.Sprintf("Nomad turns a job's network mode to lower case, so it never finds network %q", file.Name),
		Fix:      fmt.Sprintf("name it %q, and restart Nomad", lower),
	})
}

// checkStockFault takes the reason why we would refuse a stock conflist, and reports it only if
// the stock plugins refuse that too.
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
	return survey.Finding{
		Severity: severity,
		Code:     survey.ConflistInvalid,
		Cause:    fault.Problem(),
		Fix:      cmp.Or(fault.Fix, "correct the conflist"),
	}
}

// checkNetwork looks at a conflist that could be parsed.
func checkNetwork(x *survey.Survey, n survey.Network) {
	// checkOverlaps reports a subnet that cuts the host off, for stock networks too.
	reportedElsewhere := errors.Is(n.Fault, reconcile.ErrCutsOff) || x.FeatureExplains(n.Fault)
	if n.Fault != nil && !n.Stock && !reportedElsewhere {
		fault := config.FaultOf(n.Fault)
		x.ReportIn(n.File, n.Locate(fault.Field), invalid(survey.Error, fault))
	}
	for _, text := range n.Config.Warnings {
		x.ReportIn(n.File, n.Locate(""), survey.Finding{
			Severity: survey.Warning,
			Code:     survey.ConflistIgnored,
			Cause:    text,
			Fix:      "remove the key, or move it to a delegate",
		})
	}
	checkCapability(x, n)
	checkHostAccess(x, n)
}

// checkHostAccess finds macvlan and ipvlan networks whose containers the host cannot reach.
func checkHostAccess(x *survey.Survey, n survey.Network) {
	for _, d := range n.Config.Delegates {
		if d.Link == nil || !d.Link.Sibling(d.Type) || n.Config.HostAccess != nil {
			continue
		}
		fix := `add "hostAccess": {} to the ` + config.PluginName + " entry"
		if n.Stock {
			fix = "wrap the file with `" + survey.Command("migrate "+conflist.Quote(n.File.Path)) + "`, and " + fix
		}
		x.ReportIn(n.File, n.Locate(d.Field), survey.Finding{
			Severity: survey.Warning,
			Code:     survey.NoHostAccess,
			Cause:    "the host cannot reach its own " + d.Type + " containers, so health checks and mapped ports get no answer",
			Fix:      fix,
		})
	}
}

// checkCapability finds a network on which the ports that a job asks for would not be mapped.
func checkCapability(x *survey.Survey, n survey.Network) {
	// A portmap entry of the runtime's own, after ours, does the job too.
	mappedElsewhere := !n.Stock && slices.ContainsFunc(n.File.Plugins, func(p config.Object) bool {
		return p.Type() == config.TypePortmap && conflist.Declares(p, portMappings)
	})
	if mappedElsewhere {
		return
	}
	portmap := n.Config.Find(config.TypePortmap)
	if portmap == nil {
		checkMissingPortmap(x, n)
		return
	}
	// The runtime sends the ports to the entry that it calls: portmap in a stock file, and otherwise ours.
	entry := config.PluginName
	field := "capabilities"
	asks := n.Config.Capabilities[portMappings]
	if n.Stock {
		entry = config.TypePortmap
		field = portmap.Field
		asks = portmap.Capabilities[portMappings]
	}
	if asks || len(portmap.Portmap.Mappings) > 0 {
		return
	}
	x.ReportIn(n.File, n.Locate(field), survey.Finding{
		Severity: survey.Error,
		Code:     survey.PortCapability,
		Cause:    "the " + entry + " entry lacks the portMappings capability, so the runtime sends no ports and reports no error",
		Fix:      `add "capabilities": {"portMappings": true} to that entry, and restart Nomad`,
	})
}

// checkMissingPortmap takes a network without a portmap entry, and warns if it seems meant to have ports.
func checkMissingPortmap(x *survey.Survey, n survey.Network) {
	routed := n.Config.HasGateway()
	switch {
	// Many stock networks are meant to have no ports, so they are reported only when the operator follows one.
	case n.Stock && routed && x.Port != 0:
		x.ReportIn(n.File, n.File.Locate("plugins"), survey.Finding{
			Severity: survey.Warning,
			Code:     survey.PortCapability,
			Cause:    "no plugin maps ports, so those that a job asks for do not answer",
			Fix:      `add {"type": "portmap", "capabilities": {"portMappings": true}} to "plugins", and restart its allocations`,
		})
	case !n.Stock && (routed || n.Config.Capabilities[portMappings]):
		x.ReportIn(n.File, n.Locate("delegates"), survey.Finding{
			Severity: survey.Warning,
			Code:     survey.PortCapability,
			Cause:    "no delegate maps ports, so those that a job asks for do not answer",
			Fix:      `add {"type": "portmap"} to "delegates", and "capabilities": {"portMappings": true} beside it`,
		})
	}
}
