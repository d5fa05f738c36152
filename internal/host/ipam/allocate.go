package ipam

import (
	"context"
	"maps"
	"math/big"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
)

// Holders maps each address of a network to the ready record that has it.
type Holders = map[netip.Addr]model.Key

// Survey tells from one listing of each of a network's pools whether ReleaseEarlier for a
// container, and whether Repair, would find nothing to do.
//
// It opens only the leases that have appeared since Repair last ran. So it overlooks an
// address that stock plugins have meanwhile freed and given to this very container,
// whose lease is then left for gc.
func Survey(store ledger.Store, n model.Network, containerID string, holders Holders) (noEarlier, noneLost bool) {
	noEarlier, noneLost = true, len(n.Links.HostLinks) == 0
	for _, pool := range n.Pools {
		if pool.Dir == "" {
			continue
		}
		dir, known := Dir(pool.Dir), store.UnrecordedLeases(pool.Dir)
		addrs, err := dir.Leased()
		if err != nil {
			return false, false
		}
		expected := len(known)
		for addr := range holders {
			if pool.Ranges.Covers(addr) {
				expected++
			}
		}
		for _, addr := range addrs {
			if holders[addr] != "" && pool.Ranges.Covers(addr) {
				expected--
				continue
			}
			entry, seen := known[addr]
			if expected--; entry.ContainerID == "" {
				l, _ := dir.Read(addr)
				entry.ContainerID = l.ContainerID
			}
			noEarlier, noneLost = noEarlier && entry.ContainerID != containerID, noneLost && seen
		}
		noneLost = noneLost && expected == 0 && known != nil && dir.Used()
	}
	return noEarlier, noneLost
}

// ReleaseEarlier frees an owner's leases from before a reboot, which would make
// host-local refuse it, and returns their addresses. It fails if one may be in use.
// veth says that they would be on a veth.
func ReleaseEarlier(ctx context.Context, store ledger.Store, dir Dir, owner Owner, veth bool, holders Holders) (addrs []netip.Addr, err error) {
	unrecorded, err := dir.List(func(addr netip.Addr) bool { return holders[addr] != "" })
	own := slices.DeleteFunc(slices.Clone(unrecorded), func(l Lease) bool { return !l.Is(owner) })
	if err != nil || len(own) == 0 {
		return nil, cnierr.IO.Wrap(err)
	}
	// After a reboot every container is in this case, so one scan judges them all.
	err = editCache(ctx, store, dir, func(cache ledger.UnrecordedLeases) (ledger.UnrecordedLeases, error) {
		if !slices.ContainsFunc(own, func(l Lease) bool { return cache[l.Addr].VacantAt != l.Written }) {
			return cache, nil
		}
		scan := liveness.ScanNamespaces(ctx, liveness.Everything)
		if scan.Err() != nil && veth { // for those, the host's links are proof enough
			scan = liveness.ScanNamespaces(ctx, liveness.Numbered)
		}
		for _, l := range own {
			// The namespace that is named after the container is the new one.
			switch scan.Judge(liveness.Subject{Addrs: []netip.Addr{l.Addr}, Veth: veth}) {
			case liveness.Alive:
				return nil, StillHeld(l.ContainerID, l.Addr)
			case liveness.Unknown:
				return nil, cnierr.Host.Errorf("cannot tell whether %s is still in use: %w", l.Addr, scan.Err())
			case liveness.Gone:
			}
		}
		judged := ledger.UnrecordedLeases{}
		maps.Copy(judged, cache)
		for _, l := range unrecorded {
			if l.Is(owner) || JudgeLease(store, scan, l) == liveness.Gone {
				judged[l.Addr] = ledger.UnrecordedLease{VacantAt: l.Written, ContainerID: l.ContainerID}
			}
		}
		return judged, nil
	})
	if err != nil {
		return nil, err
	}
	for _, l := range own {
		addrs = append(addrs, l.Addr)
	}
	return addrs, dir.Release(ctx, own...)
}

// StillHeld is the error for a container that runs in an earlier namespace.
func StillHeld(containerID string, addr netip.Addr) error {
	return cnierr.AddressTaken.Errorf("container %s still has %s in its previous network namespace, which a process or a mount keeps alive; "+
		"a new one would get an address where nothing listens. Stop the container's old processes (see `lsns -t net`), or DEL it first",
		containerID, addr)
}

// NextAddrs returns the addresses that host-local is about to choose. Asked for by
// name, they spare it reading every lease in search of one of the container's,
// which ReleaseEarlier has ruled out. If one is taken meanwhile, the ADD must start
// over without them, so there are none while another call is under way.
func NextAddrs(store ledger.Store, dir Dir, ranges model.Ranges, holders Holders) (addrs []netip.Addr) {
	const worthwhile = 16
	// With one range for each family, a range's position is that of its set.
	simple := len(ranges) == 1 || (len(ranges) == 2 && ranges[0].First.Is4() != ranges[1].First.Is4())
	if len(holders) < worthwhile || !simple {
		return nil
	}
	if pending, err := store.Keys(ledger.Pending); len(pending) > 0 || err != nil {
		return nil
	}
	for set, r := range ranges {
		addr := dir.LastReserved(set).Next()
		if _, leased := dir.Read(addr); r.Contains(addr) && addr != r.Gateway && holders[addr] == "" && !leased {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// HasRoom reports whether the leases show a free address in each pool and family.
func HasRoom(n model.Network) bool {
	return len(n.Pools) > 0 && !slices.ContainsFunc(n.Pools, mayBeFull)
}

func mayBeFull(pool model.Pool) bool {
	if pool.Dir == "" {
		return true
	}
	leased, err := Dir(pool.Dir).Addrs()
	room := map[model.Family]bool{}
	for _, r := range pool.Ranges {
		var used int64
		for addr := range leased {
			if r.Contains(addr) {
				used++
			}
		}
		family := model.FamilyOf(r.First)
		room[family] = room[family] || r.Size().Cmp(big.NewInt(used)) > 0
	}
	return err != nil || slices.Contains(slices.Collect(maps.Values(room)), false)
}
