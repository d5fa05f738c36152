package attach

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/result"
)

// awaitIPv6 waits until the container's IPv6 addresses work, and adds those that it
// configured by itself to res.
func (a *addition) awaitIPv6(ctx context.Context, res *current.Result) error {
	for _, planned := range a.plan.Links {
		hasIPv6 := slices.ContainsFunc(result.Addresses(res, planned.Name), isIPv6)
		if planned.SLAAC == 0 && !hasIPv6 {
			continue
		}
		link, err := a.netns.Link(planned.Name)
		index := slices.IndexFunc(res.Interfaces, func(i *current.Interface) bool { return i.Name == planned.Name && i.Sandbox != "" })
		if link == nil || index < 0 {
			return err
		}
		learned, err := a.netns.SettleIPv6(ctx, link, planned.SLAAC)
		if err != nil {
			return cnierr.NoAddress.Wrap(err)
		}
		for _, addr := range learned {
			res.IPs = append(res.IPs, &current.IPConfig{Interface: new(index), Address: *model.IPNet(addr)})
		}
	}
	return nil
}

func isIPv6(addr netip.Prefix) bool { return addr.Addr().Is6() }

// announceAndPublish announces the container to its neighbours while it publishes the ports. The
// two run side by side because an announcement is slow on a large bridge: its sender does the
// kernel's work for every container that receives it.
//
// filtered names the bridges whose own traffic passes the host's firewall.
func (a *addition) announceAndPublish(ctx context.Context, rec *model.Attachment, filtered []string) error {
	// Such a bridge may drop the neighbour advertisements of a container that is not published yet.
	isFiltered := func(bridge model.Bridge) bool { return slices.Contains(filtered, bridge.Name) }
	publishFirst := rec.Network.Serves(model.IPv6) && slices.ContainsFunc(rec.Network.Links.Bridges, isFiltered)

	interfaces := slices.Clone(rec.Interfaces)
	var announcing sync.WaitGroup
	defer announcing.Wait()
	if !publishFirst {
		announcing.Go(func() { a.announce(ctx, interfaces) })
	}

	// The runtime gets the result only once the address answers.
	deliverWhenReady := func(res *current.Result) error {
		a.Tolerate("cannot clear stale UDP flows", flows.Inherited(a.Store, rec))
		a.StartHelper()
		announcing.Wait()
		if publishFirst {
			a.announce(ctx, interfaces)
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		return a.deliver(res)
	}
	return Publish(ctx, a.Host, a.plan, rec, a.watch, deliverWhenReady)
}

// announce makes the container known to its neighbours, the host among them. They may still have
// the MAC of the address's former owner.
func (a *addition) announce(ctx context.Context, interfaces []model.Interface) {
	for _, iface := range interfaces {
		planned := a.plan.Link(iface.Name)
		if planned == nil || iface.Index == 0 || len(iface.Addrs) == 0 {
			continue
		}
		hasIPv6 := slices.ContainsFunc(iface.Addrs, isIPv6)

		// hostSide is the link by which the host reaches the container.
		hostSide := iface.HostLink
		switch {
		case planned.Type == config.TypeBridge:
			hostSide = planned.GatewayLink()
			a.Tolerate("cannot announce the container", a.netns.Announce(iface.LinkID, hasIPv6))
		case len(iface.Veths) > 0:
			hostSide = iface.Veths[0].Name
		}
		if hostSide == "" {
			continue
		}
		hostnet.ForgetNeighbours(hostSide, iface.Addrs)
		hostHasAddr := planned.Gateway || planned.HostLink != nil
		if hasIPv6 && hostHasAddr {
			a.Tolerate("IPv6 is not ready", hostnet.AwaitLinkLocal(ctx, hostSide))
		}
	}
}
