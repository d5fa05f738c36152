package attach

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/kmod"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
)

// Blueprint is what an ADD would make of a configuration on this host.
type Blueprint struct {
	Network ledger.Network
	// Programs are the plugins that an ADD would run, IPAM included.
	Programs []string
	// Fault is why an ADD would fail before it looked for them.
	Fault error
}

// Plan changes nothing.
func (e *Engine) Plan(ctx context.Context, cfg *config.Network) Blueprint {
	p := e.plan(ctx, cfg, config.Call{IfName: "eth0"})
	b := Blueprint{Network: p.network, Fault: p.fault}
	for _, program := range p.programs() {
		b.Programs = append(b.Programs, program.name)
	}
	slices.Sort(b.Programs)
	b.Programs = slices.Compact(b.Programs)
	return b
}

// Modules returns the kernel modules without which a network cannot work.
func Modules(cfg *config.Network) []kmod.Module {
	modules := []kmod.Module{kmod.Conntrack, kmod.NAT}
	if cfg.Backend == model.NFTables {
		modules = append(modules, kmod.NFTables)
	}
	for _, d := range cfg.Delegates {
		switch d.Type {
		case config.TypeBridge:
			modules = append(modules, kmod.Bridge, kmod.Veth)
		case config.TypePTP:
			modules = append(modules, kmod.Veth)
		case config.TypeMacvlan:
			modules = append(modules, kmod.Macvlan)
		case config.TypeIPvlan:
			modules = append(modules, kmod.IPvlan)
		case config.TypeVLAN:
			modules = append(modules, kmod.VLAN)
		}
	}
	slices.Sort(modules)
	return slices.Compact(modules)
}

// Init does what a network's first ADD would do before its delegates run. If
// that has been done, fresh is false, and mended is what had drifted since.
func (e *Engine) Init(ctx context.Context, n ledger.Network) (fresh bool, mended []Drift, err error) {
	if err := e.Store.Create(); err != nil {
		return false, nil, err
	}
	err = e.locked(ctx, func(h *host) error {
		stored := h.Store.Network(n.Name)
		if fresh = stored == nil || stored.Revision != n.Revision; fresh {
			return h.prepare(ctx, n, "")
		}
		out, err := h.reconcile(ctx, pass{wanted: n.Name, thorough: true})
		if err != nil {
			return err
		}
		mended = out.drift()
		return out.errFor(n)
	})
	return fresh, mended, err
}
