package dropin

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

var _ conflist.Provider = Feature{}

// ReadSettings tells the commands and the agent of the networks that the drop-in configures.
func (Feature) ReadSettings(schema config.Schema) conflist.Settings {
	s := loadSettings(schema)
	return conflist.Settings{
		File:   settingsFile,
		Keys:   s.parsed,
		Err:    s.err,
		Absent: s.absent,
		Serves: servedByDropIn,
		BuiltIn: func(where conflist.Locations) (*config.Network, error) {
			n, err := describeBuiltIn(s.keys, where)
			if err != nil {
				paths := strings.Join(where.NomadPaths, " and ")
				return nil, fmt.Errorf("%s: with Nomad's configuration in %s: %w", settingsFile, paths, err)
			}
			return n, nil
		},
	}
}

// describeBuiltIn returns Nomad's own network as the drop-in will see it under those keys.
func describeBuiltIn(keys config.Object, where conflist.Locations) (*config.Network, error) {
	subnets, err := builtInSubnets(where)
	if err != nil {
		return nil, err
	}
	stock, err := conflist.Nomad(cmp.Or(where.Nomad.BridgeName, conflist.NomadBridge), subnets)
	if err != nil {
		return nil, err
	}
	var delegates entries
	for _, d := range stock.Delegates {
		d.Entry.Delete("mtu") // The stock plugin's MTU would leave no room for a tunnel.
		delegates = append(delegates, d.Entry)
	}
	own := maps.Clone(keys)
	config.Set(own, "name", stock.Name)
	config.Set(own, "cniVersion", stock.CNIVersion)
	config.Set(own, "delegates", delegates)
	return where.Schema.FromObject(own)
}

// builtInSubnets returns the subnets that Nomad's configuration gives its network, IPv4 first.
func builtInSubnets(where conflist.Locations) ([]netip.Prefix, error) {
	// With a guessed subnet the node would give up the one that its containers use.
	if err := where.RequireNomad("bridge_network_subnet"); err != nil {
		return nil, err
	}
	var subnets []netip.Prefix
	for _, setting := range []struct{ key, text string }{
		{"bridge_network_subnet", cmp.Or(where.Nomad.BridgeSubnet, conflist.NomadSubnet)},
		{"bridge_network_subnet_ipv6", where.Nomad.BridgeSubnetIPv6},
	} {
		if setting.text == "" {
			continue
		}
		subnet, err := netip.ParsePrefix(setting.text)
		if err != nil {
			return nil, fmt.Errorf("%s: %.60q is not a subnet; write it like 10.64.1.0/24", setting.key, setting.text)
		}
		subnets = append(subnets, subnet)
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return subnets, nil
}
