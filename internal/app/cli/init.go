package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// initState is what init did about a module or a network.
type initState string

const (
	initPresent  initState = "present"
	initLoaded   initState = "loaded"
	initUnknown  initState = "unknown"
	initMissing  initState = "missing"
	initPrepared initState = "prepared"
	initMended   initState = "mended"
	initReady    initState = "ready"
	// initWaiting is a network that has no subnet until the agent has got one for it.
	initWaiting initState = "waiting"
	initFailed  initState = "failed"
)

type initModule struct {
	Name  sysctl.Module `json:"name"`
	State initState     `json:"state"`
}

type initNetwork struct {
	Name    string        `json:"name"`
	Backend model.Backend `json:"backend"`
	Bridges []string      `json:"bridges"`
	State   initState     `json:"state"`
	Changes []model.Drift `json:"changes"`
}

type initReport struct {
	Modules  []initModule  `json:"modules"`
	Networks []initNetwork `json:"networks"`
	Errors   []string      `json:"errors"`
}

func (a *app) initCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Load modules, set sysctls, and create bridges and shared chains",
		Long: `Prepare the host for every conflist that uses this plugin, so that the first
containers have nothing to create. Run it before Nomad starts. It is repeatable.`,
		Example: `  nomad-bridge-cni init
  nomad-bridge-cni init --nomad-bridge`,
		Args: cobra.NoArgs,
	}
	bridge := addNomadBridgeFlags(cmd.Flags())
	cmd.RunE = a.OnHost(func(ctx context.Context, h *reconcile.Host) error {
		builtIn, err := bridge.network(a.Where)
		if err != nil {
			return err
		}
		return a.runInit(ctx, h, builtIn)
	})
	return cmd
}

// runInit prepares the conflists' networks, and builtIn unless that is nil.
func (a *app) runInit(ctx context.Context, h *reconcile.Host, builtIn *config.Network) error {
	files, err := a.Conflists()
	if err != nil {
		return err
	}
	configs, configsErr := a.networksToInit(files, builtIn)
	modules, modulesErr := loadModules(ctx, configs)
	report := initReport{Modules: modules, Networks: []initNetwork{}}
	err = errors.Join(configsErr, modulesErr)

	var prepared []model.Network
	for _, cfg := range configs {
		p := h.Plan(ctx, cfg, config.Call{})
		var edits []reconcile.Edit
		if cfg == builtIn {
			// The stock plugins may well serve it, so no feature has a say.
			p.Network = preferRecorded(h, p.Network)
		} else {
			edits = h.FeatureEdits(reconcile.OnInit, cfg, config.Call{})
		}
		done, initErr := initOne(ctx, h, p, edits, prepared)
		report.Networks = append(report.Networks, done)
		if initErr != nil {
			err = errors.Join(err, fmt.Errorf("network %s: %w", cfg.Name, initErr))
			continue
		}
		prepared = append(prepared, p.Network)
	}
	report.Errors = command.Messages(err)
	return errors.Join(a.printInit(report), err)
}

// networksToInit returns the usable networks, beside an error for the faulty files.
func (a *app) networksToInit(files []*conflist.File, builtIn *config.Network) (configs []*config.Network, err error) {
	if builtIn != nil {
		configs = append(configs, builtIn)
	}
	for _, f := range files {
		for _, fault := range f.Faults {
			if fault.Kind == conflist.Ignored || fault.Kind == conflist.Duplicate {
				a.Notef("skipping %v", f.Explain(fault))
			} else {
				err = errors.Join(err, f.Explain(fault))
			}
		}
		switch {
		case !f.InForce() || f.Network == nil:
		case builtIn != nil && f.Name == builtIn.Name:
			err = errors.Join(err, fmt.Errorf("%s: %q is the name of Nomad's built-in network; choose another", f.Path, f.Name))
		default:
			configs = append(configs, f.Network)
		}
	}
	if len(configs) == 0 {
		a.Notef("no usable conflist in %s names this plugin, so there is no network to prepare", strings.Join(a.Where.ConflistDirs, " or "))
	}
	return configs, err
}

// preferRecorded keeps the description that the calls of running containers gave the built-in
// network. They saw Nomad's own settings, which we are only told of.
func preferRecorded(h *reconcile.Host, n model.Network) model.Network {
	contents, _ := h.Contents() // Init fails on the same fault
	stored := h.Store.Network(n.Name)
	inUse := slices.ContainsFunc(contents.In(model.Attached), func(rec *model.Attachment) bool { return rec.Network.Name == n.Name })
	if stored != nil && inUse {
		return *stored
	}
	return n
}

// initOne prepares a network, unless it clashes with one that this run has prepared.
func initOne(ctx context.Context, h *reconcile.Host, p *plan.Plan, edits []reconcile.Edit, prepared []model.Network) (initNetwork, error) {
	n := p.Network
	done := initNetwork{Name: n.Name, Backend: n.Backend, Bridges: []string{}, State: initFailed, Changes: []model.Drift{}}
	for _, bridge := range n.Links.Bridges {
		done.Bridges = append(done.Bridges, bridge.Name)
	}
	err := p.Fault
	if errors.Is(err, plan.ErrNotYet) {
		done.State = initWaiting
		return done, nil
	}
	// Storing a network retires an idle one that it clashes with, so each run would undo the last.
	for _, other := range prepared {
		err = errors.Join(err, desired.Clash(n, other))
	}
	if err != nil {
		return done, errors.New(cnierr.Message(err))
	}
	fresh, mended, err := heal.Init(ctx, h, n, edits...)
	done.Changes = command.ListOf(mended)
	switch {
	case err != nil:
	case fresh:
		done.State = initPrepared
	case len(mended) > 0:
		done.State = initMended
	default:
		done.State = initReady
	}
	return done, err
}

// loadModules loads those that the networks need, those of the guards, and bridge, which Nomad looks for
// whatever the conflists say. It fails only on a module that a network needs.
func loadModules(ctx context.Context, configs []*config.Network) (report []initModule, err error) {
	var needed []sysctl.Module
	for _, cfg := range configs {
		needed = append(needed, sysctl.NeededModules(cfg)...)
	}
	all := slices.Concat([]sysctl.Module{sysctl.Bridge}, sysctl.GuardModules(), needed)
	// Loading one brings in others, so look at all of them first.
	before := map[sysctl.Module]sysctl.ModuleState{}
	for _, module := range all {
		before[module] = module.State()
	}
	for _, module := range slices.Compact(slices.Sorted(slices.Values(all))) {
		state, loadErr := loadModule(ctx, module, before[module])
		if loadErr != nil && slices.Contains(needed, module) {
			err = errors.Join(err, fmt.Errorf("%w; install the running kernel's modules", loadErr))
		}
		report = append(report, initModule{module, state})
	}
	return report, err
}

// loadModule fails only if the module is known to be missing.
func loadModule(ctx context.Context, module sysctl.Module, before sysctl.ModuleState) (initState, error) {
	if before == sysctl.Present {
		return initPresent, nil
	}
	err := module.Load(ctx)
	switch {
	case err == nil:
		return initLoaded, nil
	case before == sysctl.Unknown:
		return initUnknown, nil
	}
	return initMissing, err
}

func (a *app) printInit(report initReport) error {
	if a.JSON {
		return command.PrintJSON(a.Program, report)
	}
	colours := map[initState]command.Colour{
		initLoaded: command.Green, initPrepared: command.Green,
		initMended: command.Yellow, initWaiting: command.Yellow,
		initMissing: command.Red, initFailed: command.Red,
	}
	table := command.NewTable("KIND", "NAME", "BACKEND", "BRIDGE", "STATE")
	for _, m := range report.Modules {
		if m.State != initUnknown {
			table.AddColoured(colours[m.State], "module", string(m.Name), "", "", string(m.State))
		}
	}
	for _, n := range report.Networks {
		table.AddColoured(colours[n.State], "network", n.Name, string(n.Backend), command.CommaList(n.Bridges), string(n.State))
	}
	return a.PrintTable(table)
}
