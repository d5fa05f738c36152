package detach

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// This file gives the host its own link to macvlan and ipvlan containers,
// for as long as there are any. IPAM may be slow, so it holds the network's lock
// between its transactions.

// AcquireHostLinks makes sure that the plan's host-side links exist and have addresses, and
// notes those in rec.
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
		if host == nil || host.Releasing || len(host.Link.Addrs) == 0 {
			if host, err = leaseLink(ctx, h, p, l, rec); err != nil {
				return fmt.Errorf("hostAccess: %w", err)
			}
		}
		links = append(links, host.Link)
	}
	rec.Network.Links.HostLinks = links
	return nil
}

func leaseLink(ctx context.Context, h *reconcile.Host, p *plan.Plan, l *plan.Link, rec *model.Attachment) (*model.HostLease, error) {
	host := &model.HostLease{Link: *l.HostLink, Owner: ownerOn(l.HostLink.Parent), CNIVersion: p.Config.CNIVersion, LeaseDir: l.IPAM.LeaseDir}
	host.Link.Addrs = nil
	if len(l.HostLink.Addrs) == 0 {
		entry, runtime := p.Entry(l.Delegate)
		entry.Delete("runtimeConfig", "args") // those are the container's, but for its pool
		if ranges, ok := runtime.Lookup("ipRanges"); ok {
			config.Set(entry, "runtimeConfig", config.Object{"ipRanges": ranges})
		}
		host.IPAM = &chain.Step{Type: l.IPAM.Type, IfName: host.Link.Name, Config: config.Marshal(entry)}
	}
	// The link comes first, because DHCP needs it.
	_, err := h.Update(ctx, reconcile.Edit{HostLease: host})
	if err == nil {
		err = releaseEarlier(ctx, h.Store, host)
	}
	if err != nil {
		return nil, err
	}
	if host.IPAM == nil {
		host.Link.Addrs, err = l.HostLink.Addrs, reserve(ctx, host, l)
	} else {
		host.Link.Addrs, err = askIPAM(ctx, h, host, rec)
	}
	if err == nil {
		_, err = h.Update(ctx, reconcile.Edit{HostLease: host})
	}
	return host, err
}

// ownerOn differs between hosts that share a DHCP server, and survives a reboot.
func ownerOn(parent string) string {
	identity, _ := os.Hostname()
	if link, _ := rtnl.Host.LinkNamed(parent); link != nil {
		identity += link.MAC
	}
	return fmt.Sprintf("%s%.6x", ipam.HostOwnerPrefix, sha256.Sum256([]byte(identity)))
}

// releaseEarlier frees the host's leases from before a reboot, whatever their link's name.
func releaseEarlier(ctx context.Context, store ledger.Store, host *model.HostLease) error {
	if host.LeaseDir == "" {
		return nil
	}
	dir := ipam.Dir(host.LeaseDir)
	leases, err := dir.List(nil)
	leases = slices.DeleteFunc(leases, func(l ipam.Lease) bool {
		return !strings.HasPrefix(l.ContainerID, ipam.HostOwnerPrefix) || (l.IfName != host.Link.Name && store.HostLease(l.IfName) != nil)
	})
	return errors.Join(err, dir.Release(ctx, leases...))
}

// reserve keeps host-local from giving out the configured addresses.
func reserve(ctx context.Context, host *model.HostLease, l *plan.Link) error {
	owner := ipam.Owner{ContainerID: host.Owner, IfName: host.Link.Name}
	for _, addr := range l.HostLink.Addrs {
		if host.LeaseDir == "" || !l.IPAM.Leases(addr) {
			continue
		}
		if holder, err := ipam.Dir(host.LeaseDir).Reserve(ctx, addr, owner); err != nil {
			return err
		} else if holder != owner {
			return cnierr.AddressTaken.Errorf("address %s is leased to container %s; choose one outside the range", addr, holder.ContainerID)
		}
	}
	return nil
}

func askIPAM(ctx context.Context, h *reconcile.Host, host *model.HostLease, rec *model.Attachment) (addrs []netip.Addr, err error) {
	runner, steps := ipamRunner(h, host, rec), []chain.Step{*host.IPAM}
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
	runner.ContainerID, runner.Version = host.Owner, host.CNIVersion
	runner.Env = append(slices.Clone(runner.Env), "CNI_NETNS_OVERRIDE=1")
	return runner
}

// ReleaseHostLinks removes the host-side links that rec was the last to use, and then rec's
// pending record. Both happen under the network's lock, so that of two last DELs
// one sees that it is alone.
func ReleaseHostLinks(ctx context.Context, h *reconcile.Host, rec *model.Attachment) error {
	held, err := h.LockNetwork(ctx, rec.Network.Name)
	if err != nil {
		return err
	}
	defer held.Remove()
	// In this order, an ADD that finishes meanwhile is seen on one of the folders.
	pending, _, pendingErr := h.Store.All(ledger.Pending)
	ready, damaged, err := h.Store.All(ledger.Ready)
	if err := errors.Join(pendingErr, err); err != nil {
		return err
	}
	for _, link := range rec.Network.Links.HostLinks {
		used := len(damaged) > 0 || slices.ContainsFunc(slices.Concat(ready, pending), func(other *model.Attachment) bool {
			return other.Key() != rec.Key() && other.Network.HostLink(link.Name) != nil
		})
		if host := h.Store.HostLease(link.Name); host != nil && !used {
			err = errors.Join(err, remove(ctx, h, host, rec))
		}
	}
	if err != nil {
		return err
	}
	return h.Store.Delete(ledger.Pending, rec.Key())
}

// remove deletes the link before it frees its addresses, and deletes the link's file
// last, so that a later call can finish what this one cannot.
func remove(ctx context.Context, h *reconcile.Host, host *model.HostLease, rec *model.Attachment) error {
	runner := ipamRunner(h, host, rec)
	if host.IPAM != nil && host.IPAM.Type == config.DHCP {
		// The release is sent from the link. Without it, the lease just expires.
		h.Tolerate("the host's DHCP lease is left to expire", runner.Del(ctx, []chain.Step{*host.IPAM}, nil))
		host.IPAM = nil
	}
	host.Releasing = true
	if _, err := h.Update(ctx, reconcile.Edit{HostLease: host}); err != nil {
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

// RouteToHost lets the container reach the host's addresses on the parent link, and
// those that its ports are mapped on, by way of the host-side links.
func RouteToHost(netns *sandbox.Netns, rec *model.Attachment) error {
	for _, iface := range rec.Interfaces {
		link := rec.Network.HostLink(iface.HostLink)
		if link == nil || iface.Index == 0 {
			continue
		}
		parent, err := rtnl.Host.LinkNamed(link.Parent)
		if parent == nil {
			return err
		}
		own, err := rtnl.Host.UsableAddrs(parent.Index)
		if err != nil {
			return err
		}
		var destinations []netip.Addr
		for _, addr := range own {
			destinations = append(destinations, addr.Addr())
		}
		for _, m := range rec.Ports.Mappings {
			if m.Specific() && !m.HostIP.IsLoopback() && !slices.Contains(destinations, m.HostIP) {
				destinations = append(destinations, m.HostIP)
			}
		}
		gateways := slices.DeleteFunc(slices.Clone(link.Addrs), func(gateway netip.Addr) bool {
			return !slices.ContainsFunc(iface.Addrs, func(a netip.Prefix) bool { return a.Addr().Is4() == gateway.Is4() })
		})
		if err := netns.RouteVia(iface.LinkID, destinations, gateways); err != nil {
			return err
		}
	}
	return nil
}
