package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/facts"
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
	// initWaiting is a cluster network in which the agent has yet to claim a subnet.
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
	cmd.RunE = a.onHost(func(ctx context.Context, h *reconcile.Host) error {
		builtIn, err := bridge.network(a.where)
		if err != nil {
			return err
		}
		return a.runInit(ctx, h, builtIn)
	})
	return cmd
}

func (a *app) runInit(ctx context.Context, h *reconcile.Host, builtIn *config.Network) error {
	files, err := a.conflists()
	if err != nil {
		return err
	}
	var configs []*config.Network
	if builtIn != nil {
		configs = append(configs, builtIn)
	}
	for _, f := range files {
		for _, fault := range f.Faults {
			if fault.Kind == conflist.Ignored || fault.Kind == conflist.Duplicate {
				a.notef("skipping %v", f.Explain(fault))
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
		a.notef("no usable conflist in %s names this plugin, so there is no network to prepare", strings.Join(a.where.ConflistDirs, " or "))
	}

	modules, modulesErr := loadModules(ctx, configs)
	report := initReport{Modules: modules, Networks: []initNetwork{}}
	err = errors.Join(err, modulesErr)
	var prepared []model.Network
	for _, cfg := range configs {
		p := facts.Plan(ctx, h.Store, cfg, config.Call{})
		if cfg == builtIn {
			p.Network = preferRecorded(h, p.Network)
		}
		var policies []reconcile.PolicyChoice
		if cfg != builtIn { // only the drop-in's own calls prove that it is in effect
			policies = []reconcile.PolicyChoice{{Network: cfg.Name, File: cfg.PolicyFile}}
		}
		done, initErr := initOne(ctx, h, p, policies, prepared)
		if report.Networks = append(report.Networks, done); initErr != nil {
			err = errors.Join(err, fmt.Errorf("network %s: %w", cfg.Name, initErr))
		} else {
			prepared = append(prepared, p.Network)
		}
	}
	report.Errors = messages(err)
	return errors.Join(a.printInit(report), err)
}

// preferRecorded keeps the description that drop-in calls gave the built-in
// network. They saw Nomad's own settings, which we are only told of.
func preferRecorded(h *reconcile.Host, n model.Network) model.Network {
	contents, _ := h.Contents() // Init fails on the same fault
	stored := h.Store.Network(n.Name)
	if stored != nil && slices.ContainsFunc(contents.In(model.Attached), func(rec *model.Attachment) bool { return rec.Network.Name == n.Name }) {
		return *stored
	}
	return n
}

func initOne(ctx context.Context, h *reconcile.Host, p *plan.Plan, policies []reconcile.PolicyChoice, prepared []model.Network) (initNetwork, error) {
	n := p.Network
	done := initNetwork{Name: n.Name, Backend: n.Backend, Bridges: []string{}, State: initFailed, Changes: []model.Drift{}}
	for _, bridge := range n.Links.Bridges {
		done.Bridges = append(done.Bridges, bridge.Name)
	}
	err := p.Fault
	if errors.Is(err, plan.ErrNoSubnet) {
		done.State = initWaiting
		return done, nil
	}
	// An ADD would retire the idle one, and so each run would undo the last.
	for _, other := range prepared {
		err = errors.Join(err, desired.Clash(n, other))
	}
	if err != nil {
		return done, errors.New(cnierr.Message(err))
	}
	fresh, mended, err := heal.Init(ctx, h, n, policies)
	switch done.Changes = listOf(mended); {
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

// loadModules loads bridge and br_netfilter whatever the conflists say, for
// Nomad's sake, and fails only on a module that a network needs.
func loadModules(ctx context.Context, configs []*config.Network) (report []initModule, err error) {
	var needed []sysctl.Module
	for _, cfg := range configs {
		needed = append(needed, sysctl.NeededModules(cfg)...)
	}
	all := append([]sysctl.Module{sysctl.Bridge, sysctl.BridgeNetfilter}, needed...)
	// Loading one brings in others, so look at all of them first.
	before := map[sysctl.Module]sysctl.ModuleState{}
	for _, module := range all {
		before[module] = module.State()
	}
	for _, module := range slices.Compact(slices.Sorted(slices.Values(all))) {
		state := initPresent
		if before[module] != sysctl.Present {
			switch loadErr := module.Load(ctx); {
			case loadErr == nil:
				state = initLoaded
			case before[module] == sysctl.Unknown:
				state = initUnknown
			case slices.Contains(needed, module):
				state, err = initMissing, errors.Join(err, fmt.Errorf("%w; install the running kernel's modules", loadErr))
			default:
				state = initMissing
			}
		}
		report = append(report, initModule{module, state})
	}
	return report, err
}

func (a *app) printInit(report initReport) error {
	if a.json {
		return printJSON(a, report)
	}
	colours := map[initState]colour{initLoaded: green, initPrepared: green, initMended: yellow, initWaiting: yellow, initMissing: red, initFailed: red}
	var rows []row
	for _, m := range report.Modules {
		if m.State != initUnknown {
			rows = append(rows, row{[]string{"module", string(m.Name), "", "", string(m.State)}, colours[m.State]})
		}
	}
	for _, n := range report.Networks {
		rows = append(rows, row{[]string{"network", n.Name, string(n.Backend), commaList(n.Bridges), string(n.State)}, colours[n.State]})
	}
	return a.printTable([]string{"KIND", "NAME", "BACKEND", "BRIDGE", "STATE"}, rows)
}
