package cluster

import (
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// FindNetworks returns the cluster networks that this node is configured for. faults has, by
// path, what is wrong with each file that may describe one.
func FindNetworks(files []*conflist.File, where conflist.Locations) (networks []conflist.Configured, faults map[string]error) {
	return where.Configuration(files).NetworksWith("cluster", func(n *config.Network) bool { return SettingsOf(n) != nil })
}
