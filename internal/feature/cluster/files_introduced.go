package cluster

import (
	"cmp"
	"net/netip"
	"path/filepath"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// The agent keeps the containers that it has last introduced to the other nodes. After a reboot they
// come back with the same addresses, and then need neither the agent nor the servers.

type introducedV1 struct {
	Version int `json:"version"`
	// Jobs has one item for each job, with the addresses of all its containers.
	Jobs []model.Container `json:"jobs"`
}

func (f Files) introducedPath(network string) string {
	return filepath.Join(f.MeshDir(network), "introduced.json")
}

// Introduced returns the job of each address, or nothing if the file cannot be read.
func (f Files) Introduced(network string) map[netip.Addr]model.Job {
	var v introducedV1
	found, _ := readDurable(f.introducedPath(network), &v, func() error { return checkVersion(v.Version) })
	if !found {
		return nil
	}
	return topology.JobsByAddr(v.Jobs)
}

// WasIntroduced reports whether the other nodes were last told that these addresses are this job's.
func (f Files) WasIntroduced(network string, c model.Container) bool {
	jobs := f.Introduced(network)
	return !slices.ContainsFunc(c.Addrs, func(addr netip.Addr) bool {
		job, known := jobs[addr]
		return !known || job != c.Job
	})
}

// PutIntroduced stores the containers once the servers have them, and the node has then read all others.
// Only the agent calls it.
func (f Files) PutIntroduced(network string, containers []model.Container) error {
	return ledger.WriteDurable(f.introducedPath(network), config.Marshal(introducedV1{formatVersion, containers}))
}

// Retract must succeed before the servers are sent these containers. It deletes the file if they give
// one of its addresses to another job, which needs no free space.
func (f Files) Retract(network string, containers []model.Container) error {
	introduced := f.Introduced(network)
	for addr, job := range topology.JobsByAddr(containers) {
		if earlier, known := introduced[addr]; known && earlier != job {
			removeErr := ledger.Store{Dir: f.dir}.Remove(f.introducedPath(network))
			return cmp.Or(removeErr, ledger.SyncPath(f.MeshDir(network)))
		}
	}
	return nil
}
