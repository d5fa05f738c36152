package cli

import (
	"cmp"
	"net/netip"

	"github.com/spf13/pflag"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// nomadBridgeFlags are init's flags for Nomad's built-in network.
type nomadBridgeFlags struct {
	wanted                *bool
	name, subnet, subnet6 bridgeFlag
}

// bridgeFlag is a flag that overrides a key of Nomad's client block.
type bridgeFlag struct {
	*pflag.Flag
	key string
}

func addNomadBridgeFlags(set *pflag.FlagSet) nomadBridgeFlags {
	add := func(name, key, usage string) bridgeFlag {
		set.String(name, "", usage+" (default the client's "+key+")")
		return bridgeFlag{set.Lookup(name), key}
	}
	return nomadBridgeFlags{
		wanted:  set.Bool("nomad-bridge", false, `also prepare Nomad's built-in network, for mode = "bridge"`),
		name:    add("nomad-bridge-name", "bridge_network_name", "the `NAME` of its bridge"),
		subnet:  add("nomad-bridge-subnet", "bridge_network_subnet", "its IPv4 `SUBNET`"),
		subnet6: add("nomad-bridge-subnet-ipv6", "bridge_network_subnet_ipv6", "its IPv6 `SUBNET`"),
	}
}

// or returns the flag's value if it was given, and otherwise the client's setting.
func (f bridgeFlag) or(setting string) string {
	if f.Changed {
		return f.Value.String()
	}
	return setting
}

// source names the place in which the operator can correct the value.
func (f bridgeFlag) source() string {
	if f.Changed {
		return "--" + f.Name
	}
	return "Nomad's " + f.key
}

// network returns nil unless the built-in network is wanted.
func (f nomadBridgeFlags) network(where conflist.Locations) (*config.Network, error) {
	wanted := *f.wanted || f.name.Changed || f.subnet.Changed || f.subnet6.Changed
	if !wanted {
		return nil, nil
	}
	for _, flag := range []bridgeFlag{f.name, f.subnet, f.subnet6} {
		err := where.RequireNomad(flag.key)
		if err != nil && !flag.Changed {
			return nil, command.Usagef("%w; correct that, or give --%s", err, flag.Name)
		}
	}
	name := f.name.or(cmp.Or(where.Nomad.BridgeName, conflist.NomadBridge))
	if !config.IsLinkName(name) {
		const fix = "use up to 15 letters, digits, dots, dashes and underscores"
		return nil, command.Usagef("%s: %q is not an interface name; %s", f.name.source(), name, fix)
	}
	subnets, err := f.subnets(where)
	if err != nil {
		return nil, err
	}
	cfg, err := conflist.Nomad(name, subnets)
	if err != nil {
		fault := config.FaultOf(err)
		fault.Field = f.subnet.source() // in place of a key that the operator never wrote
		return nil, command.Usage(fault)
	}
	return cfg, nil
}

func (f nomadBridgeFlags) subnets(where conflist.Locations) ([]netip.Prefix, error) {
	text := f.subnet.or(cmp.Or(where.Nomad.BridgeSubnet, conflist.NomadSubnet))
	subnet, err := netip.ParsePrefix(text)
	if err != nil || !subnet.Addr().Is4() {
		return nil, command.Usagef("%s: %q is not an IPv4 subnet; write it like %s", f.subnet.source(), text, conflist.NomadSubnet)
	}
	text = f.subnet6.or(where.Nomad.BridgeSubnetIPv6)
	if text == "" {
		return []netip.Prefix{subnet}, nil
	}
	subnet6, err := netip.ParsePrefix(text)
	if err != nil || !subnet6.Addr().Is6() {
		return nil, command.Usagef("%s: %q is not an IPv6 subnet; write it like fd00:a110:c8::/80", f.subnet6.source(), text)
	}
	return []netip.Prefix{subnet, subnet6}, nil
}
