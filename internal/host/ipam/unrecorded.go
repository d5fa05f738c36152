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

// repairUnrecorded holds the addresses of running containers that have neither a
// record nor a lease. That takes a scan of the namespaces, so it is done only at the
// first look at a pool, and when a lease has vanished. leased are the addresses that
// have a lease and no holder. lost says that a holder's lease has vanished.
func repairUnrecorded(ctx context.Context, store ledger.Store, pool model.Pool, leased map[netip.Addr]bool, holders Holders, lost bool) error {
	dir := Dir(pool.Dir)
	survey := func(known ledger.UnrecordedLeases) (now ledger.UnrecordedLeases, vanished bool) {
		now = ledger.UnrecordedLeases{}
		recorded := sync.OnceValue(func() map[string]bool { return recordedIDs(store) })
		for addr := range leased {
			if entry, seen := known[addr]; seen {
				now[addr] = entry
			} else if l, ok := dir.Read(addr); ok && l.Owner != (Owner{}) && !recorded()[l.ContainerID] {
				now[addr] = ledger.UnrecordedLease{ContainerID: l.ContainerID} // not that of a call under way
			}
		}
		for addr, entry := range known {
			vanished = vanished || (!leased[addr] && entry.VacantAt == 0 && holders[addr] == "")
		}
		return now, vanished || lost
	}
	used := dir.Used()
	known := store.UnrecordedLeases(pool.Dir)
	if now, vanished := survey(known); known != nil && used && !vanished && maps.Equal(known, now) {
		return nil
	}
	return editCache(ctx, store, dir, func(known ledger.UnrecordedLeases) (ledger.UnrecordedLeases, error) {
		now, vanished := survey(known)
		depth := liveness.Named
		switch {
		case known != nil && used && !vanished:
			return now, nil
		case pool.Routed: // the host sees the other end of every veth
			depth = liveness.Numbered
		case vanished:
			depth = liveness.Everything
		}
		return now, holdUnleased(ctx, store, pool, depth, now)
	})
}

// recordedIDs returns the containers that have a record on either folder.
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
	dir, scan := Dir(pool.Dir), liveness.ScanNamespaces(ctx, depth)
	for addr, users := range scan.All() {
		if _, leased := dir.Read(addr); leased || !pool.Ranges.Leases(addr) {
			continue
		}
		// The link of a DEL that ran beside the scan is gone by now, or has a record.
		pending, _, err := store.All(ledger.Pending)
		if err != nil {
			return err
		}
		if !slices.ContainsFunc(users, func(u liveness.User) bool {
			return u.Container && !slices.ContainsFunc(pending, func(rec *model.Attachment) bool { return rec.Sandbox.NSID == u.Sandbox.NSID }) &&
				liveness.OfLinks(u.Sandbox, []model.LinkID{u.Link.LinkID}) != liveness.Gone
		}) {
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
	// Without the host's /proc, a deeper scan still shows all that a shallow one would.
	if depth == liveness.Everything && ctx.Err() == nil {
		return nil
	}
	return cmp.Or(scan.Failed(), context.Cause(ctx))
}

// editCache replaces a directory's cache with what edit returns, unless that fails.
func editCache(ctx context.Context, store ledger.Store, dir Dir, edit func(ledger.UnrecordedLeases) (ledger.UnrecordedLeases, error)) error {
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
