package policy

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
)

// Drops implements inspect.Source.
func (c commands) Drops(ctx context.Context) (inspect.Drops, error) {
	h, err := c.OpenHost()
	if err != nil {
		return inspect.Drops{}, err
	}
	return dropsOn(ctx, h)
}

// dropsOn returns what a host's policies have denied of late.
func dropsOn(ctx context.Context, h *reconcile.Host) (inspect.Drops, error) {
	contents, err := h.WholeContents()
	if err != nil {
		return inspect.Drops{}, err
	}
	realms, err := evaluatorsOf(realmsIn(contents.Snapshot))
	if err != nil {
		return inspect.Drops{}, err
	}
	flows, err := deniedFlows(ctx, realms, agesIn(contents))
	return inspect.Drops{Flows: flows, Warnings: inspect.WarningsIn(realms...)}, err
}

// deniedFlows returns what the host's policies have denied of late, the most recent first.
func deniedFlows(ctx context.Context, realms []*spec.Evaluator, age ages) (drops []inspect.DeniedFlow, err error) {
	for _, d := range realms {
		flows, err := tables.Flows(ctx, d.File)
		if err != nil {
			return nil, err
		}
		for _, f := range flows {
			drop := inspect.DeniedFlow{
				File: d.File, Mode: d.Mode(),
				From: age.nameAt(d, f.From, f.Age), FromAddr: f.From,
				To: age.nameAt(d, f.To, f.Age), ToAddr: f.To,
				Port: f.Port.String(), Packets: f.Packets, Seconds: int(f.Age.Seconds()),
			}
			if drop.From != "" && drop.To != "" {
				drop.Reason = d.Judge(f.From, f.To, f.Port).Denial(d.Text)
			}
			drops = append(drops, drop)
		}
	}
	slices.SortFunc(drops, func(a, b inspect.DeniedFlow) int {
		return cmp.Or(cmp.Compare(a.Seconds, b.Seconds),
			a.FromAddr.Compare(b.FromAddr), a.ToAddr.Compare(b.ToAddr), cmp.Compare(a.Port, b.Port))
	})
	return drops, nil
}

// ages says for how long each running container has had its address.
type ages map[netip.Addr]time.Duration

func agesIn(contents reconcile.Contents) ages {
	age := ages{}
	for _, rec := range contents.In(model.Attached) {
		for _, addr := range rec.Addrs() {
			age[addr] = ledger.Now() - rec.Order
		}
	}
	return age
}

// nameAt names whoever had an address some time ago. It returns "" if that was a container
// that has gone since, whether or not another has the address now.
func (a ages) nameAt(d *spec.Evaluator, addr netip.Addr, ago time.Duration) string {
	const tick = 20 * time.Millisecond // The kernel's clock is that coarse.
	age, runs := a[addr]
	startedLater := runs && age+tick < ago
	if d.Vacant(addr) || startedLater {
		return ""
	}
	return d.At(addr).String()
}
