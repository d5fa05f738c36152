package heal

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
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

// FreeAddress frees an address that an ADD asks for by name on a link, or says who
// has it. holder is the key of the ready record that has it, if any.
func FreeAddress(ctx context.Context, h *reconcile.Host, p *plan.Plan, l *plan.Link, addr netip.Addr, holder model.Key) error {
	var held ipam.Lease
	dir, leased := ipam.Dir(l.IPAM.LeaseDir), false
	if dir != "" {
		held, leased = dir.Read(addr)
	}
	if leased && holder == "" {
		holder = ipam.KeyOf(held.Owner)
	}
	switch other, _ := h.Store.Get(ledger.Ready, holder); {
	case other != nil:
		return evictHolder(ctx, h, other, addr)
	case leased:
		if ipam.JudgeLease(h.Store, liveness.ScanNamespaces(ctx, liveness.Everything), held) != liveness.Gone {
			return desired.AddressTaken(addr, "container "+held.ContainerID)
		}
		return freeLeases(ctx, h, p.Network.Name, dir, []ipam.Lease{held})
	case l.IPAM.Type == config.Static: // it keeps no leases, so only the links can tell
		depth := liveness.Named
		if l.IsVeth() {
			depth = liveness.Numbered
		}
		scan := liveness.ScanNamespaces(ctx, depth)
		if slices.ContainsFunc(scan.Users(addr), func(u liveness.User) bool { return p.Adjoins(l, u.Link) }) {
			return desired.AddressTaken(addr, "a container that stock plugins attached")
		}
		return scan.Failed()
	}
	return nil
}

// evictHolder removes the attachment that has addr, if its container is gone for good.
func evictHolder(ctx context.Context, h *reconcile.Host, holder *model.Attachment, addr netip.Addr) error {
	proof, err := newJudge(h).ProveGone(ctx, holder)
	if errors.Is(err, liveness.ErrMayReturn) {
		return cnierr.AddressTaken.Errorf("address %s is kept for %s: %w; stop that allocation, or ask for another address", addr, holder, err)
	}
	if err != nil {
		return desired.AddressTaken(addr, holder.String())
	}
	return detach.Evict(ctx, h, proof)
}

// FreeHostAddrs frees a dead container's lease of the addresses that are configured
// for a link's host-side sibling. A running container's is for hostaccess to refuse.
func FreeHostAddrs(ctx context.Context, h *reconcile.Host, p *plan.Plan, l *plan.Link) {
	for _, addr := range l.HostLink.Addrs {
		if held, leased := ipam.Dir(l.IPAM.LeaseDir).Read(addr); leased && !strings.HasPrefix(held.ContainerID, ipam.HostOwnerPrefix) {
			h.Tolerate("hostAccess", FreeAddress(ctx, h, p, l, addr, ""))
		}
	}
}

// MakeRoom frees what it can of a full pool, and reports whether another try may find
// an address. The steps follow an address on its way out: its owner is dead, then is
// being removed, and then it is free. The ADD of self must have been rolled back, so
// that no call waits for it in turn.
func MakeRoom(ctx context.Context, h *reconcile.Host, n model.Network, self model.Key) bool {
	const batch, patience = 8, 10 * time.Second // each costs a few delegate calls, and one address is enough
	freed, err := CollectNetwork(ctx, h, n, Limits{Most: batch})
	h.Tolerate("cannot reclaim addresses", err)
	if ipam.HasRoom(n) {
		return true
	}
	pending, _, err := h.Store.All(ledger.Pending)
	h.Tolerate("cannot look for unfinished calls", err)
	waiting, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for _, rec := range pending {
		if rec.Network.Name == n.Name && rec.Key() != self {
			unlock, _ := h.Lock(waiting, rec.Key()) // to have it is to know that the call has ended
			unlock()
		}
	}
	detach.Sweep(ctx, h, self)
	return len(freed) > 0 || ipam.HasRoom(n)
}
