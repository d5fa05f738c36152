package metrics

import (
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/metric"
)

// clusterFamilies takes the networks that are configured or in force.
func clusterFamilies(networks []model.Network, meshes []model.Mesh) []*metric.Family {
	joined := metric.NewGauge("cluster_joined", "Whether this node has its subnets in a cluster network.")
	peers := metric.NewGauge("cluster_peers", "Other nodes of a cluster network, by the path to their first subnet.")
	problems := metric.NewGauge("cluster_problems", "What the agent reports about a cluster network.")
	names := map[string]bool{}
	for _, n := range networks {
		if n.Spans != nil {
			names[n.Name] = true
			joined.Add(0, "network", n.Name)
		}
	}
	for _, m := range meshes {
		names[m.Network] = true
		joined.Add(1, "network", m.Network)
		for _, peer := range m.Peers {
			peers.Add(1, "network", m.Network, "path", string(m.PathTo(peer, model.FamilyOf(peer.Subnets[0].Addr()))))
		}
	}
	for name := range names {
		for _, path := range []model.Path{model.Direct, model.VXLAN, model.NoPath} {
			peers.Add(0, "network", name, "path", string(path))
		}
		status, _ := cluster.ReadStatus(name) // doctor reports a damaged one
		if status == nil || !duty.AgentRuns() {
			continue
		}
		for _, kind := range cluster.ProblemKinds {
			problems.Add(0, "network", name, "kind", string(kind))
		}
		for _, p := range status.Problems {
			problems.Add(1, "network", name, "kind", string(p.Kind))
		}
	}
	if len(names) == 0 {
		return nil
	}
	return []*metric.Family{joined, peers, problems}
}
