package policy

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/feature/policy/lookups"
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
	inForce := realmsIn(contents.Snapshot)
	for i, d := range inForce {
		inForce[i] = withAllLookups(h.Store, d)
	}
	realms, err := evaluatorsOf(inForce)
	if err != nil {
		return inspect.Drops{}, err
	}
	flows, err := deniedFlows(ctx, h.Store, realms, agesIn(contents))
	return inspect.Drops{Flows: flows, Warnings: inspect.WarningsIn(realms...)}, err
}

// deniedFlows returns what the host's policies have denied of late, the most recent first.
func deniedFlows(ctx context.Context, store ledger.Store, realms []*spec.Evaluator, age ages) (drops []inspect.DeniedFlow, err error) {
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
				drop.Domains = d.NamesOf(f.From, f.To)
				drop.Reason = d.JudgeNew(d.AttemptBetween(f.From, f.To, f.Port)).Denial(d.Text)
			}
			drops = append(drops, drop)
		}
		drops = append(drops, refusedLookups(store, d)...)
	}
	slices.SortFunc(drops, func(a, b inspect.DeniedFlow) int {
		return cmp.Or(cmp.Compare(a.Seconds, b.Seconds),
			a.FromAddr.Compare(b.FromAddr), a.ToAddr.Compare(b.ToAddr), cmp.Compare(a.Port, b.Port), cmp.Compare(a.To, b.To))
	})
	return drops, nil
}

// refusedLookups returns the names that a realm's running containers have asked for, and may not look up.
func refusedLookups(store ledger.Store, d *spec.Evaluator) (drops []inspect.DeniedFlow) {
	if !d.UsesResolver() {
		return nil
	}
	trial := d.UnderTrial()
	for _, m := range d.Members {
		for _, r := range lookups.In(store).Open(lookupsFileOf(m)).Refusals() {
			enforced, onTrial := d.At(m.Addrs[0]), trial.At(m.Addrs[0])
			drop := inspect.DeniedFlow{
				File: d.File, Mode: d.Mode(), From: enforced.String(), FromAddr: m.Addrs[0],
				To: r.Name, Port: inspect.LookupPort, Seconds: int(r.Age.Seconds()),
			}
			switch {
			case !enforced.MayLookUp(r.Name):
				drop.Reason = spec.Verdict{enforced.LookupRefusal()}.Denial(d.Text)
			case !onTrial.MayLookUp(r.Name):
				drop.Mode = spec.Audit
				drop.Reason = spec.Verdict{onTrial.LookupRefusal()}.Denial(d.Text)
			}
			drops = append(drops, drop)
		}
	}
	return drops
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
