package ipam

import (
	"maps"
	"math/big"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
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
	noEarlier = true
	noneLost = len(n.Links.HostLinks) == 0 // the host's own leases are left for Repair to check
	for _, pool := range n.Pools {
		if pool.Dir == "" {
			continue
		}
		poolHasNoEarlier, poolHasNoneLost := surveyPool(store, pool, containerID, holders)
		noEarlier = noEarlier && poolHasNoEarlier
		noneLost = noneLost && poolHasNoneLost
	}
	return noEarlier, noneLost
}

// surveyPool is Survey for one pool. No lease is lost if the directory has just those that the
// holders and the cache of unrecorded leases account for.
func surveyPool(store ledger.Store, pool model.Pool, containerID string, holders Holders) (noEarlier, noneLost bool) {
	dir := Dir(pool.Dir)
	known := store.UnrecordedLeases(pool.Dir)
	leased, err := dir.Leased()
	if err != nil {
		return false, false
	}
	expected := len(known)
	for addr := range holders {
		if pool.Ranges.Covers(addr) {
			expected++
		}
	}
	noEarlier = true
	allKnown := true
	for _, addr := range leased {
		if holders[addr] != "" && pool.Ranges.Covers(addr) {
			continue
		}
		entry, seen := known[addr]
		allKnown = allKnown && seen
		if entry.ContainerID == "" {
			l, _ := dir.Read(addr)
			entry.ContainerID = l.ContainerID
		}
		if entry.ContainerID == containerID {
			noEarlier = false
		}
	}
	return noEarlier, allKnown && len(leased) == expected && known != nil && dir.Used()
}

// NextAddrs returns the addresses that host-local is about to choose. Asked for by
// name, they spare it reading every lease in search of one of the container's,
// which ReleaseEarlier has ruled out. If one is taken meanwhile, the ADD must start
// over without them, so there are none while another call is under way.
//
// Without it an ADD with delegates and nftables takes 12% longer among 250 containers.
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
		_, leased := dir.Read(addr)
		leasable := r.Contains(addr) && addr != r.Gateway
		if leasable && !leased && holders[addr] == "" {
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
