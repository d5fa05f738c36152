package attach

import (
	"context"
	"maps"
	"math/big"
	"slices"

	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
)

// makeRoom frees what it can of a full pool, and reports whether another try may
// find an address. The steps follow an address on its way out: its owner is dead,
// then is being removed, and then it is free.
func (a *addition) makeRoom(ctx context.Context) bool {
	const batch = 8 // each costs a few delegate calls, and one address is enough
	freed, err := a.collect(ctx, scope{networks: []ledger.Network{a.network}, only: a.network.Name, most: batch})
	a.tolerate("cannot reclaim addresses", err)
	if a.hasRoom() {
		return true
	}
	a.awaitOthers(ctx)
	return len(freed) > 0 || a.hasRoom()
}

func (a *addition) hasRoom() bool {
	return len(a.network.Pools) > 0 && !slices.ContainsFunc(a.network.Pools, mayBeFull)
}

// awaitOthers lets the calls under way on the network end, and undoes those that
// died. This ADD has been rolled back, so none of them waits for it.
func (a *addition) awaitOthers(ctx context.Context) {
	pending, _, err := a.Store.All(ledger.Pending)
	a.tolerate("cannot look for unfinished calls", err)
	patience, cancel := context.WithTimeout(ctx, cleanupTime)
	defer cancel()
	for _, rec := range pending {
		if rec.Network.Name != a.network.Name || rec.Key() == a.key() {
			continue
		}
		if held, err := a.lockAttachment(patience, rec.Key()); err == nil {
			held.Remove()
		}
	}
	a.sweep(ctx, a.key())
}

// mayBeFull is false only if the pool's leases show a free address in each family.
func mayBeFull(pool model.Pool) bool {
	if pool.Dir == "" {
		return true
	}
	leased, err := lease.Dir(pool.Dir).Addrs()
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
