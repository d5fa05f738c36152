package driver

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// bridgePort is an interface that the builtin driver is making: a veth pair with one end on a bridge.
type bridgePort struct {
	*model.BridgePort
	iface model.Interface
	netns *sandbox.Netns
}

// add makes the interface. If it fails, its caller removes the link and the leases.
func (p *bridgePort) add(ctx context.Context, containerID string) (*current.Result, error) {
	dns, err := p.dns()
	if err != nil {
		return nil, err
	}
	bridge, err := p.bridge()
	if err != nil {
		return nil, err
	}
	if err := p.prepareBridge(bridge); err != nil {
		return nil, err
	}
	grants, err := p.allocate(ctx, containerID)
	if err != nil {
		return nil, err
	}
	res := &current.Result{CNIVersion: current.ImplementedSpecVersion, Routes: p.routes(grants), DNS: dns}
	inner, outer, err := p.connect(ctx, bridge, grants, res.Routes)
	// The bridge is read again for two reasons. If it is gone, that explains any error. And if it
	// has no MAC of its own, it may have taken that of the new port.
	bridge, bridgeErr := p.bridge()
	err = errors.Join(bridgeErr, err)
	if err != nil {
		return nil, err
	}
	res.Interfaces = []*current.Interface{
		{Name: bridge.Name, Mac: bridge.MAC}, {Name: outer.Name, Mac: outer.MAC}, {Name: inner.Name, Mac: inner.MAC, Sandbox: p.netns.Path},
	}
	res.IPs = ipConfigs(grants, len(res.Interfaces)-1)
	return res, nil
}

// connect returns both ends of a new veth pair that is ready for traffic.
func (p *bridgePort) connect(
	ctx context.Context, bridge *model.Link, grants []ipam.Grant, routes []*types.Route,
) (inner, outer *model.Link, err error) {
	inner, err = p.createVeth(bridge)
	if err != nil {
		return nil, nil, err
	}
	if err := p.configure(inner, grants, routes); err != nil {
		return nil, nil, err
	}
	if p.Gateway {
		if err := p.becomeGateway(bridge, grants); err != nil {
			return nil, nil, err
		}
	}
	outer, err = awaitRunning(ctx, inner.Parent)
	return inner, outer, err
}

// createVeth returns the container's end of a new pair, which is still down. Each end
// is made where it belongs, since moving a link waits for the kernel.
func (p *bridgePort) createVeth(bridge *model.Link) (*model.Link, error) {
	pair := rtnl.Veth{Master: bridge.Index, MTU: p.MTU, PeerName: p.iface.Name, PeerMAC: p.MAC}
	var err error
	for range 8 {
		// NetworkManager and networkd leave links alone whose name starts like this.
		pair.Name = fmt.Sprintf("veth%08x", rand.Uint32()) //nolint:gosec // it must be unique, not secret
		err = p.netns.AddVeth(pair)
		if !errors.Is(err, unix.EEXIST) {
			break
		}
	}
	if errors.Is(err, unix.EXFULL) {
		return nil, fmt.Errorf("bridge %s has all the 1,023 ports that Linux allows; put further containers on another", p.Bridge)
	}
	if err != nil {
		return nil, fmt.Errorf("create %s on bridge %s: %w", p.iface.Name, p.Bridge, err)
	}
	inner, err := p.netns.Link(p.iface.Name)
	if inner == nil {
		return nil, errors.Join(fmt.Errorf("%s was deleted as soon as it was made", p.iface.Name), err)
	}
	// The host takes no routes from a container. Without IPv6 there is no such setting.
	_ = sysctl.IPv6(pair.Name, "accept_ra").Set("0")
	if p.Hairpin || p.Isolated {
		err = rtnl.SetBridgePort(inner.Parent, p.Hairpin, p.Isolated)
	}
	return inner, err
}

// configure gives the container's end its settings, addresses and routes, and raises it.
// arp_notify is left to the ADD's own announcement, since each one floods every port.
func (p *bridgePort) configure(inner *model.Link, grants []ipam.Grant, routes []*types.Route) error {
	ipv6 := slices.ContainsFunc(grants, func(g ipam.Grant) bool { return g.Addr.Is6() })
	return p.netns.Configure(func(s *rtnl.Socket) error {
		// Where these fail there is no IPv6, or it is none of the container's concern.
		if p.iface.IgnoreRouters {
			_ = sysctl.IPv6(inner.Name, "accept_ra").Set("0")
		}
		if len(grants) > 0 {
			_ = sysctl.IPv6(inner.Name, "accept_dad").Set("0")
		}
		if ipv6 {
			err := errors.Join(sysctl.IPv6("lo", "disable_ipv6").Set("0"), sysctl.IPv6(inner.Name, "disable_ipv6").Set("0"),
				sysctl.IPv6(inner.Name, "keep_addr_on_down").Set("1"))
			if err != nil {
				return fmt.Errorf("turn IPv6 on in the container: %w", err)
			}
		}
		for _, grant := range grants {
			if err := s.AddAddr(inner.Index, addrOf(grant)); err != nil {
				return fmt.Errorf("give %s the address %s: %w", inner.Name, addrOf(grant), err)
			}
		}
		if err := s.SetUp(inner.Index); err != nil {
			return fmt.Errorf("raise %s: %w", inner.Name, err)
		}
		for _, route := range routes {
			if err := s.PrependRoute(kernelRoute(route, inner, grants)); err != nil {
				return config.Faultf("ipam.routes", "cannot add the route to %s: %v", &route.Dst, err).
					Fixf("list each route once, with a gateway in the container's subnet")
			}
		}
		return nil
	})
}

// kernelRoute converts a route, which leads through the first gateway of its family unless it names another.
// As under the stock plugin, mtu and advmss reach only the result.
func kernelRoute(r *types.Route, inner *model.Link, grants []ipam.Grant) rtnl.Route {
	route := rtnl.Route{Link: inner.Index, Metric: r.Priority}
	route.Dst, _ = netipx.FromStdIPNet(&r.Dst) // the configuration has been validated
	route.Gateway, _ = netipx.FromStdIP(r.GW)
	sameFamily := slices.IndexFunc(grants, func(g ipam.Grant) bool { return g.Addr.Is4() == route.Dst.Addr().Is4() })
	if r.GW == nil && sameFamily >= 0 {
		route.Gateway = grants[sameFamily].Range.Gateway
	}
	if r.Table != nil {
		route.Table = *r.Table
	}
	if r.Scope != nil {
		route.Scope = *r.Scope
	}
	return route
}

// awaitRunning returns the host's end once the kernel has told the bridge of its carrier.
func awaitRunning(ctx context.Context, index int) (outer *model.Link, err error) {
	err = pace.Poll(ctx, 3*time.Second, func() (done bool, err error) {
		outer, err = rtnl.Host.LinkAt(index)
		return outer == nil || outer.Running, err
	})
	if err == nil && outer == nil {
		err = errors.New("it was deleted")
	}
	if err != nil {
		return nil, fmt.Errorf("the host's end of the veth pair does not come up: %w", err)
	}
	return outer, nil
}
