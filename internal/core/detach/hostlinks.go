package detach

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// AcquireHostLinks makes sure that the plan's host-side links exist and have addresses, and
// notes those in rec. IPAM may be slow, so the network's lock is held between the transactions.
func AcquireHostLinks(ctx context.Context, h *reconcile.Host, p *plan.Plan, rec *model.Attachment) error {
	if len(p.Network.Links.HostLinks) == 0 {
		return nil
	}
	held, err := h.LockNetwork(ctx, p.Network.Name)
	if err != nil {
		return err
	}
	defer held.Remove()
	var links []model.HostLink
	for _, l := range p.Links {
		if l.HostLink == nil {
			continue
		}
		host := h.Store.HostLease(l.HostLink.Name)
		usable := host != nil && !host.Releasing && len(host.Link.Addrs) > 0
		if !usable {
			host, err = makeHostLink(ctx, h, p, l, rec)
			if err != nil {
				return fmt.Errorf("hostAccess: %w", err)
			}
		}
		links = append(links, host.Link)
	}
	rec.Network.Links.HostLinks = links
	return nil
}

// makeHostLink makes the host-side link of l, and gives it the configured addresses or else those from IPAM.
func makeHostLink(ctx context.Context, h *reconcile.Host, p *plan.Plan, l *plan.Link, rec *model.Attachment) (*model.HostLease, error) {
	host := newHostLease(p, l)
	// The link comes before its addresses, because DHCP needs it.
	if err := storeHostLease(ctx, h, host); err != nil {
		return nil, err
	}
	if err := releaseEarlierHostLeases(ctx, h.Store, host); err != nil {
		return nil, err
	}
	var err error
	if host.IPAM == nil {
		host.Link.Addrs = l.HostLink.Addrs
		err = reserveHostAddrs(ctx, host, l)
	} else {
		host.Link.Addrs, err = askIPAM(ctx, h, host, rec)
	}
	if err != nil {
		return nil, err
	}
	return host, storeHostLease(ctx, h, host)
}

// newHostLease describes the host-side link of l, as yet without addresses.
func newHostLease(p *plan.Plan, l *plan.Link) *model.HostLease {
	host := &model.HostLease{
		Link: *l.HostLink, Owner: hostOwner(l.HostLink.Parent), CNIVersion: p.Config.CNIVersion, LeaseDir: l.IPAM.LeaseDir,
	}
	host.Link.Addrs = nil
	if len(l.HostLink.Addrs) > 0 {
		return host
	}
	// These keys hold the container's wishes. Of those, only its ranges apply to the host too.
	entry, runtime := p.Entry(l.Delegate)
	entry.Delete("runtimeConfig", "args")
	if ranges, ok := runtime.Lookup("ipRanges"); ok {
		config.Set(entry, "runtimeConfig", config.Object{"ipRanges": ranges})
	}
	host.IPAM = &chain.Step{Type: l.IPAM.Type, IfName: host.Link.Name, Config: config.Marshal(entry)}
	return host
}

// storeHostLease writes a host-side link to the ledger, and makes the kernel's link match it.
func storeHostLease(ctx context.Context, h *reconcile.Host, host *model.HostLease) error {
	_, err := h.Update(ctx, reconcile.PutHostLease{Lease: *host})
	return err
}

// hostOwner returns the container ID under which the host leases addresses on a parent link. It
// differs between hosts that share a DHCP server, and survives a reboot.
func hostOwner(parent string) string {
	identity, _ := os.Hostname()
	if link, _ := rtnl.Host.LinkNamed(parent); link != nil {
		identity += link.MAC
	}
	return fmt.Sprintf("%s%.6x", ipam.HostOwnerPrefix, sha256.Sum256([]byte(identity)))
}

// releaseEarlierHostLeases frees the host's leases from before a reboot, whatever their link's name.
func releaseEarlierHostLeases(ctx context.Context, store ledger.Store, host *model.HostLease) error {
	if host.LeaseDir == "" {
		return nil
	}
	dir := ipam.Dir(host.LeaseDir)
	leases, err := dir.List(nil)
	leases = slices.DeleteFunc(leases, func(l ipam.Lease) bool {
		if !l.IsHost() {
			return true
		}
		ofAnotherLink := l.IfName != host.Link.Name && store.HostLease(l.IfName) != nil
		return ofAnotherLink
	})
	return errors.Join(err, dir.Release(ctx, leases...))
}

// reserveHostAddrs keeps host-local from giving out the configured addresses.
func reserveHostAddrs(ctx context.Context, host *model.HostLease, l *plan.Link) error {
	owner := ipam.Owner{ContainerID: host.Owner, IfName: host.Link.Name}
	for _, addr := range l.HostLink.Addrs {
		if host.LeaseDir == "" || !l.IPAM.CanLease(addr) {
			continue
		}
		holder, err := ipam.Dir(host.LeaseDir).Reserve(ctx, addr, owner)
		if err != nil {
			return err
		}
		if holder != owner {
			return cnierr.AddressTaken.Errorf("address %s is leased to container %s; choose one outside the range",
				addr, holder.ContainerID)
		}
	}
	return nil
}

func askIPAM(ctx context.Context, h *reconcile.Host, host *model.HostLease, rec *model.Attachment) (addrs []netip.Addr, err error) {
	runner := ipamRunner(h, host, rec)
	steps := []chain.Step{*host.IPAM}
	// A lease from before a reboot or a kill must go, or IPAM would refuse a second one.
	_ = runner.Del(ctx, steps, nil) // if it mattered, ADD fails too
	res, err := runner.Add(ctx, steps, nil)
	if err != nil {
		return nil, err
	}
	for _, addr := range result.Addresses(res, host.Link.Name) {
		addrs = append(addrs, addr.Addr())
	}
	if len(addrs) == 0 {
		return nil, cnierr.NoAddress.Errorf("%s gave the host no address; set hostAccess.address", host.IPAM.Type)
	}
	return addrs, nil
}

// ipamRunner calls IPAM for the host's own namespace, which plugins refuse to do
// unless told that it is meant.
func ipamRunner(h *reconcile.Host, host *model.HostLease, rec *model.Attachment) *chain.Runner {
	runner := h.Plugins.Runner(rec, fmt.Sprintf("/proc/%d/ns/net", os.Getpid()))
	runner.ContainerID = host.Owner
	runner.Version = host.CNIVersion
	runner.Env = append(slices.Clone(runner.Env), "CNI_NETNS_OVERRIDE=1")
	return runner
}

// ReleaseUnusedHostLinks removes those of a network's host-side links that no record uses.
func ReleaseUnusedHostLinks(ctx context.Context, h *reconcile.Host, n model.Network) error {
	if len(n.Links.HostLinks) == 0 {
		return nil
	}
	// No attachment has this record's key, so every real record counts as a user.
	return releaseHostLinksAndRecord(ctx, h, &model.Attachment{Network: n, Path: h.Where.PluginDirs})
}

// releaseHostLinksAndRecord removes the host-side links that rec was the last to use, and then rec's
// pending record. Both happen under the network's lock, so that of two last DELs
// one sees that it is alone.
func releaseHostLinksAndRecord(ctx context.Context, h *reconcile.Host, rec *model.Attachment) error {
	held, err := h.LockNetwork(ctx, rec.Network.Name)
	if err != nil {
		return err
	}
	defer held.Remove() // This releases the lock too.
	// In this order, an ADD that finishes meanwhile is seen in one of the folders.
	pending, _, pendingErr := h.Store.All(ledger.Pending)
	ready, damaged, err := h.Store.All(ledger.Ready)
	if err := errors.Join(pendingErr, err); err != nil {
		return err
	}
	for _, link := range rec.Network.Links.HostLinks {
		used := len(damaged) > 0 || slices.ContainsFunc(slices.Concat(ready, pending), func(other *model.Attachment) bool {
			return other.Key() != rec.Key() && other.Network.HostLink(link.Name) != nil
		})
		if used {
			continue
		}
		h.Store.DiscardHostLeaseWrite(link.Name)
		if host := h.Store.HostLease(link.Name); host != nil {
			err = errors.Join(err, removeHostLink(ctx, h, host, rec))
		}
	}
	if err != nil {
		return err
	}
	return h.Store.Delete(ledger.Pending, rec.Key())
}

// removeHostLink deletes the link before it frees its addresses, and deletes the link's file
// last, so that a later call can finish what this one cannot.
func removeHostLink(ctx context.Context, h *reconcile.Host, host *model.HostLease, rec *model.Attachment) error {
	runner := ipamRunner(h, host, rec)
	if host.IPAM != nil && host.IPAM.Type == config.DHCP {
		// The release is sent from the link. Without it, the lease just expires.
		h.Tolerate("the host's DHCP lease is left to expire", runner.Del(ctx, []chain.Step{*host.IPAM}, nil))
		host.IPAM = nil
	}
	host.Releasing = true
	if err := storeHostLease(ctx, h, host); err != nil {
		return err
	}
	var err error
	if dir := ipam.Dir(host.LeaseDir); dir != "" {
		leases, listErr := dir.Of(ipam.Owner{ContainerID: host.Owner, IfName: host.Link.Name})
		err = errors.Join(listErr, dir.Release(ctx, leases...))
	} else if host.IPAM != nil {
		err = runner.Del(ctx, []chain.Step{*host.IPAM}, nil)
	}
	if err != nil {
		return err
	}
	return h.Store.DeleteHostLease(host.Link.Name)
}
