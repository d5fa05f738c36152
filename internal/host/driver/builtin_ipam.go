package driver

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/linux/resolvconf"
	"nomad-bridge-cni/internal/linux/textfile"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// allocate leases the container's addresses.
func (v *builtinVeth) allocate(ctx context.Context, containerID string) ([]ipam.Grant, error) {
	if v.iface.LeaseDir == "" {
		return nil, nil
	}
	owner := ipam.Owner{ContainerID: containerID, IfName: v.iface.Name}
	grants, err := ipam.Dir(v.iface.LeaseDir).Allocate(ctx, owner, v.RangeSets, v.Addrs)
	if errors.Is(err, ErrPoolFull) || errors.Is(err, ErrNotAvailable) {
		return nil, cnierr.NoAddress.Wrap(err)
	}
	return grants, cnierr.IO.Wrap(err)
}

// routes returns the configured routes, and the default routes that are still due.
func (v *builtinVeth) routes(grants []ipam.Grant) []*types.Route {
	routes := slices.Clone(v.Routes)
	for _, grant := range grants {
		everywhere := model.IPNet(netip.PrefixFrom(model.FamilyOf(grant.Addr).Unspecified(), 0))
		isDefault := func(r *types.Route) bool { return r.GW != nil && r.Dst.String() == everywhere.String() }
		if v.DefaultRoute && !slices.ContainsFunc(routes, isDefault) {
			routes = append(routes, &types.Route{Dst: *everywhere, GW: grant.Range.Gateway.AsSlice()})
		}
	}
	return routes
}

// ipConfigs describes the grants as addresses of a result's interface at an index.
func ipConfigs(grants []ipam.Grant, at int) (ips []*current.IPConfig) {
	for _, grant := range grants {
		address := model.IPNet(addrOf(grant))
		ips = append(ips, &current.IPConfig{Interface: new(at), Address: *address, Gateway: grant.Range.Gateway.AsSlice()})
	}
	return ips
}

func addrOf(g ipam.Grant) netip.Prefix { return netip.PrefixFrom(g.Addr, g.Range.Subnet.Bits()) }

// dns returns the entry's settings, or else those in its resolvConf.
func (v *builtinVeth) dns() (dns types.DNS, err error) {
	if v.ResolvConf != "" {
		text, err := textfile.Read(v.ResolvConf)
		if err != nil {
			return dns, config.Faultf("ipam.resolvConf", "%v", err).Fixf("name a file like /etc/resolv.conf, or remove the key")
		}
		dns = resolvconf.Parse(string(text))
	}
	if v.DNS != nil {
		dns = *v.DNS
	}
	return dns, nil
}
