package ipam

import (
	"context"
	"errors"
	"net/netip"
	"sync"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// HostOwnerPrefix starts the container ID under which the host leases an address.
const HostOwnerPrefix = config.PluginName + "-host-"

// JudgeLease tells whether the owner of a lease that no record accounts for still runs.
// Read the lease before making the scan.
func JudgeLease(store ledger.Store, scan *liveness.Scan, l Lease) liveness.Verdict {
	if !l.IsHost() {
		return scan.Judge(liveness.Subject{ContainerID: l.ContainerID, IfName: l.IfName, Addrs: []netip.Addr{l.Addr}})
	}
	if store.HostLease(l.IfName) != nil {
		return liveness.Alive
	}
	return liveness.Gone
}

// KeyOf returns the key that the owner of a lease would have in the ledger.
func KeyOf(owner Owner) model.Key {
	return model.KeyOf(config.SafeID(owner.ContainerID), owner.IfName)
}

// Release frees what host-local still holds for rec, whose links are gone.
func Release(ctx context.Context, store ledger.Store, rec *model.Attachment) (err error) {
	scan := sync.OnceValue(func() *liveness.Scan { return liveness.ScanNamespaces(ctx, liveness.Everything) })
	for _, iface := range rec.Interfaces {
		dir := Dir(iface.LeaseDir)
		if dir == "" {
			continue
		}
		owner := Owner{ContainerID: rec.ContainerID, IfName: iface.Name}
		var left []Lease
		for _, addr := range iface.Addrs {
			l, leased := dir.Read(addr.Addr())
			if leased && (l.Is(owner) || l.Nameless()) {
				left = append(left, l)
			}
		}
		if len(iface.Addrs) == 0 {
			var searchErr error
			left, searchErr = searchLeases(store, rec.Network.Name, dir, owner, scan)
			err = errors.Join(err, searchErr)
		}
		err = errors.Join(err, dir.Release(ctx, left...))
	}
	return err
}

// searchLeases finds the leases of an ADD that never learned its addresses. If host-local was
// killed between creating and filling a file, that names no owner, and is returned if nobody has
// its address.
func searchLeases(store ledger.Store, network string, dir Dir, owner Owner, scan func() *liveness.Scan) (found []Lease, err error) {
	holders, holdersErr := store.Holders(network)
	unrecorded, listErr := dir.List(func(addr netip.Addr) bool { return holders[addr] != "" })
	for _, l := range unrecorded {
		empty := l.Owner == Owner{}
		if l.Is(owner) || (empty && JudgeLease(store, scan(), l) == liveness.Gone) {
			found = append(found, l)
		}
	}
	return found, errors.Join(holdersErr, listErr)
}
