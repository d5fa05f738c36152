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

// builtinVeth is an interface that the builtin driver is making: a veth pair whose other end is on the
// host. That end is a bridge's port (builtin_bridge.go), or is routed (builtin_routed.go).
type builtinVeth struct {
	*model.BuiltinVeth
	iface model.Interface
	netns *sandbox.Netns
}

// add makes the interface. If it fails, its caller removes the link and the leases.
func (v *builtinVeth) add(ctx context.Context, containerID string) (*current.Result, error) {
	dns, err := v.dns()
	if err != nil {
		return nil, err
	}
	grants, err := v.allocate(ctx, containerID)
	if err != nil {
		return nil, err
	}
	res := &current.Result{CNIVersion: current.ImplementedSpecVersion, Routes: v.routes(grants), DNS: dns}
	connect := v.connectToBridge
	if v.Bridge == "" {
		connect = v.connectRouted
	}
	res.Interfaces, err = connect(ctx, grants, res.Routes)
	if err != nil {
		return nil, err
	}
	res.IPs = ipConfigs(grants, len(res.Interfaces)-1)
	return res, nil
}

// describe returns both ends as a result lists them, with the container's last.
func (v *builtinVeth) describe(outer, inner *model.Link) []*current.Interface {
	return []*current.Interface{{Name: outer.Name, Mac: outer.MAC}, {Name: inner.Name, Mac: inner.MAC, Sandbox: v.netns.Path}}
}

// createPair returns the container's end of a new pair, which is still down, and the name of the host's.
// master is the index of its bridge, or 0. Each end is made where it belongs, since moving a link
// waits for the kernel.
func (v *builtinVeth) createPair(master int) (inner *model.Link, outerName string, err error) {
	pair := rtnl.Veth{Master: master, MTU: v.MTU, PeerName: v.iface.Name, PeerMAC: v.MAC}
	for range 8 {
		// NetworkManager and networkd leave links alone whose name starts like this.
		pair.Name = fmt.Sprintf("veth%08x", rand.Uint32()) //nolint:gosec // it must be unique, not secret
		err = v.netns.AddVeth(pair)
		if !errors.Is(err, unix.EEXIST) {
			break
		}
	}
	if err != nil {
		return nil, "", fmt.Errorf("create the veth pair of %s: %w", v.iface.Name, err)
	}
	inner, err = v.netns.Link(v.iface.Name)
	if inner == nil {
		return nil, "", errors.Join(fmt.Errorf("%s was deleted as soon as it was made", v.iface.Name), err)
	}
	// The host takes no routes from a container. Without IPv6 there is no such setting.
	_ = sysctl.IPv6(pair.Name, "accept_ra").Set("0")
	return inner, pair.Name, err
}

// configure gives the container's end its settings, addresses and routes, and raises it.
// arp_notify is left to the ADD's own announcement, since each one floods every port.
func (v *builtinVeth) configure(inner *model.Link, grants []ipam.Grant, routes []*types.Route) error {
	return v.netns.Configure(func(s *rtnl.Socket) error {
		if err := v.setSysctls(inner, grants); err != nil {
			return err
		}
		var flags rtnl.AddrFlags
		if v.Bridge == "" {
			flags = routedAddrFlags
		}
		for _, grant := range grants {
			if err := s.AddAddr(inner.Index, addrOf(grant), flags); err != nil {
				return fmt.Errorf("give %s the address %s: %w", inner.Name, addrOf(grant), err)
			}
		}
		if err := s.SetUp(inner.Index); err != nil {
			return fmt.Errorf("raise %s: %w", inner.Name, err)
		}
		if v.Bridge == "" {
			if err := routeSubnetsToHost(s, inner, grants); err != nil {
				return err
			}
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

// setSysctls runs inside the container's namespace.
func (v *builtinVeth) setSysctls(inner *model.Link, grants []ipam.Grant) error {
	// Where these two fail there is no IPv6, or it is none of the container's concern.
	if v.iface.IgnoreRouters {
		_ = sysctl.IPv6(inner.Name, "accept_ra").Set("0")
	}
	if len(grants) > 0 {
		_ = sysctl.IPv6(inner.Name, "accept_dad").Set("0")
	}
	if !hasIPv6(grants) {
		return nil
	}
	err := errors.Join(
		sysctl.IPv6("lo", "disable_ipv6").Set("0"),
		sysctl.IPv6(inner.Name, "disable_ipv6").Set("0"),
		sysctl.IPv6(inner.Name, "keep_addr_on_down").Set("1"),
	)
	if err != nil {
		return fmt.Errorf("turn IPv6 on in the container: %w", err)
	}
	return nil
}

func hasIPv6(grants []ipam.Grant) bool {
	return slices.ContainsFunc(grants, func(g ipam.Grant) bool { return g.Addr.Is6() })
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

// awaitRunning returns the host's end once the kernel has taken note of its carrier.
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
