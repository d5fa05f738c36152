package cluster

import (
	"context"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/metrics"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
)

// Metrics measures this node's place in each cluster network. It returns none if there is no such network.
func (Feature) Metrics(_ context.Context, _ *reconcile.Host, seen *heal.Inspection, networks []model.Network) ([]*metrics.Family, error) {
	joined := metrics.NewGauge("cluster_joined", "Whether this node has its subnets in a cluster network.")
	peers := metrics.NewGauge("cluster_peers", "Other nodes of a cluster network, by the path to their first subnet.")
	problems := metrics.NewGauge("cluster_problems", "What the agent reports about a cluster network.")
	names := map[string]bool{}
	for _, n := range networks {
		if n.Spans != nil {
			names[n.Name] = true
			joined.Add(0, "network", n.Name)
		}
	}
	for _, m := range PartOf(seen.Snapshot).Meshes {
		names[m.Network] = true
		joined.Add(1, "network", m.Network)
		for _, peer := range m.Peers {
			path := overlay.PathTo(m.Membership, peer, peer.Subnets[0])
			peers.Add(1, "network", m.Network, "path", string(path))
		}
	}
	for name := range names {
		// Adding 0 gives each path a sample, even if no peer has it.
		for _, path := range overlay.Paths() {
			peers.Add(0, "network", name, "path", string(path))
		}
		countProblems(problems, name)
	}
	if len(names) == 0 {
		return nil, nil
	}
	return []*metrics.Family{joined, peers, problems}, nil
}

// countProblems adds what the agent reports about a network. It adds nothing while no agent follows that.
func countProblems(problems *metrics.Family, network string) {
	status, _ := ReadStatus(network) // doctor reports a status that cannot be read
	if status == nil || !duty.AgentRuns() {
		return
	}
	for _, kind := range topology.ProblemKinds {
		problems.Add(0, "network", network, "kind", string(kind))
	}
	for _, p := range status.Problems {
		problems.Add(1, "network", network, "kind", string(p.Kind))
	}
}
