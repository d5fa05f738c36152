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

// Drift words the lease's loss.
func (o Owed) Drift() model.Drift {
	return model.Drift{Kind: model.LeaseDrift, What: fmt.Sprintf("%s has lost its lease of %s", o.holder, o.addr)}
}

// stands reports whether the lease is still asked for. An owner that is deleted loses its
// record before its lease.
func (o Owed) stands(store ledger.Store) bool {
	if o.key == "" {
		return true
	}
	rec, _ := store.Get(ledger.Ready, o.key)
	return rec != nil && rec.Has(o.addr)
}

// Lost returns the leases that running containers, and their host-side links, no
// longer have, so that host-local could give their addresses out again.
func Lost(store ledger.Store, running ...*model.Attachment) (lost []Owed) {
	check := func(rec *model.Attachment, owed Owed) {
		pooled := slices.ContainsFunc(rec.Network.Pools, func(p model.Pool) bool { return p.Dir == string(owed.dir) && p.Ranges.Leases(owed.addr) })
		if owed.dir == "" || !pooled || slices.Contains(lost, owed) {
			return
		}
		if held, _ := owed.dir.Read(owed.addr); held.Nameless() && owed.stands(store) {
			lost = append(lost, owed)
		}
	}
	for _, rec := range running {
		for _, iface := range rec.Interfaces {
			for _, addr := range iface.Addrs {
				check(rec, Owed{Dir(iface.LeaseDir), addr.Addr(), Owner{ContainerID: rec.ContainerID, IfName: iface.Name}, rec.Key(), rec.String()})
			}
			if iface.HostLink == "" {
				continue
			}
			if host := store.HostLease(iface.HostLink); host != nil {
				for _, addr := range host.Link.Addrs {
					check(rec, Owed{Dir(host.LeaseDir), addr, Owner{ContainerID: host.Owner, IfName: iface.HostLink}, "", "the host's link " + iface.HostLink})
				}
			}
		}
	}
	return lost
}

// Restore writes lost leases back. An owner that is deleted meanwhile gets none.
func Restore(ctx context.Context, store ledger.Store, lost []Owed) (err error) {
	for _, owed := range lost {
		holder, reserveErr := owed.dir.Reserve(ctx, owed.addr, owed.owner)
		if err = errors.Join(err, reserveErr); holder != owed.owner || owed.stands(store) {
			continue
		}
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
		leased, err := Dir(pool.Dir).Addrs()
		if err != nil {
			return cnierr.IO.Wrap(err)
		}
		hostLost := slices.ContainsFunc(n.Links.HostLinks, func(link model.HostLink) bool {
			host := store.HostLease(link.Name)
			return host != nil && slices.ContainsFunc(host.Link.Addrs, func(addr netip.Addr) bool { return !leased[addr] && pool.Ranges.Leases(addr) })
		})
		var lost []Owed
		for addr, key := range holders {
			if (leased[addr] && !hostLost) || !pool.Ranges.Covers(addr) {
				continue
			}
			if rec, _ := store.Get(ledger.Ready, key); rec != nil && liveness.Of(rec) != liveness.Gone {
				lost = append(lost, Lost(store, rec)...)
			}
		}
		if err := Restore(ctx, store, lost); err != nil {
			return fmt.Errorf("restore leases in %s: %w", pool.Dir, err)
		}
		maps.DeleteFunc(leased, func(addr netip.Addr, _ bool) bool { return holders[addr] != "" })
		if err := repairUnrecorded(ctx, store, pool, leased, holders, len(lost) > 0); err != nil {
			return err
		}
	}
	return nil
}
