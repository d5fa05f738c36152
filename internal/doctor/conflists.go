package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/conflist"
	"nomad-bridge-cni/internal/facts"
)

const portMappings = "portMappings"

func (x *exam) checkConflists(ctx context.Context) {
	for _, file := range x.Files {
		for _, fault := range file.Faults {
			f := Finding{Severity: Error, Code: ConflistInvalid, Cause: fault.Cause, Fix: fault.Fix}
			switch fault.Kind {
			case conflist.Invalid:
			case conflist.Unloadable:
				f.Code, f.Cause = ConflistUnloadable, "Nomad cannot load this file: "+f.Cause
			case conflist.Ignored:
				f.Severity, f.Code = Warning, ConflistIgnored
			case conflist.Duplicate:
				f.Severity, f.Code = Warning, ConflistDuplicate
			}
			x.reportIn(file, fault.Position, f)
		}
		if !file.InForce() {
			continue
		}
		x.checkNameCase(file)
		n := network{file: file, cfg: file.Network, stock: file.Network == nil}
		if n.stock {
			var err error
			if n.cfg, err = file.Wrapped(); err != nil {
				x.checkStockFault(n, *config.FaultOf(err))
			}
		}
		if n.cfg != nil {
			n.Plan = facts.Plan(ctx, x.host.Store, n.cfg, config.Call{})
			x.networks = append(x.networks, n)
			x.checkNetwork(n)
		}
	}
}

// checkStockFault reports the faults on which stock plugins agree with us. The
// rest of what we would refuse, they may well accept.
func (x *exam) checkStockFault(n network, fault config.Error) {
	switch field := fault.Field; {
	case field == "name":
		x.reportIn(n.file, n.file.Locate(field), invalid(Error, &fault))
	case strings.Contains(field, ".ipam."):
		fault.Field = strings.Replace(field, "delegates", "plugins", 1)
		x.reportIn(n.file, n.locate(field), invalid(Warning, &fault))
	}
}

func invalid(severity Severity, fault *config.Error) Finding {
	return Finding{Severity: severity, Code: ConflistInvalid, Cause: fault.Problem(), Fix: cmp.Or(fault.Fix, "correct the conflist")}
}

// locate returns the place of a field of n.cfg, such as "delegates[1].mtu".
func (n network) locate(field string) conflist.Position {
	if !n.stock {
		return n.file.Locate(n.file.Field(n.file.Own()) + "." + field)
	}
	var index int
	_, _ = fmt.Sscanf(field, "delegates[%d]", &index) // any other field is put on the first entry
	_, rest, _ := strings.Cut(field, "]")
	return n.file.Locate(n.file.Field(index) + rest)
}

func (x *exam) checkNetwork(n network) {
	// checkSubnets reports a subnet that cuts the host off, for stock networks too.
	if n.Fault != nil && !n.stock && !errors.Is(n.Fault, facts.ErrCutsOff) {
		fault := config.FaultOf(n.Fault)
		x.reportIn(n.file, n.locate(fault.Field), invalid(Error, fault))
	}
	for _, text := range n.cfg.Warnings {
		x.reportIn(n.file, n.locate(""), Finding{Severity: Warning, Code: ConflistIgnored, Cause: text, Fix: "remove the key, or move it to a delegate"})
	}
	x.checkCapability(n)
	for _, d := range n.cfg.Delegates {
		if d.Link == nil || !d.Link.Sibling(d.Type) || n.cfg.HostAccess != nil {
			continue
		}
		fix := `add "hostAccess": {} to the ` + config.PluginName + " entry"
		if n.stock {
			fix = "wrap the file with `" + command("migrate "+conflist.Quote(n.file.Path)) + "`, and " + fix
		}
		x.reportIn(n.file, n.locate(d.Field), Finding{Severity: Warning, Code: NoHostAccess, Fix: fix,
			Cause: "the host cannot reach its own " + d.Type + " containers, so health checks and mapped ports get no answer"})
	}
}

func (x *exam) checkCapability(n network) {
	portmap := n.cfg.Find(config.TypePortmap)
	routed := n.cfg.Routed()
	asks, entry, place := n.cfg.Capabilities[portMappings], config.PluginName, n.locate("capabilities")
	if n.stock && portmap != nil {
		asks, entry, place = portmap.Capabilities[portMappings], config.TypePortmap, n.locate(portmap.Field)
	}
	// A portmap entry of the runtime's own, after ours, does the job too.
	elsewhere := !n.stock && slices.ContainsFunc(n.file.Plugins, func(p config.Object) bool {
		return p.Type() == config.TypePortmap && conflist.Declares(p, portMappings)
	})
	switch {
	case elsewhere, portmap != nil && len(portmap.Portmap.Mappings) > 0:
	case portmap != nil && !asks:
		x.reportIn(n.file, place, Finding{Severity: Error, Code: PortCapability,
			Cause: "the " + entry + " entry lacks the portMappings capability, so the runtime sends no ports and reports no error",
			Fix:   `add "capabilities": {"portMappings": true} to that entry, and restart Nomad`})
	// Many a stock network is meant to have no ports, so this waits until one is missed.
	case portmap == nil && n.stock && routed && x.Port != 0:
		x.reportIn(n.file, n.file.Locate("plugins"), Finding{Severity: Warning, Code: PortCapability,
			Cause: "no plugin maps ports, so those that a job asks for do not answer",
			Fix:   `add {"type": "portmap", "capabilities": {"portMappings": true}} to "plugins", and restart its allocations`})
	case portmap == nil && !n.stock && (asks || routed):
		x.reportIn(n.file, n.locate("delegates"), Finding{Severity: Warning, Code: PortCapability,
			Cause: "no delegate maps ports, so those that a job asks for do not answer",
			Fix:   `add {"type": "portmap"} to "delegates", and "capabilities": {"portMappings": true} beside it`})
	}
}
