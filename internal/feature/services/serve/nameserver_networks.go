package serve

import (
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
)

// askingNetworks knows the networks whose containers ask the resolver. A container keeps the nameserver of its
// own ADD, so the copies of networks in the records count too.
type askingNetworks struct {
	store ledger.Store
	// known is false until the ledger has been read.
	known bool
	// stored are all stored networks, with or without a nameserver.
	stored []model.Network
	asking []model.Network
}

// read returns them, the stored ones first. It goes through the records only if a network has changed, or
// with thorough if some record is all that keeps a network in the list.
func (a *askingNetworks) read(thorough bool) []model.Network {
	stored, err := a.store.Networks()
	if err != nil {
		return a.asking
	}
	current := distinctAsking(stored)
	unchanged := a.known && reflect.DeepEqual(stored, a.stored)
	mayShrink := thorough && len(a.asking) > len(current)
	if unchanged && !mayShrink {
		return a.asking
	}
	a.known = true
	a.stored = stored
	a.asking = distinctAsking(slices.Concat(current, a.copiesInRecords(), a.lost()))
	return a.asking
}

// copiesInRecords reads Pending first, since an ADD moves its record from there to Ready.
func (a *askingNetworks) copiesInRecords() (copies []model.Network) {
	for _, folder := range []ledger.Folder{ledger.Pending, ledger.Ready} {
		keys, _ := a.store.Keys(folder) // The repairs report what cannot be read.
		for _, key := range keys {
			if rec, _ := a.store.Get(folder, key); rec != nil {
				copies = distinctAsking(append(copies, rec.Network))
			}
		}
	}
	return copies
}

// lost returns those that asked before, and whose file is gone although the host still has their gateway.
// Their containers may well be running.
func (a *askingNetworks) lost() (lost []model.Network) {
	isLocal := func(g model.Gateway) bool { return hostnet.IsLocal(g.Addr) }
	for _, n := range a.asking {
		isStored := slices.ContainsFunc(a.stored, func(stored model.Network) bool { return stored.Name == n.Name })
		if !isStored && slices.ContainsFunc(n.Gateways(), isLocal) {
			lost = append(lost, n)
		}
	}
	return lost
}

// distinctAsking returns the networks that have a nameserver, cut down to what the resolver needs, and each once.
func distinctAsking(networks []model.Network) (distinct []model.Network) {
	for _, n := range networks {
		outline := model.Network{Name: n.Name, Pools: n.Pools, Nameserver: n.Nameserver}
		isSame := func(other model.Network) bool { return reflect.DeepEqual(other, outline) }
		if n.Nameserver != nil && !slices.ContainsFunc(distinct, isSame) {
			distinct = append(distinct, outline)
		}
	}
	return distinct
}
