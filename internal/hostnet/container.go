package hostnet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

const (
	loopbackIndex = 1
	pollInterval  = 5 * time.Millisecond
	// dadTimeout covers duplicate address detection at the kernel's defaults.
	dadTimeout = 5 * time.Second
)

// LoopbackUp raises lo in the namespace.
func (n *Netns) LoopbackUp() error {
	header := linkHeader(loopbackIndex)
	header.Flags, header.Change = unix.IFF_UP, unix.IFF_UP
	return n.do(func() error {
		req := nl.NewNetlinkRequest(unix.RTM_NEWLINK, unix.NLM_F_ACK)
		req.AddData(header)
		_, err := req.Execute(unix.NETLINK_ROUTE, 0)
		return err
	})
}

// LoopbackAddrs returns the addresses of lo in the namespace.
func (n *Netns) LoopbackAddrs() ([]netip.Prefix, error) {
	addrs, err := n.NSID.addresses(loopbackIndex)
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
	acceptRA := LinkSysctl6("default", "accept_ra")
	var before string
	err = n.do(func() error {
		if before, _ = acceptRA.Get(); before == "" {
			return nil // no IPv6 at all
		}
		return acceptRA.Set("0")
	})
	return func() error {
		if before == "" {
			return nil
		}
		return n.do(func() error { return acceptRA.Set(before) })
	}, err
}

// Announce tells the link's neighbours its addresses, so that they forget the
// previous owner's MAC. The kernel does that when a link comes up, but a veth's
// bridge port is not forwarding yet. Setting the same MAC makes it repeat.
func (n *Netns) Announce(link LinkID, ipv6 bool) error {
	mac, err := net.ParseMAC(link.MAC)
	if err != nil {
		return err
	}
	return n.do(func() error {
		err := LinkSysctl4(link.Name, "arp_notify").Set("1")
		if ipv6 {
			err = errors.Join(err, LinkSysctl6(link.Name, "ndisc_notify").Set("1"))
		}
		return errors.Join(err, netlink.LinkSetHardwareAddr(device(link.Index), mac))
	})
}

// RouteVia adds a host route in the namespace to each destination, through the
// gateway of its family.
func (n *Netns) RouteVia(link LinkID, destinations, gateways []netip.Addr) error {
	return n.do(func() error {
		for _, gateway := range gateways {
			for _, dst := range destinations {
				if dst.Is4() != gateway.Is4() {
					continue
				}
				err := netlink.RouteReplace(&netlink.Route{
					LinkIndex: link.Index, Dst: hostNet(dst), Gw: gateway.AsSlice(), Flags: unix.RTNH_F_ONLINK,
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
func (n *Netns) Routes() (table Table, err error) {
	err = n.do(func() (err error) {
		table, err = routes(unix.AF_UNSPEC)
		return err
	})
	return table, err
}

// SettleIPv6 waits up to slaac for an address from a router advertisement, and
// then until the link's IPv6 addresses can be used. It returns the autoconfigured
// ones, if slaac is not zero.
func (n *Netns) SettleIPv6(ctx context.Context, link *Link, slaac time.Duration) (learned []netip.Prefix, err error) {
	start := time.Now()
	err = poll(ctx, slaac+dadTimeout, func() (bool, error) {
		addrs, err := n.NSID.addresses(link.Index)
		learned = nil
		waiting := false
		for _, a := range addrs {
			if a.Addr().Is4() || a.Addr().IsLinkLocalUnicast() {
				continue
			}
			if a.flags&unix.IFA_F_DADFAILED != 0 {
				return false, fmt.Errorf("another machine on the link of %s already has %s", link.Name, a.Addr())
			}
			waiting = waiting || a.tentative()
			if slaac > 0 && a.flags&(unix.IFA_F_PERMANENT|unix.IFA_F_TEMPORARY) == 0 {
				learned = append(learned, a.Prefix)
			}
		}
		return !waiting && (len(learned) > 0 || time.Since(start) >= slaac), err
	})
	if errors.Is(err, errExpired) {
		err = fmt.Errorf("the IPv6 addresses of %s stay tentative; check that its link has a carrier", link.Name)
	}
	return learned, err
}

// AwaitLinkLocal waits briefly until a host link can solicit IPv6 neighbours for
// forwarded packets, which takes a link-local address. The kernel assigns it up
// to a second after a bridge gains its first port.
func AwaitLinkLocal(ctx context.Context, name string) error {
	err := poll(ctx, 3*time.Second, func() (bool, error) {
		link, err := here.linkNamed(name)
		if link == nil {
			return true, err
		}
		addrs, err := here.addresses(link.Attrs().Index)
		return slices.ContainsFunc(addrs, func(a address) bool {
			return a.Addr().Is6() && a.Addr().IsLinkLocalUnicast() && !a.tentative()
		}), err
	})
	if errors.Is(err, errExpired) {
		err = fmt.Errorf("%s has no link-local IPv6 address, so forwarded IPv6 cannot reach it", name)
	}
	return err
}

var errExpired = errors.New("wait expired")

func poll(ctx context.Context, limit time.Duration, done func() (bool, error)) error {
	for deadline := time.Now().Add(limit); time.Now().Before(deadline); {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pollInterval):
		}
	}
	return errExpired
}
