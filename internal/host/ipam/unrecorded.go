package ipam

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/pkg/lock"
)

// poolState is what Repair has seen of one pool.
type poolState struct {
	pool    model.Pool
	holders Holders
	// unrecorded are the addresses that have a lease and no holder.
	unrecorded map[netip.Addr]bool
	// holderLostLease says that a holder's lease had vanished.
	holderLostLease bool
}

// repairUnrecorded holds the addresses of running containers that have neither a record nor a
// lease. That takes a scan of the namespaces, so it is done only at the first look at a pool, and
// when a lease has vanished. To notice that, the ledger keeps a cache of the unrecorded leases.
func (s poolState) repairUnrecorded(ctx context.Context, store ledger.Store) error {
	dir := Dir(s.pool.Dir)
	used := dir.Used()
	needsScan := func(cache ledger.UnrecordedLeases) bool {
		firstLook := cache == nil || !used
		return firstLook || s.leaseVanished(cache)
	}
	// Nearly always nothing has changed, and that can be seen without the cache's lock.
	cache := store.UnrecordedLeases(s.pool.Dir)
	if !needsScan(cache) && maps.Equal(cache, s.refresh(store, cache)) {
		return nil
	}
	return editCache(ctx, store, dir, func(cache ledger.UnrecordedLeases) (ledger.UnrecordedLeases, error) {
		now := s.refresh(store, cache)
		if !needsScan(cache) {
			return now, nil
		}
		depth := liveness.Named
		switch {
		case s.pool.Routed: // the host sees the other end of every veth
			depth = liveness.Numbered
		case s.leaseVanished(cache):
			depth = liveness.Everything
		}
		return now, holdUnleased(ctx, store, s.pool, depth, now)
	})
}

// refresh returns the cache as it should be now. It reads only the leases that are new.
func (s poolState) refresh(store ledger.Store, cache ledger.UnrecordedLeases) ledger.UnrecordedLeases {
	now := ledger.UnrecordedLeases{}
	recorded := sync.OnceValue(func() map[string]bool { return recordedIDs(store) })
	for addr := range s.unrecorded {
		if entry, seen := cache[addr]; seen {
			now[addr] = entry
			continue
		}
		// A lease that is still empty, or whose owner has a record, is that of a call under way.
		l, _ := Dir(s.pool.Dir).Read(addr)
		if l.Owner != (Owner{}) && !recorded()[l.ContainerID] {
			now[addr] = ledger.UnrecordedLease{ContainerID: l.ContainerID}
		}
	}
	return now
}

// leaseVanished reports whether a lease has gone whose owner may still be running.
func (s poolState) leaseVanished(cache ledger.UnrecordedLeases) bool {
	for addr, entry := range cache {
		provedUnused := entry.GoneStamp != 0
		if !provedUnused && !s.unrecorded[addr] && s.holders[addr] == "" {
			return true
		}
	}
	return s.holderLostLease
}

// recordedIDs returns the containers that have a record in either folder.
func recordedIDs(store ledger.Store) map[string]bool {
	pending, _ := store.Keys(ledger.Pending)
	ready, _ := store.Keys(ledger.Ready)
	ids := map[string]bool{}
	for _, key := range slices.Concat(pending, ready) {
		id, _ := key.Split()
		ids[id] = true
	}
	return ids
}

// holdUnleased leases to an unknown owner every address of the pool that a container
// without a record has, and notes it in cache.
func holdUnleased(ctx context.Context, store ledger.Store, pool model.Pool, depth liveness.Depth, cache ledger.UnrecordedLeases) error {
	dir := Dir(pool.Dir)
	scan := liveness.ScanNamespaces(ctx, depth)
	for addr, users := range scan.All() {
		if _, leased := dir.Read(addr); leased || !pool.Ranges.CanLease(addr) {
			continue
		}
		// The link of a DEL that ran beside the scan is gone by now, or has a record.
		pending, _, err := store.All(ledger.Pending)
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(users, func(u liveness.User) bool { return isUnrecordedContainer(u, pending) }) {
			continue
		}
		if other := dir.Rival(addr); other != "" {
			return cnierr.Config.Errorf("a running container has %s from the separate leases in %s, which overlap those in %s; "+
				"give this network its own subnet, or the other's name and dataDir", addr, other, dir)
		}
		if _, err := dir.Reserve(ctx, addr, UnknownOwner); err != nil {
			return err
		}
		cache[addr] = ledger.UnrecordedLease{}
	}
	// A scan of Everything fails without the host's /proc, but still shows all that a shallow one would.
	if depth == liveness.Everything && ctx.Err() == nil {
		return nil
	}
	return cmp.Or(scan.Failed(), context.Cause(ctx))
}

// isUnrecordedContainer reports whether a user is a container's link that still exists, in a
// namespace on which no call is at work.
func isUnrecordedContainer(u liveness.User, pending []*model.Attachment) bool {
	sameNamespace := func(rec *model.Attachment) bool { return rec.Sandbox.NSID == u.Sandbox.NSID }
	if !u.Container || slices.ContainsFunc(pending, sameNamespace) {
		return false
	}
	return liveness.OfLinks(u.Sandbox, []model.LinkID{u.Link.LinkID}) != liveness.Gone
}

// cacheEdit returns a new cache of unrecorded leases. It must not change the old one.
type cacheEdit func(old ledger.UnrecordedLeases) (ledger.UnrecordedLeases, error)

// editCache replaces a directory's cache with what edit returns, unless that fails.
func editCache(ctx context.Context, store ledger.Store, dir Dir, edit cacheEdit) error {
	held, err := lock.Acquire(ctx, store.UnrecordedLock(string(dir)))
	if err != nil {
		return cnierr.IO.Wrap(err)
	}
	defer held.Remove()
	old := store.UnrecordedLeases(string(dir))
	cache, err := edit(old)
	if err != nil || (old != nil && maps.Equal(old, cache)) {
		return err
	}
	return store.PutUnrecordedLeases(string(dir), cache)
}
