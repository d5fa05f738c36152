package conflist

import (
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/model"
)

// Leased returns the networks whose leases may be on the host without a record:
// those of the conflists, and Nomad's built-in one. Only their names and lease
// directories are filled in.
func Leased(files []*File) []model.Network {
	network := func(name string, dirs []ipam.Dir) model.Network {
		n := model.Network{Name: name}
		for _, dir := range dirs {
			n.Pools = append(n.Pools, model.Pool{Dir: string(dir)})
		}
		return n
	}
	networks := []model.Network{network(NomadNetwork, NomadLeaseDirs())}
	for _, f := range files {
		networks = append(networks, network(f.Name, f.LeaseDirs()))
	}
	return networks
}
