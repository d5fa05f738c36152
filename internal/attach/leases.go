package attach

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/sandbox"
)

// vacant reports whether the census proves that a lease's owner is gone.
func (e *Engine) vacant(l lease.Lease, census *addressCensus) bool {
	if strings.HasPrefix(l.ContainerID, hostOwnerPrefix) {
		return e.Store.HostLink(l.IfName) == nil
	}
	return len(census.Holders[l.Addr]) == 0 && !census.Adding(l.ContainerID)
}

// abandoned is vacant for another container's lease.
func (e *Engine) abandoned(l lease.Lease, census *addressCensus) bool {
	return !namesakeWired(l.Owner) && e.vacant(l, census)
}

// namesakeWired reports whether a namespace named after the container, as runtimes
// name them, is still connected. Some move the address off the link, as into a
// virtual machine, so such a namespace is reason for doubt.
func namesakeWired(o lease.Owner) bool {
	if o.ContainerID == "" || o.ContainerID != config.SafeID(o.ContainerID) {
		return false
	}
	netns, err := sandbox.Open("/run/netns/" + o.ContainerID)
	if err != nil {
		return false
	}
	defer netns.Close()
	links, err := netns.Links()
	return err != nil || slices.ContainsFunc(links, func(l model.Link) bool {
		return l.Name == o.IfName || (o.IfName == "" && l.ParentNS != model.NoNSID)
	})
}

// claimAddresses clears the way for the addresses that this ADD must or should get.
func (a *addition) claimAddresses(ctx context.Context) error {
	digest := a.Store.Digest()
	if digest == nil { // another call is between two states, or was killed there
		w, err := a.readWorld()
		if err != nil {
			return err
		}
		digest = &ledger.Digest{Entries: w.entries()}
	}
	holders := digest.Holders(a.cfg.Name)
	for _, l := range a.links {
		if err := a.releaseOwnLeases(ctx, l, holders); err != nil {
			return err
		}
		wanted := slices.Concat(a.request.Addrs, l.IPAM.Fixed)
		for _, addr := range wanted {
			if err := a.evictDeadHolder(ctx, l, addr, holders); err != nil {
				return err
			}
		}
		a.prefer = append(a.prefer, a.foresee(l, holders)...)
	}
	return nil
}

// foresee returns the addresses that host-local is about to choose. Asked for by
// name, they spare it reading every lease in search of one of this container's,
// which releaseOwnLeases has just ruled out. If one is taken meanwhile, the ADD
// starts over without them, so this is not done beside another call.
func (a *addition) foresee(l *link, holders map[netip.Addr]ledger.Key) (addrs []netip.Addr) {
	const worthwhile = 16
	ranges := l.IPAM.Ranges
	// With one range for each family, a range's position is that of its set.
	simple := len(ranges) == 1 || (len(ranges) == 2 && ranges[0].First.Is4() != ranges[1].First.Is4())
	if len(holders) < worthwhile || l.leaseDir() == "" || !simple || !l.Stock() || l.Entry.Has("args") || l.Entry.Has("runtimeConfig") {
		return nil
	}
	if pending, err := a.Store.Keys(ledger.Pending); len(pending) > 0 || err != nil {
		return nil
	}
	for set, r := range ranges {
		addr := l.leaseDir().LastReserved(set).Next()
		if _, leased := l.leaseDir().Read(addr); r.Contains(addr) && addr != r.Gateway && holders[addr] == "" && !leased {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// releaseOwnLeases frees leases from before a reboot, which would make host-local
// refuse the container, and notes their addresses as preferred.
func (a *addition) releaseOwnLeases(ctx context.Context, l *link, holders map[netip.Addr]ledger.Key) error {
	dir, self := l.leaseDir(), a.key()
	if dir == "" {
		return nil
	}
	own, err := dir.List(func(addr netip.Addr) bool { return holders[addr] != "" && holders[addr] != self })
	own = slices.DeleteFunc(own, func(held lease.Lease) bool { return !held.Is(a.leaseOwner(l)) })
	if err != nil || len(own) == 0 {
		return cnierr.IO.Wrap(err)
	}
	guests := a.Store.Guests(dir)
	if slices.ContainsFunc(own, func(held lease.Lease) bool { return guests[held.Addr].VacantAt != held.Written }) {
		census, err := takeCensus()
		if err != nil {
			return err
		}
		for _, held := range own {
			if len(census.Holders[held.Addr]) > 0 {
				return stillHeld(held.ContainerID, held.Addr)
			}
		}
	}
	for _, held := range own {
		a.prefer = append(a.prefer, held.Addr)
	}
	return dir.Release(ctx, own...)
}

// evictDeadHolder frees an address that the ADD asks for by name, or says who
// has it.
func (a *addition) evictDeadHolder(ctx context.Context, l *link, addr netip.Addr, holders map[netip.Addr]ledger.Key) error {
	var held lease.Lease
	dir, leased := l.leaseDir(), false
	if dir != "" {
		held, leased = dir.Read(addr)
	}
	other := a.holderOf(holders, addr, a.key())
	if other == nil && leased {
		other, _ = a.Store.Get(ledger.Ready, ledger.KeyOf(config.SafeID(held.ContainerID), held.IfName))
	}
	if other == nil && !leased && l.IPAM.Type != config.Static {
		return nil
	}
	if other != nil && other.Alive() {
		return addressTaken(addr, other.String())
	}
	census, err := takeCensus()
	if err != nil {
		return err
	}
	if other == nil && !leased { // static keeps no leases, so only the links can tell
		if slices.ContainsFunc(census.Holders[addr], func(h liveness.User) bool { return l.adjoins(h.Link) }) {
			return addressTaken(addr, "a container that stock plugins attached")
		}
		return nil
	}
	if other != nil && a.gone(other, census) {
		return a.bury(ctx, other)
	}
	if other != nil || !a.abandoned(held, census) {
		return addressTaken(addr, fmt.Sprintf("container %s", held.ContainerID))
	}
	return a.freeLeases(ctx, a.cfg.Name, dir, []lease.Lease{held})
}

// mendLeases writes back the leases of running containers that have lost theirs,
// before host-local can give their addresses out again.
func (h *host) mendLeases(ctx context.Context, n ledger.Network) error {
	holders := h.digest.Holders(n.Name)
	for _, pool := range n.Pools {
		if pool.Dir == "" {
			continue
		}
		leased, err := lease.Dir(pool.Dir).Addrs()
		if err != nil {
			return cnierr.IO.Wrap(err)
		}
		lost := false
		for addr := range holders {
			if leased[addr] || !pool.Ranges.Covers(addr) {
				continue
			}
			if rec := h.holderOf(holders, addr, ""); rec != nil && rec.Alive() {
				lost, err = true, errors.Join(err, h.restoreLeases(ctx, rec))
			}
		}
		for _, link := range h.digest.Host.HostLinks {
			for _, addr := range link.Addrs {
				if state := h.Store.HostLink(link.Name); !leased[addr] && pool.Ranges.Covers(addr) && state != nil && state.LeaseDir == lease.Dir(pool.Dir) {
					_, reserveErr := lease.Dir(pool.Dir).Reserve(ctx, addr, lease.Owner{ContainerID: state.Owner, IfName: link.Name})
					err = errors.Join(err, reserveErr)
				}
			}
		}
		maps.DeleteFunc(leased, func(addr netip.Addr, _ bool) bool { return holders[addr] != "" })
		if err != nil {
			return cnierr.IO.Errorf("restore leases in %s: %w", pool.Dir, err)
		}
		if err := h.mendGuests(ctx, pool, leased, holders, lost); err != nil {
			return err
		}
	}
	return nil
}

// restoreLeases makes sure that rec's addresses are leased to it.
func (e *Engine) restoreLeases(ctx context.Context, rec *ledger.Record) (err error) {
	for _, iface := range rec.Interfaces {
		for _, addr := range iface.Addrs {
			ours := slices.ContainsFunc(rec.Network.Pools, func(p model.Pool) bool { return lease.Dir(p.Dir) == iface.LeaseDir && p.Ranges.Covers(addr.Addr()) })
			if iface.LeaseDir != "" && ours {
				_, reserveErr := iface.LeaseDir.Reserve(ctx, addr.Addr(), lease.Owner{ContainerID: rec.ContainerID, IfName: iface.Name})
				err = errors.Join(err, reserveErr)
			}
		}
	}
	return err
}

// mendGuests does for containers without a record what mendLeases does for ours.
// That takes a census, so it is done only at the first look at a pool, and when
// a lease has vanished.
func (h *host) mendGuests(ctx context.Context, pool model.Pool, leased map[netip.Addr]bool, holders map[netip.Addr]ledger.Key, lost bool) error {
	known := h.Store.Guests(lease.Dir(pool.Dir))
	guests := ledger.Guests{}
	for addr := range leased {
		guests[addr] = known[addr]
	}
	// host-local never removes this file, so without it the directory was wiped.
	_, err := os.Stat(string(pool.Dir) + "/lock")
	suspect := lost || known == nil || err != nil
	for addr, guest := range known {
		suspect = suspect || (!leased[addr] && guest.VacantAt == 0 && holders[addr] == "")
	}
	if suspect {
		if err := h.countGuests(ctx, pool, guests, holders); err != nil {
			return err
		}
	}
	if known != nil && maps.Equal(known, guests) {
		return nil
	}
	return h.Store.PutGuests(lease.Dir(pool.Dir), guests)
}

func (h *host) countGuests(ctx context.Context, pool model.Pool, guests ledger.Guests, holders map[netip.Addr]ledger.Key) error {
	leases, err := lease.Dir(pool.Dir).List(func(addr netip.Addr) bool { return holders[addr] != "" })
	if err != nil {
		return err
	}
	pending, _, err := h.Store.All(ledger.Pending)
	if err != nil {
		return err
	}
	census, err := takeCensus()
	if err != nil {
		return err
	}
	for _, l := range leases {
		if guests[l.Addr] = (ledger.Guest{}); h.vacant(l, census) {
			guests[l.Addr] = ledger.Guest{VacantAt: l.Written}
		}
	}
	for addr, users := range census.Holders {
		// A call under way has its lease in hand, or has just given it back.
		unrecorded := slices.ContainsFunc(users, func(u liveness.User) bool {
			return u.Container && !slices.ContainsFunc(pending, func(rec *ledger.Record) bool { return rec.Sandbox.NSID == u.Sandbox.NSID })
		})
		if _, leased := guests[addr]; leased || holders[addr] != "" || !unrecorded || !pool.Ranges.Leases(addr) {
			continue
		}
		if other := lease.Dir(pool.Dir).Rival(addr); other != "" {
			return cnierr.Config.Errorf("a running container has %s from the separate leases in %s, which overlap those in %s; "+
				"give this network its own subnet, or the other's name and dataDir", addr, other, pool.Dir)
		}
		h.Log.Warn("a running container has lost its lease; holding its address", "address", addr)
		if _, err := lease.Dir(pool.Dir).Reserve(ctx, addr, lease.Unknown); err != nil {
			return err
		}
		guests[addr] = ledger.Guest{}
	}
	return nil
}
