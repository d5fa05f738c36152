package policy

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
)

// Drop is a flow that a policy has denied.
type Drop struct {
	File string `json:"file"`
	// Mode is "audit" if such packets pass all the same.
	Mode     string     `json:"mode"`
	From     string     `json:"from"`
	FromAddr netip.Addr `json:"fromAddress"`
	To       string     `json:"to"`
	ToAddr   netip.Addr `json:"toAddress"`
	Port     string     `json:"port"`
	Packets  uint64     `json:"packets"`
	// Seconds is the time since the last packet.
	Seconds int `json:"secondsAgo"`
	// Reason is empty if the policy or a container has changed since.
	Reason string `json:"reason,omitempty"`
}

// Drops returns what the host's policies have denied of late, the most recent first.
func Drops(ctx context.Context, h *reconcile.Host) (drops []Drop, err error) {
	contents, err := h.WholeContents()
	if err != nil {
		return nil, err
	}
	age := ages{}
	for _, rec := range contents.In(model.Attached) {
		for _, addr := range rec.Addrs() {
			age[addr] = ledger.Now() - rec.Order
		}
	}
	domains, err := Evaluators(Domains(contents.Snapshot))
	for _, d := range domains {
		flows, err := tables.Flows(ctx, d.File)
		if err != nil {
			return nil, err
		}
		for _, f := range flows {
			drop := Drop{
				File: d.File, Mode: d.Mode(),
				From: age.nameAt(d, f.From, f.Age), FromAddr: f.From,
				To: age.nameAt(d, f.To, f.Age), ToAddr: f.To,
				Port: f.Port.String(), Packets: f.Packets, Seconds: int(f.Age.Seconds()),
			}
			if drop.From != "" && drop.To != "" {
				drop.Reason = d.JudgeHere(f.From, f.To, f.Port).Denial(d.Text)
			}
			drops = append(drops, drop)
		}
	}
	slices.SortFunc(drops, func(a, b Drop) int {
		return cmp.Or(cmp.Compare(a.Seconds, b.Seconds),
			a.FromAddr.Compare(b.FromAddr), a.ToAddr.Compare(b.ToAddr), cmp.Compare(a.Port, b.Port))
	})
	return drops, err
}

// ages says for how long each running container has had its address.
type ages map[netip.Addr]time.Duration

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
