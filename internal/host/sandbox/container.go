package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
)

// dadTimeout covers duplicate address detection at the kernel's defaults.
const dadTimeout = 5 * time.Second

// LoopbackUp raises lo in the namespace.
func (n *Netns) LoopbackUp() error {
	socket, err := n.inside()
	if err != nil {
		return err
	}
	return socket.SetUp(rtnl.LoopbackIndex)
}

// LoopbackAddrs returns the addresses of lo in the namespace.
func (n *Netns) LoopbackAddrs() ([]netip.Prefix, error) {
	addrs, err := n.addrs(rtnl.LoopbackIndex)
	prefixes := make([]netip.Prefix, len(addrs))
	for i, a := range addrs {
		prefixes[i] = a.Prefix
	}
	return prefixes, err
}

// IgnoreRouters makes links that appear in the namespace from now on ignore
// router advertisements, from their first moment. The returned function puts
// the namespace's default back.
func (n *Netns) IgnoreRouters() (restore func() error, err error) {
	acceptRA := sysctl.IPv6("default", "accept_ra")
	var before string
	err = n.Do(func() error {
		before, _ = acceptRA.Get()
		if before == "" {
			return nil // no IPv6 at all
		}
		return acceptRA.Set("0")
	})
	return func() error {
		if before == "" {
			return nil
		}
		return n.Do(func() error { return acceptRA.Set(before) })
	}, err
}

// Announce tells the link's neighbours its addresses, so that they forget the
// previous owner's MAC. The kernel does that when a link comes up, but a veth's
// bridge port is not forwarding yet. Setting the same MAC makes it repeat.
func (n *Netns) Announce(link model.LinkID, ipv6 bool) error {
	mac, err := net.ParseMAC(link.MAC)
	if err != nil {
		return err
	}
	socket, err := n.inside()
	if err != nil {
		return err
	}
	if ipv6 {
		err = n.Do(func() error { return sysctl.IPv6(link.Name, "ndisc_notify").Set("1") })
	}
	return errors.Join(err, socket.SetARPNotify(link.Index), socket.SetMAC(link.Index, mac))
}

// RouteVia adds a host route in the namespace to each destination, through the
// gateway of its family.
func (n *Netns) RouteVia(link model.LinkID, destinations, gateways []netip.Addr) error {
	return n.Do(func() error {
		for _, gateway := range gateways {
			for _, dst := range destinations {
				if dst.Is4() != gateway.Is4() {
					continue
				}
				err := netlink.RouteReplace(&netlink.Route{
					LinkIndex: link.Index, Dst: model.IPNet(model.HostPrefix(dst)), Gw: gateway.AsSlice(), Flags: unix.RTNH_F_ONLINK,
				})
				if err != nil {
					return fmt.Errorf("route to the host's %s via %s: %w", dst, gateway, err)
				}
			}
		}
		return nil
	})
}

// Routes returns the namespace's main routing table.
func (n *Netns) Routes() (model.RouteTable, error) { return query(n, (*rtnl.Socket).Routes) }

// SettleIPv6 waits up to slaac for an address from a router advertisement, and
// then until the link's IPv6 addresses can be used. It returns the autoconfigured
// ones, if slaac is not zero.
func (n *Netns) SettleIPv6(ctx context.Context, link *model.Link, slaac time.Duration) (learned []netip.Prefix, err error) {
	start := time.Now()
	err = pace.Poll(ctx, slaac+dadTimeout, func() (bool, error) {
		addrs, err := n.addrs(link.Index)
		learned = nil
		waiting := false
		for _, a := range addrs {
			if a.Addr().Is4() || a.Addr().IsLinkLocalUnicast() {
				continue
			}
			if a.Flags&unix.IFA_F_DADFAILED != 0 {
				return false, fmt.Errorf("another machine on the link of %s already has %s", link.Name, a.Addr())
			}
			waiting = waiting || a.Tentative()
			if slaac > 0 && a.Flags&(unix.IFA_F_PERMANENT|unix.IFA_F_TEMPORARY) == 0 {
				learned = append(learned, a.Prefix)
			}
		}
		return !waiting && (len(learned) > 0 || time.Since(start) >= slaac), err
	})
	if errors.Is(err, pace.ErrExpired) {
		err = fmt.Errorf("the IPv6 addresses of %s stay tentative; check that its link has a carrier", link.Name)
	}
	return learned, err
}

// Link returns the link that has this name now, or nil.
func (n *Netns) Link(name string) (*model.Link, error) {
	return query(n, func(s *rtnl.Socket) (*model.Link, error) { return s.LinkNamed(name) })
}

// Links returns the links that the namespace has now.
func (n *Netns) Links() ([]model.Link, error) { return query(n, (*rtnl.Socket).Links) }

// AddVeth makes a pair whose peer is in the namespace.
func (n *Netns) AddVeth(pair rtnl.Veth) error { return rtnl.AddVeth(pair, n.fd()) }

// Configure runs f inside the namespace, where sysctls are the container's.
func (n *Netns) Configure(f func(*rtnl.Socket) error) error {
	socket, err := n.inside()
	if err != nil {
		return err
	}
	return n.Do(func() error { return f(socket) })
}
