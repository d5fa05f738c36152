package services

import (
	"reflect"

	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Config is what the operator has configured on this host. There is one resolver and one address for each
// service, so all networks with the key share their settings.
type Config struct {
	Settings
	Networks []conflist.Configured
}

// FindConfig returns nil if no network has the key. faults has, by path, what is wrong with each file that may have it.
func FindConfig(files []*conflist.File, where conflist.Locations) (found *Config, faults map[string]error) {
	networks, faults := where.Configuration(files).NetworksWith(Key, func(n *config.Network) bool { return SettingsOf(n) != nil })
	if len(networks) == 0 {
		return nil, faults
	}
	found = &Config{Settings: *SettingsOf(networks[0].Network), Networks: networks}
	for _, n := range networks[1:] {
		if !reflect.DeepEqual(*SettingsOf(n.Network), found.Settings) {
			faults[n.File] = config.Faultf(Key, "differs between %s and %s, whose value holds", n.File, networks[0].File).
				Fixf("give every network of this host the same value")
		}
	}
	return found, faults
}
