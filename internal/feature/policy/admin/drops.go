package admin

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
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
	contents, err := h.Contents()
	if err != nil {
		return nil, err
	}
	age := map[netip.Addr]time.Duration{}
	for _, rec := range contents.In(model.Attached) {
		for _, addr := range rec.Addrs() {
			age[addr] = ledger.Now() - rec.Order
		}
	}
	domains, err := h.PolicyDomains(h.WithRemote(contents.Snapshot).Scopes())
	for _, d := range domains {
		flows, err := tables.Flows(ctx, d.File)
		if err != nil {
			return nil, err
		}
		for _, f := range flows {
			// A packet from before a container's start was its predecessor's.
			name := func(addr netip.Addr) string {
				const tick = 20 * time.Millisecond // the kernel's clock is that coarse
				if since, runs := age[addr]; d.Vacant(addr) || (runs && since+tick < f.Age) {
					return ""
				}
				return d.At(addr).String()
			}
			drop := Drop{d.File, d.Mode(), name(f.From), f.From, name(f.To), f.To, f.Port.String(), f.Packets, int(f.Age.Seconds()), ""}
			if drop.From != "" && drop.To != "" {
				drop.Reason = d.JudgeHere(f.From, f.To, f.Port).Denial(d.Text)
			}
			drops = append(drops, drop)
		}
	}
	slices.SortFunc(drops, func(a, b Drop) int {
		return cmp.Or(cmp.Compare(a.Seconds, b.Seconds), a.FromAddr.Compare(b.FromAddr), a.ToAddr.Compare(b.ToAddr), cmp.Compare(a.Port, b.Port))
	})
	return drops, err
}
