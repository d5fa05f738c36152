package heal

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/internal/model/plan"
)

// FreeAddress frees an address that an ADD asks for by name on a link, or else returns an error
// that says who has it. holder is the key of the ready record that has it, if any.
func FreeAddress(ctx context.Context, h *reconcile.Host, p *plan.Plan, l *plan.Link, addr netip.Addr, holder model.Key) error {
	var held ipam.Lease
	var leased bool
	dir := ipam.Dir(l.IPAM.LeaseDir)
	if dir != "" {
		held, leased = dir.Read(addr)
	}
	if leased && holder == "" {
		holder = ipam.KeyOf(held.Owner)
	}
	other, _ := h.Store.Get(ledger.Ready, holder)
	switch {
	case other != nil:
		return evictHolder(ctx, h, other, addr)
	case leased:
		scan := liveness.ScanNamespaces(ctx, liveness.Everything)
		if ipam.JudgeLease(h.Store, scan, held) != liveness.Gone {
			return desired.AddressTaken(addr, "container "+held.ContainerID)
		}
		return freeLeases(ctx, h, p.Network.Name, dir, []ipam.Lease{held})
	case l.IPAM.Type == config.Static:
		return checkStaticAddress(ctx, p, l, addr)
	}
	return nil
}

// checkStaticAddress fails if a container without a record has addr on the same segment as l.
// The static plugin keeps no leases, so only the links can tell.
func checkStaticAddress(ctx context.Context, p *plan.Plan, l *plan.Link, addr netip.Addr) error {
	depth := liveness.Named
	if l.MakesVeth() {
		depth = liveness.Numbered
	}
	scan := liveness.ScanNamespaces(ctx, depth)
	if slices.ContainsFunc(scan.Users(addr), func(u liveness.User) bool { return p.Recognizes(l, u.Link) }) {
		return desired.AddressTaken(addr, "a container that stock plugins attached")
	}
	return scan.Failed()
}

// evictHolder removes the attachment that has addr, if its container is gone for good.
func evictHolder(ctx context.Context, h *reconcile.Host, holder *model.Attachment, addr netip.Addr) error {
	proof, err := newJudge(h).ProveGone(ctx, holder)
	if errors.Is(err, liveness.ErrMayReturn) {
		return cnierr.AddressTaken.Errorf("address %s is kept for %s: %w; stop that allocation, or ask for another address",
			addr, holder, err)
	}
	if err != nil {
		return desired.AddressTaken(addr, holder.String())
	}
	return detach.Evict(ctx, h, proof)
}

// FreeHostAddrs frees the addresses that are configured for the host-side link of l, where a dead
// container has leased them. If a running one has, detach.AcquireHostLinks refuses the ADD later.
func FreeHostAddrs(ctx context.Context, h *reconcile.Host, p *plan.Plan, l *plan.Link) {
	for _, addr := range l.HostLink.Addrs {
		held, leased := ipam.Dir(l.IPAM.LeaseDir).Read(addr)
		if leased && !held.IsHost() {
			h.Tolerate("hostAccess", FreeAddress(ctx, h, p, l, addr, ""))
		}
	}
}

// MakeRoom frees what it can of a full pool, and reports whether another try may find an address.
// It collects dead owners, then waits for the calls that are under way, and then finishes those
// that died. The ADD of self must have been rolled back, so that no call waits for it in turn.
func MakeRoom(ctx context.Context, h *reconcile.Host, n model.Network, self model.Key) bool {
	const batch = 8 // each teardown costs a few delegate calls, and one address is enough
	freed, err := CollectNetwork(ctx, h, n, Limits{Most: batch})
	h.Tolerate("cannot reclaim addresses", err)
	if ipam.HasRoom(n) {
		return true
	}
	awaitOtherCalls(ctx, h, n.Name, self)
	detach.Sweep(ctx, h, self)
	return len(freed) > 0 || ipam.HasRoom(n)
}

// awaitOtherCalls waits, for a limited time, until the calls that are under way on a network have ended.
func awaitOtherCalls(ctx context.Context, h *reconcile.Host, network string, self model.Key) {
	const patience = 10 * time.Second
	pending, _, err := h.Store.All(ledger.Pending)
	h.Tolerate("cannot look for unfinished calls", err)
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for _, rec := range pending {
		if rec.Network.Name == network && rec.Key() != self {
			// A call holds the attachment's lock until it ends.
			unlock, _ := h.Lock(ctx, rec.Key())
			unlock()
		}
	}
}
