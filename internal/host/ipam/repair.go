package ipam

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
)

// Owed is a lease that a running container, or the host, should have.
type Owed struct {
	dir   Dir
	addr  netip.Addr
	owner Owner
	// key is that of the record that asks for it, and empty for the host.
	key model.Key
	// holder names the owner in messages.
	holder string
}

// Drift describes the lease's loss.
func (o Owed) Drift() model.Drift {
	return model.Drift{Kind: model.LeaseDrift, What: fmt.Sprintf("%s has lost its lease of %s", o.holder, o.addr)}
}

// stillWanted reports whether the lease is still asked for. An owner that is deleted loses its
// record before its lease.
func (o Owed) stillWanted(store ledger.Store) bool {
	if o.key == "" {
		return true
	}
	rec, _ := store.Get(ledger.Ready, o.key)
	return rec != nil && rec.Has(o.addr)
}

// Lost returns the leases that running containers, and their host-side links, no
// longer have, so that host-local could give their addresses out again.
func Lost(store ledger.Store, running ...*model.Attachment) (lost []Owed) {
	for _, rec := range running {
		for _, owed := range owedFor(store, rec) {
			if !owed.inPoolOf(rec.Network) || slices.Contains(lost, owed) {
				continue
			}
			held, _ := owed.dir.Read(owed.addr)
			if held.Nameless() && owed.stillWanted(store) {
				lost = append(lost, owed)
			}
		}
	}
	return lost
}

// owedFor returns a lease for each address of rec, and of the host-side links that it uses.
func owedFor(store ledger.Store, rec *model.Attachment) (all []Owed) {
	for _, iface := range rec.Interfaces {
		for _, addr := range iface.Addrs {
			owner := Owner{ContainerID: rec.ContainerID, IfName: iface.Name}
			all = append(all, Owed{dir: Dir(iface.LeaseDir), addr: addr.Addr(), owner: owner, key: rec.Key(), holder: rec.String()})
		}
		if iface.HostLink == "" {
			continue
		}
		host := store.HostLease(iface.HostLink)
		if host == nil {
			continue
		}
		for _, addr := range host.Link.Addrs {
			owner := Owner{ContainerID: host.Owner, IfName: iface.HostLink}
			all = append(all, Owed{dir: Dir(host.LeaseDir), addr: addr, owner: owner, holder: "the host's link " + iface.HostLink})
		}
	}
	return all
}

// inPoolOf reports whether host-local gives out the address on a network. Other addresses need no lease.
func (o Owed) inPoolOf(n model.Network) bool {
	return o.dir != "" && slices.ContainsFunc(n.Pools, func(p model.Pool) bool { return Dir(p.Dir) == o.dir && p.Ranges.CanLease(o.addr) })
}

// Restore writes lost leases back. An owner that is deleted meanwhile gets none.
func Restore(ctx context.Context, store ledger.Store, lost []Owed) (err error) {
	for _, owed := range lost {
		holder, reserveErr := owed.dir.Reserve(ctx, owed.addr, owed.owner)
		err = errors.Join(err, reserveErr)
		if holder != owed.owner || owed.stillWanted(store) {
			continue
		}
		// The owner's DEL has run meanwhile, and may have come too early to see this lease.
		if l, ok := owed.dir.Read(owed.addr); ok && l.Owner == owed.owner {
			err = errors.Join(err, owed.dir.Release(ctx, l))
		}
	}
	return cnierr.IO.Wrap(err)
}

// Repair restores the leases of everything that runs in a network's pools, before
// host-local can give their addresses out again. It reads only the records whose
// lease file is missing.
func Repair(ctx context.Context, store ledger.Store, n model.Network) error {
	holders, err := store.Holders(n.Name)
	if err != nil {
		return err
	}
	for _, pool := range n.Pools {
		if pool.Dir == "" {
			continue
		}
		if err := repairPool(ctx, store, n, pool, holders); err != nil {
			return err
		}
	}
	return nil
}

func repairPool(ctx context.Context, store ledger.Store, n model.Network, pool model.Pool, holders Holders) error {
	leased, err := Dir(pool.Dir).Addrs()
	if err != nil {
		return cnierr.IO.Wrap(err)
	}
	// The host's leases are found through the records that use its links, so then all are read.
	readAll := hostLacksLease(store, n, pool, leased)
	var lost []Owed
	for addr, key := range holders {
		suspect := readAll || !leased[addr]
		if !suspect || !pool.Ranges.Covers(addr) {
			continue
		}
		rec, _ := store.Get(ledger.Ready, key)
		if rec != nil && liveness.Of(rec) != liveness.Gone {
			lost = append(lost, Lost(store, rec)...)
		}
	}
	if err := Restore(ctx, store, lost); err != nil {
		return fmt.Errorf("restore leases in %s: %w", pool.Dir, err)
	}
	maps.DeleteFunc(leased, func(addr netip.Addr, _ bool) bool { return holders[addr] != "" })
	state := poolState{pool: pool, holders: holders, unrecorded: leased, holderLostLease: len(lost) > 0}
	return state.repairUnrecorded(ctx, store)
}

// hostLacksLease reports whether a host-side link has an address of the pool that is not leased.
func hostLacksLease(store ledger.Store, n model.Network, pool model.Pool, leased map[netip.Addr]bool) bool {
	unleased := func(addr netip.Addr) bool { return !leased[addr] && pool.Ranges.CanLease(addr) }
	return slices.ContainsFunc(n.Links.HostLinks, func(link model.HostLink) bool {
		host := store.HostLease(link.Name)
		return host != nil && slices.ContainsFunc(host.Link.Addrs, unleased)
	})
}
