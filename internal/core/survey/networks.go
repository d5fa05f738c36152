package survey

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Network is a conflist with the host's facts filled in. A stock one is described
// as if it had been migrated.
type Network struct {
	*plan.Plan
	File   *conflist.File
	Config *config.Network
	Stock  bool
}

func (x *Survey) findNetworks(ctx context.Context) {
	if cfg := x.findBuiltIn(); cfg != nil {
		x.BuiltIn = new(x.Host.Plan(ctx, cfg, config.Call{}).Network)
	}
	for _, file := range x.Files {
		if !file.InForce() {
			continue
		}
		n := Network{File: file, Config: file.Network, Stock: file.Network == nil}
		if n.Stock {
			n.Config, _ = file.Wrapped() // The check of the conflists reports a fault.
		}
		if n.Config != nil {
			n.Plan = x.Host.Plan(ctx, n.Config, config.Call{})
			x.Networks = append(x.Networks, n)
		}
	}
}

// Locate returns the place of a field of n.Config in the file, such as "delegates[1].mtu".
func (n Network) Locate(field string) conflist.Position {
	if !n.Stock {
		return n.File.Locate(n.File.Field(n.File.Own()) + "." + field)
	}
	var index int
	_, _ = fmt.Sscanf(field, "delegates[%d]", &index) // Any other field is put on the first entry.
	_, rest, _ := strings.Cut(field, "]")
	return n.File.Locate(n.File.Field(index) + rest)
}

// Descriptions returns every network that is configured or in force, the
// conflists' first.
func (x *Survey) Descriptions() []model.Network {
	if x.described != nil {
		return x.described
	}
	var all []model.Network
	for _, n := range x.Networks {
		all = append(all, n.Network)
	}
	for _, n := range x.Seen.InForce() {
		if !slices.ContainsFunc(all, func(o model.Network) bool { return o.Name == n.Name && o.Revision() == n.Revision() }) {
			all = append(all, n)
		}
	}
	if x.BuiltIn != nil {
		all = append(all, *x.BuiltIn)
	}
	x.described = all
	return all
}

// SubnetOf returns the subnet around addr if it holds only containers. Otherwise it returns
// just addr, since a fix must not open a whole LAN.
func (x *Survey) SubnetOf(addr netip.Addr) netip.Prefix {
	for _, n := range x.Descriptions() {
		for _, pool := range n.Pools {
			for _, r := range pool.Ranges {
				if pool.Routed && r.Subnet.Contains(addr) {
					return r.Subnet
				}
			}
		}
	}
	return model.HostPrefix(addr)
}

// IsBuiltIn reports whether a name is that of Nomad's own network, and of no conflist.
func (x *Survey) IsBuiltIn(network string) bool {
	hasConflist := slices.ContainsFunc(x.Files, func(f *conflist.File) bool { return f.Name == network })
	return network == conflist.NomadNetwork && !hasConflist
}

// findBuiltIn describes Nomad's built-in network, which has no conflist, by the
// bridge that its stock containers are on.
func (x *Survey) findBuiltIn() *config.Network {
	for _, c := range x.Containers {
		if c.Record != nil || !x.IsBuiltIn(c.Network) || len(c.Addrs) == 0 {
			continue
		}
		bridge := x.LinkTo(c.Addrs[0])
		if bridge == nil || bridge.Kind != "bridge" {
			continue
		}
		own, _ := rtnl.Host.UsableAddrs(bridge.Index) // Without them, the network cannot be described.
		var subnets []netip.Prefix
		for _, gateway := range own {
			if slices.ContainsFunc(c.Addrs, gateway.Contains) {
				subnets = append(subnets, gateway.Masked())
			}
		}
		if cfg, err := conflist.Nomad(bridge.Name, subnets); err == nil {
			return cfg
		}
	}
	return nil
}
