package attach

import (
	"context"
	"net/netip"
	"slices"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/result"
)

// awaitIPv6 waits until the container's IPv6 addresses work, and adds those that it
// configured by itself to res.
func (a *addition) awaitIPv6(ctx context.Context, res *current.Result) error {
	for _, l := range a.plan.Links {
		static := slices.ContainsFunc(result.Addresses(res, l.Name), func(a netip.Prefix) bool { return a.Addr().Is6() })
		if l.SLAAC == 0 && !static {
			continue
		}
		have, err := a.netns.Link(l.Name)
		at := slices.IndexFunc(res.Interfaces, func(i *current.Interface) bool { return i.Name == l.Name && i.Sandbox != "" })
		if have == nil || at < 0 {
			return err
		}
		learned, err := a.netns.SettleIPv6(ctx, have, l.SLAAC)
		if err != nil {
			return cnierr.NoAddress.Wrap(err)
		}
		for _, addr := range learned {
			res.IPs = append(res.IPs, &current.IPConfig{Interface: new(at), Address: *model.IPNet(addr)})
		}
	}
	return nil
}

// announceAddrs makes the container known to its neighbours, the host among them.
func (a *addition) announceAddrs(ctx context.Context, interfaces []model.Interface) {
	for _, iface := range interfaces {
		l := a.plan.Link(iface.Name)
		if l == nil || iface.Index == 0 || len(iface.Addrs) == 0 {
			continue
		}
		ipv6 := iface.Addrs[len(iface.Addrs)-1].Addr().Is6()
		hostSide := iface.HostLink
		switch {
		case l.Type == config.TypeBridge:
			hostSide = l.GatewayLink()
			a.Tolerate("cannot announce the container", a.netns.Announce(iface.LinkID, ipv6))
		case len(iface.Veths) > 0:
			hostSide = iface.Veths[0].Name
		}
		if hostSide == "" {
			continue
		}
		hostnet.ForgetNeighbours(hostSide, iface.Addrs)
		if ipv6 && (l.Gateway || l.HostLink != nil) {
			a.Tolerate("IPv6 is not ready", hostnet.AwaitLinkLocal(ctx, hostSide))
		}
	}
}
