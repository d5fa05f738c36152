package attach

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/hostnet"
	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/internal/sandbox"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// hostOwnerPrefix starts the container ID under which the host leases an address.
const hostOwnerPrefix = config.PluginName + "-host-"

// acquireHostLinks makes sure that the network's host-side links exist and have
// addresses, and notes those in rec. IPAM may be slow, so this takes the network's
// lock and not the host's.
func (e *Engine) acquireHostLinks(ctx context.Context, p *plan, rec *ledger.Record) error {
	if len(rec.Network.Host.HostLinks) == 0 {
		return nil
	}
	held, err := e.acquire(ctx, e.Store.NetworkLock(p.cfg.Name), "the network's lock")
	if err != nil {
		return err
	}
	defer held.Remove()
	var links []model.HostLink
	for _, l := range p.links {
		if l.hostLink == nil {
			continue
		}
		state := e.Store.HostLink(l.hostLink.Name)
		if state == nil || len(state.Link.Addrs) == 0 {
			if state, err = e.leaseHostLink(ctx, p, l, rec); err != nil {
				return fmt.Errorf("hostAccess: %w", err)
			}
		}
		links = append(links, state.Link)
	}
	rec.Network.Host.HostLinks = links
	_, err = hostnet.Sync(model.Links{HostLinks: links}, false)
	return cnierr.Host.Wrap(err)
}

func (e *Engine) leaseHostLink(ctx context.Context, p *plan, l *link, rec *ledger.Record) (*ledger.HostLink, error) {
	state := &ledger.HostLink{
		Version: ledger.Version, Link: *l.hostLink, Owner: hostOwner(l.master), CNIVersion: p.cfg.CNIVersion, LeaseDir: l.leaseDir(),
	}
	state.Link.Addrs = nil
	if len(l.hostLink.Addrs) == 0 {
		entry, _ := p.entry(l.Delegate)
		entry.Delete("runtimeConfig", "args") // those are the container's
		state.IPAM = &chain.Step{Type: l.IPAM.Type, IfName: state.Link.Name, Config: config.Marshal(entry)}
	}
	if err := e.Store.PutHostLink(state); err != nil {
		return nil, err
	}
	if err := e.releaseStaleHostLeases(ctx, p.cfg.Name, l); err != nil {
		return nil, err
	}
	if state.IPAM == nil {
		owner := lease.Owner{ContainerID: state.Owner, IfName: state.Link.Name}
		for _, addr := range l.hostLink.Addrs {
			if state.LeaseDir == "" || !l.IPAM.Leases(addr) {
				continue
			}
			if holder, err := state.LeaseDir.Reserve(ctx, addr, owner); err != nil {
				return nil, err
			} else if holder != owner {
				return nil, cnierr.AddressTaken.Errorf("address %s is leased to container %s; choose one outside the range", addr, holder.ContainerID)
			}
		}
		state.Link.Addrs = l.hostLink.Addrs
		return state, e.Store.PutHostLink(state)
	}

	// DHCP needs the link first. A lease from before a reboot or a kill must go,
	// or IPAM would refuse a second one.
	if _, err := hostnet.Sync(model.Links{HostLinks: []model.HostLink{state.Link}}, false); err != nil {
		return nil, err
	}
	runner, steps := e.hostRunner(state, rec), []chain.Step{*state.IPAM}
	_ = runner.Del(ctx, steps, nil) // if it mattered, ADD fails too
	res, err := runner.Add(ctx, steps, nil)
	if err != nil {
		return nil, err
	}
	for _, addr := range result.Addresses(res, state.Link.Name) {
		state.Link.Addrs = append(state.Link.Addrs, addr.Addr())
	}
	if len(state.Link.Addrs) == 0 {
		return nil, cnierr.NoAddress.Errorf("%s gave the host no address; set hostAccess.address", l.IPAM.Type)
	}
	return state, e.Store.PutHostLink(state)
}

// releaseStaleHostLeases frees what would stand in a new link's way: the host's
// leases from before a reboot, perhaps under another name, and a dead container's
// lease of the configured address.
func (e *Engine) releaseStaleHostLeases(ctx context.Context, network string, l *link) error {
	dir := l.leaseDir()
	if dir == "" {
		return nil
	}
	leases, err := dir.List(nil)
	for _, held := range leases {
		switch {
		case strings.HasPrefix(held.ContainerID, hostOwnerPrefix):
			if held.IfName == l.hostLink.Name || e.Store.HostLink(held.IfName) == nil {
				err = errors.Join(err, dir.Release(ctx, held))
			}
		case slices.Contains(l.hostLink.Addrs, held.Addr):
			if census, _ := takeCensus(); census != nil && e.abandoned(held, census) {
				err = errors.Join(err, e.freeLeases(ctx, network, dir, []lease.Lease{held}))
			}
		}
	}
	return err
}

// hostOwner differs between hosts that share a DHCP server, and survives a reboot.
func hostOwner(master string) string {
	identity, _ := os.Hostname()
	if parent, _ := rtnl.Host.LinkNamed(master); parent != nil {
		identity += parent.MAC
	}
	return fmt.Sprintf("%s%.6x", hostOwnerPrefix, sha256.Sum256([]byte(identity)))
}

// hostRunner calls IPAM for the host's own namespace, which plugins refuse to do
// unless told that it is meant.
func (e *Engine) hostRunner(state *ledger.HostLink, rec *ledger.Record) *chain.Runner {
	runner := e.runner(rec, fmt.Sprintf("/proc/%d/ns/net", os.Getpid()))
	runner.ContainerID, runner.Version = state.Owner, state.CNIVersion
	runner.Env = append(slices.Clone(runner.Env), "CNI_NETNS_OVERRIDE=1")
	return runner
}

// releaseHostLinks removes the host-side links that rec was the last to use, and
// then rec. Both happen under the network's lock, so that of two last DELs one
// sees that it is alone.
func (e *Engine) releaseHostLinks(ctx context.Context, rec *ledger.Record) error {
	held, err := e.acquire(ctx, e.Store.NetworkLock(rec.Network.Name), "the network's lock")
	if err != nil {
		return err
	}
	defer held.Remove()
	var unused []model.HostLink
	err = e.locked(ctx, func(h *host) error {
		ready, damaged, err := h.Store.All(ledger.Ready)
		pending, _, pendingErr := h.Store.All(ledger.Pending)
		if err := errors.Join(err, pendingErr); err != nil || len(damaged) > 0 {
			return err
		}
		for _, link := range rec.Network.Host.HostLinks {
			if !slices.ContainsFunc(slices.Concat(ready, pending), func(other *ledger.Record) bool {
				return other.Key() != rec.Key() && hostLinkOf(other, link.Name).Name != ""
			}) {
				unused = append(unused, link)
			}
		}
		return nil
	})
	for _, link := range unused {
		err = errors.Join(err, e.removeHostLink(ctx, link, rec))
	}
	if err != nil {
		return err
	}
	return e.Store.Delete(ledger.Pending, rec.Key())
}

func (e *Engine) removeHostLink(ctx context.Context, link model.HostLink, rec *ledger.Record) error {
	state := e.Store.HostLink(link.Name)
	if state != nil && state.IPAM != nil && state.IPAM.Type == config.DHCP {
		// The release is sent from the link. Without it, the lease just expires.
		e.tolerate("the host's DHCP lease is left to expire", e.hostRunner(state, rec).Del(ctx, []chain.Step{*state.IPAM}, nil))
		state.IPAM = nil
	}
	if err := hostnet.RemoveHostLink(link); err != nil || state == nil {
		return err
	}
	if state.LeaseDir != "" {
		leases, err := state.LeaseDir.Of(lease.Owner{ContainerID: state.Owner, IfName: link.Name})
		if err := errors.Join(err, state.LeaseDir.Release(ctx, leases...)); err != nil {
			return err
		}
	} else if state.IPAM != nil {
		if err := e.hostRunner(state, rec).Del(ctx, []chain.Step{*state.IPAM}, nil); err != nil {
			return err
		}
	}
	return e.Store.DeleteHostLink(link.Name)
}

// hostLinkOf returns rec's host-side link of that name, or the zero value.
func hostLinkOf(rec *ledger.Record, name string) model.HostLink {
	links := rec.Network.Host.HostLinks
	if i := slices.IndexFunc(links, func(l model.HostLink) bool { return l.Name == name }); i >= 0 {
		return links[i]
	}
	return model.HostLink{}
}

// routeToHost lets the container reach the host's addresses on the parent link,
// and those that its ports are mapped on, by way of the host-side link.
func routeToHost(netns *sandbox.Netns, rec *ledger.Record, iface ledger.Interface) error {
	link := hostLinkOf(rec, iface.HostLink)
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
	return netns.RouteVia(iface.LinkID, destinations, gateways)
}
