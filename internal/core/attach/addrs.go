package attach

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/model/plan"
)

// prepareAddrs frees the addresses that this ADD must get, and notes those that it should ask for.
func (a *addition) prepareAddrs(ctx context.Context) error {
	holders, err := a.Store.Holders(a.plan.Network.Name)
	if err != nil {
		return err
	}
	noEarlierLease := false
	if a.plan.Config.Builtin {
		noEarlierLease, a.leasesChecked = ipam.Survey(a.Store, a.plan.Network, a.plan.Call.ContainerID, holders)
	}
	for _, link := range a.plan.Links {
		if link.IPAM.LeaseDir != "" {
			if err := a.prepareLeases(ctx, link, holders, noEarlierLease); err != nil {
				return err
			}
		}
		for _, addr := range slices.Concat(a.plan.Request.Addrs, link.IPAM.Fixed) {
			if err := heal.FreeAddress(ctx, a.Host, a.plan, link, addr, holders[addr]); err != nil {
				return err
			}
		}
	}
	return nil
}

// prepareLeases is prepareAddrs for the lease files of a link that host-local serves.
// noEarlierLease says that the builtin driver's pools have no lease in the container's name.
func (a *addition) prepareLeases(ctx context.Context, link *plan.Link, holders ipam.Holders, noEarlierLease bool) error {
	dir := ipam.Dir(link.IPAM.LeaseDir)
	builtin := link.BuiltinVeth != nil

	// host-local refuses a container that has a lease already, as it may after a reboot.
	if !builtin || !noEarlierLease {
		owner := ipam.Owner{ContainerID: a.plan.Call.ContainerID, IfName: link.Name}
		earlier, err := ipam.ReleaseEarlier(ctx, a.Store, dir, owner, link.MakesVeth(), holders)
		if err != nil {
			return err
		}
		a.prefer = append(a.prefer, earlier...)
	}

	// Naming the address that host-local would choose spares it reading every lease.
	mayNameAddrsItself := link.Entry.Has("args") || link.Entry.Has("runtimeConfig")
	if link.Stock() && !builtin && !mayNameAddrsItself {
		a.prefer = append(a.prefer, ipam.NextAddrs(a.Store, dir, link.IPAM.Ranges, holders)...)
	}

	if link.HostLink != nil {
		heal.FreeHostAddrs(ctx, a.Host, a.plan, link)
	}
	return nil
}
