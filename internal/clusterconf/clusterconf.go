// Package clusterconf finds the cluster networks that this node is configured for.
package clusterconf

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/conflist"
	"nomad-bridge-cni/internal/dropin"
	"nomad-bridge-cni/internal/nomadconfig"
)

// Network is one of them.
type Network struct {
	*config.Network
	// File is its conflist, or the drop-in's settings.
	File string
}

// BuiltIn reports whether this is Nomad's own network, served by the drop-in.
func (n Network) BuiltIn() bool { return n.File == dropin.SettingsFile }

// Find returns them, and what is wrong with each file that may describe one. nomadConfig
// is the Nomad agent's configuration.
func Find(files []*conflist.File, nomadConfig string) (networks []Network, faults map[string]error) {
	faults = map[string]error{}
	for _, f := range files {
		switch {
		case f.InForce() && f.Network != nil && f.Network.Cluster != nil:
			networks = append(networks, Network{f.Network, f.Path})
		case !f.InForce() && (len(f.Plugins) == 0 || (f.Own() >= 0 && f.Plugins[f.Own()].Has("cluster"))):
			faults[f.Path] = f.Explain(f.Faults[0])
		}
	}
	settings := dropin.ReadSettings()
	err := settings.Err
	if settings.Cluster != nil {
		var n *config.Network
		if n, err = builtIn(settings, nomadConfig); err == nil {
			networks = append(networks, Network{n, dropin.SettingsFile})
		} else {
			err = fmt.Errorf("%s: with Nomad's configuration in %s: %w", dropin.SettingsFile, nomadConfig, err)
		}
	}
	if err != nil {
		faults[dropin.SettingsFile] = err
	}
	return networks, faults
}

// builtIn describes Nomad's own network as the drop-in will see it.
func builtIn(settings dropin.Settings, nomadConfig string) (*config.Network, error) {
	var subnets []netip.Prefix
	for key, fallback := range map[string]string{"bridge_network_subnet": conflist.NomadSubnet, "bridge_network_subnet_ipv6": ""} {
		if text := cmp.Or(nomadconfig.Setting(nomadConfig, key), fallback); text != "" {
			subnet, err := netip.ParsePrefix(text)
			if err != nil {
				return nil, fmt.Errorf("%s: %.60q is not a subnet; write it like 10.64.1.0/24", key, text)
			}
			subnets = append(subnets, subnet)
		}
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	stock, err := conflist.Nomad(cmp.Or(nomadconfig.Setting(nomadConfig, "bridge_network_name"), conflist.NomadBridge), subnets)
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
