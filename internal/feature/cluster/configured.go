package cluster

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/dropin"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// ConfiguredNetwork is one of them.
type ConfiguredNetwork struct {
	*config.Network
	// File is its conflist, or the drop-in's settings.
	File string
}

// BuiltIn reports whether this is Nomad's own network, served by the drop-in.
func (n ConfiguredNetwork) BuiltIn() bool { return n.File == dropin.SettingsFile }

// FindNetworks returns them, and what is wrong with each file that may describe one.
func FindNetworks(files []*conflist.File, where conflist.Locations) (networks []ConfiguredNetwork, faults map[string]error) {
	faults = map[string]error{}
	for _, f := range files {
		switch {
		case f.InForce() && f.Network != nil && f.Network.Cluster != nil:
			networks = append(networks, ConfiguredNetwork{f.Network, f.Path})
		case !f.InForce() && (len(f.Plugins) == 0 || (f.Own() >= 0 && f.Plugins[f.Own()].Has("cluster"))):
			faults[f.Path] = f.Explain(f.Faults[0])
		}
	}
	settings := dropin.ReadSettings()
	err := settings.Err
	if settings.Cluster != nil {
		var n *config.Network
		if n, err = builtIn(settings, where); err == nil {
			networks = append(networks, ConfiguredNetwork{n, dropin.SettingsFile})
		} else {
			err = fmt.Errorf("%s: with Nomad's configuration in %s: %w", dropin.SettingsFile, strings.Join(where.NomadPaths, " and "), err)
		}
	}
	if err != nil {
		faults[dropin.SettingsFile] = err
	}
	return networks, faults
}

// builtIn describes Nomad's own network as the drop-in will see it.
func builtIn(settings dropin.Settings, where conflist.Locations) (*config.Network, error) {
	// With a guessed subnet the node would give up the one that its containers use.
	err := where.RequireNomad("bridge_network_subnet")
	if err != nil {
		return nil, err
	}
	var subnets []netip.Prefix
	for key, text := range map[string]string{
		"bridge_network_subnet":      cmp.Or(where.Nomad.BridgeSubnet, conflist.NomadSubnet),
		"bridge_network_subnet_ipv6": where.Nomad.BridgeSubnetIPv6,
	} {
		if text != "" {
			subnet, err := netip.ParsePrefix(text)
			if err != nil {
				return nil, fmt.Errorf("%s: %.60q is not a subnet; write it like 10.64.1.0/24", key, text)
			}
			subnets = append(subnets, subnet)
		}
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	stock, err := conflist.Nomad(cmp.Or(where.Nomad.BridgeName, conflist.NomadBridge), subnets)
	if err != nil {
		return nil, err
	}
	var entries []config.Object
	for _, d := range stock.Delegates {
		d.Entry.Delete("mtu") // the stock plugin's, which leaves no room for a tunnel
		entries = append(entries, d.Entry)
	}
	o := maps.Clone(settings.Keys)
	config.Set(o, "name", stock.Name)
	config.Set(o, "cniVersion", stock.CNIVersion)
	config.Set(o, "delegates", entries)
	return config.FromObject(o)
}
