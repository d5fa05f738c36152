package ipam

import (
	"context"
	"maps"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model/cnierr"
)

// ReleaseEarlier frees an owner's leases from before a reboot, which would make
// host-local refuse it, and returns their addresses. It fails if one may be in use.
// veth says that they would be on a veth.
func ReleaseEarlier(ctx context.Context, store ledger.Store, dir Dir, owner Owner, veth bool, holders Holders) ([]netip.Addr, error) {
	unrecorded, err := dir.List(func(addr netip.Addr) bool { return holders[addr] != "" })
	own := slices.DeleteFunc(slices.Clone(unrecorded), func(l Lease) bool { return !l.Is(owner) })
	if err != nil || len(own) == 0 {
		return nil, cnierr.IO.Wrap(err)
	}
	// After a reboot every container has such a lease. So the first scan judges them all, and the
	// cache keeps its verdicts for the ADDs that follow.
	err = editCache(ctx, store, dir, func(cache ledger.UnrecordedLeases) (ledger.UnrecordedLeases, error) {
		unjudged := func(l Lease) bool { return cache[l.Addr].GoneStamp != l.Written }
		if !slices.ContainsFunc(own, unjudged) {
			return cache, nil
		}
		scan := liveness.ScanNamespaces(ctx, liveness.Everything)
		if scan.Err() != nil && veth { // the host sees the other end of every veth
			scan = liveness.ScanNamespaces(ctx, liveness.Numbered)
		}
		if err := checkUnused(scan, own, veth); err != nil {
			return nil, err
		}
		judged := ledger.UnrecordedLeases{}
		maps.Copy(judged, cache)
		for _, l := range unrecorded {
			if l.Is(owner) || JudgeLease(store, scan, l) == liveness.Gone {
				judged[l.Addr] = ledger.UnrecordedLease{GoneStamp: l.Written, ContainerID: l.ContainerID}
			}
		}
		return judged, nil
	})
	if err != nil {
		return nil, err
	}
	var addrs []netip.Addr
	for _, l := range own {
		addrs = append(addrs, l.Addr)
	}
	return addrs, dir.Release(ctx, own...)
}

// checkUnused fails unless the scan proves that no namespace has the leases' addresses. It does not
// go by the container's ID, because the namespace that is named after the container is the new one.
func checkUnused(scan *liveness.Scan, leases []Lease, veth bool) error {
	for _, l := range leases {
		switch scan.Judge(liveness.Subject{Addrs: []netip.Addr{l.Addr}, Veth: veth}) {
		case liveness.Alive:
			return StillHeld(l.ContainerID, l.Addr)
		case liveness.Unknown:
			return cnierr.Host.Errorf("cannot tell whether %s is still in use: %w", l.Addr, scan.Err())
		case liveness.Gone:
		}
	}
	return nil
}

// StillHeld is the error for a container that runs in an earlier namespace.
func StillHeld(containerID string, addr netip.Addr) error {
	return cnierr.AddressTaken.Errorf("container %s still has %s in its previous network namespace, which a process "+
		"or a mount keeps alive; a new one would get an address where nothing listens. "+
		"Stop the container's old processes (see `lsns -t net`), or DEL it first",
		containerID, addr)
}
