package ipam

import (
	"context"
	"errors"
	"net/netip"
	"strings"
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
	if !strings.HasPrefix(l.ContainerID, HostOwnerPrefix) {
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
		dir, owner := Dir(iface.LeaseDir), Owner{ContainerID: rec.ContainerID, IfName: iface.Name}
		if dir == "" {
			continue
		}
		var left []Lease
		for _, addr := range iface.Addrs {
			if l, ok := dir.Read(addr.Addr()); ok && (l.Is(owner) || l.Nameless()) {
				left = append(left, l)
			}
		}
		if len(iface.Addrs) == 0 {
			// The ADD never learned its address. If host-local was killed between
			// creating and filling the file, it does not even name an owner.
			holders, holdersErr := store.Holders(rec.Network.Name)
			all, listErr := dir.List(func(addr netip.Addr) bool { return holders[addr] != "" })
			err = errors.Join(err, holdersErr, listErr)
			for _, l := range all {
				if l.Is(owner) || (l.Owner == Owner{} && JudgeLease(store, scan(), l) == liveness.Gone) {
					left = append(left, l)
				}
			}
		}
		err = errors.Join(err, dir.Release(ctx, left...))
	}
	return err
}
