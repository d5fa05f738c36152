package member

import (
	"math/rand/v2"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// NomadConfigs implements local.Source, with the way to Nomad of each cluster network.
func (Feature) NomadConfigs(files []*conflist.File, where conflist.Locations) (configs []nomad.Config) {
	networks, _ := cluster.FindNetworks(files, where) // The agent and doctor report the faulty ones.
	for _, n := range networks {
		configs = append(configs, nomadConfig(cluster.SettingsOf(n.Network)))
	}
	return configs
}

func nomadConfig(c *cluster.Settings) nomad.Config { return nomad.ConfigOf(cluster.Key, c.Nomad) }

// connect reads the token and the certificates.
func connect(c *cluster.Settings) (*nomad.Client, error) {
	api := nomadConfig(c)
	if err := api.CheckAddress(); err != nil {
		return nil, err
	}
	return nomad.New(api)
}

// Registry returns a network's variables. Without a client, it can make no request.
func Registry(client *nomad.Client, n *config.Network) registry.Registry {
	r := registry.Registry{
		Network: n.Name, Cluster: cluster.SettingsOf(n).Cluster, Readers: 4,
		Rand: rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64())), //nolint:gosec // this only parts rivals
	}
	if client != nil {
		r.Store = client
		r.AnyServer = client.AnyServer()
	}
	return r
}

// storedMesh returns the ledger's mesh, which is nil if the node is no member. Beside an
// error it may be Incomplete.
func storedMesh(store ledger.Store, network string) (*topology.Mesh, error) {
	membership, err := cluster.FilesIn(store).Membership(network)
	if membership == nil {
		return nil, err
	}
	peers, err := cluster.FilesIn(store).Peers(network)
	return &topology.Mesh{Membership: *membership, Peers: peers, Incomplete: err != nil}, err
}

// openDirectory returns a directory that need not read again what the ledger has. stored may be nil.
// A peer whose list of containers is missing counts as not read.
func openDirectory(store ledger.Store, r registry.Registry, stored *topology.Mesh) *registry.Directory {
	if stored == nil {
		return registry.Open(r, nil)
	}
	files := cluster.FilesIn(store)
	seen := files.Seen(r.Network)
	known := []registry.Known{{Node: stored.Self}}
	for _, peer := range stored.Peers {
		k := registry.Known{Node: peer}
		list, _ := files.ListOf(r.Network, peer)
		if list != nil {
			k.List = *list
		}
		if len(peer.Subnets) > 0 && (list != nil || !peer.HasList()) {
			k.Index = seen[peer.Subnets[0]]
		}
		known = append(known, k)
	}
	return registry.Open(r, known)
}
