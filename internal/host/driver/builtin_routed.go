package driver

import (
	"context"
	"errors"
	"fmt"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
)

// routedAddrFlags are for the container's addresses. Its subnet is not on the link, and an IPv6 address
// must be usable at once to be a route's source.
const routedAddrFlags = unix.IFA_F_NOPREFIXROUTE | unix.IFA_F_NODAD

// connectRouted makes the pair as the stock ptp plugin does, and returns the result's interfaces.
func (v *builtinVeth) connectRouted(ctx context.Context, grants []ipam.Grant, routes []*types.Route) ([]*current.Interface, error) {
	inner, outerName, err := v.createPair(0)
	if err != nil {
		return nil, err
	}
	if hasIPv6(grants) {
		// The link has no carrier yet. Without duplicate detection its addresses work as soon as it has.
		err := errors.Join(sysctl.IPv6(outerName, "accept_dad").Set("0"), sysctl.IPv6(outerName, "disable_ipv6").Set("0"))
		if err != nil {
			return nil, fmt.Errorf("turn IPv6 on for %s: %w", outerName, err)
		}
	}
	if v.Localnet {
		if err := sysctl.IPv4(outerName, "route_localnet").Set("1"); err != nil {
			return nil, err
		}
	}
	if err := v.configure(inner, grants, routes); err != nil {
		return nil, err
	}
	outer, err := awaitRunning(ctx, inner.Parent)
	if err != nil {
		return nil, err
	}
	return v.describe(outer, inner), routeToContainer(outer, grants)
}

// routeSubnetsToHost runs inside the container. Its only neighbour is the gateway, so the rest of its
// subnet lies behind that too.
func routeSubnetsToHost(s *rtnl.Socket, inner *model.Link, grants []ipam.Grant) error {
	for _, grant := range grants {
		gateway := grant.Range.Gateway
		for _, route := range []rtnl.Route{
			{Dst: model.HostPrefix(gateway), Link: inner.Index, Src: grant.Addr, Scope: unix.RT_SCOPE_LINK},
			{Dst: grant.Range.Subnet, Link: inner.Index, Src: grant.Addr, Gateway: gateway},
		} {
			// Two addresses may share a subnet.
			if err := s.PrependRoute(route); err != nil && !errors.Is(err, unix.EEXIST) {
				return fmt.Errorf("give %s a route to %s: %w", inner.Name, route.Dst, err)
			}
		}
	}
	return nil
}

// routeToContainer gives the host's end the gateways, and the host a route to each address.
func routeToContainer(outer *model.Link, grants []ipam.Grant) error {
	host, err := rtnl.HostSocket()
	if err != nil {
		return err
	}
	for _, grant := range grants {
		gateway := model.HostPrefix(grant.Range.Gateway)
		if err := host.AddAddr(outer.Index, gateway, unix.IFA_F_NODAD); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("give %s the address %s: %w", outer.Name, gateway, err)
		}
		route := rtnl.Route{Dst: model.HostPrefix(grant.Addr), Link: outer.Index, Scope: unix.RT_SCOPE_HOST}
		if err := host.PrependRoute(route); err != nil {
			return fmt.Errorf("add the route to %s through %s: %w", grant.Addr, outer.Name, err)
		}
	}
	return nil
}
