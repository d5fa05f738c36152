package desired

import (
	"cmp"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// ClusterNetworks returns the names of those in force, sorted.
func (s Snapshot) ClusterNetworks() (names []string) {
	for _, n := range s.InForce() {
		if n.Spans != nil {
			names = union(names, n.Name)
		}
	}
	slices.Sort(names)
	return names
}

// Mesh returns that of a network, or nil.
func (s Snapshot) Mesh(network string) *model.Mesh {
	if i := slices.IndexFunc(s.Meshes, func(m model.Mesh) bool { return m.Network == network }); i >= 0 {
		return &s.Meshes[i]
	}
	return nil
}

// meshes returns those that are stored. A cluster network that has none, because the node
// has lost its subnet, gets one without peers, which keeps its ranges closed.
func meshes(s Snapshot) []model.Mesh {
	all := slices.Clone(s.Meshes)
	for _, n := range s.InForce() {
		if n.Spans == nil || slices.ContainsFunc(all, func(m model.Mesh) bool { return m.Network == n.Name }) {
			continue
		}
		m := model.Membership{Network: n.Name, Cluster: model.Cluster{Tunnel: model.TunnelNever}}
		for _, r := range scopeCluster(n.Name, n.Spans, subnetsOf(n)).Ranges {
			m.Ranges, m.Self.Subnets = append(m.Ranges, model.ClusterRange{Subnet: r.Whole, NodePrefix: r.Own.Bits()}), append(m.Self.Subnets, r.Own)
		}
		all = append(all, model.Mesh{Membership: m})
	}
	return all
}

func carriers(s Snapshot) (names []string) {
	for _, m := range s.Meshes {
		if names = union(names, m.Interface); m.Tunnel != model.TunnelNever {
			names = append(names, model.TunnelLink(m.Network))
		}
	}
	return names
}

// clusterSubnets returns this node's subnets in cluster networks, sorted.
func clusterSubnets(s Snapshot) (all []model.Span) {
	for _, n := range s.InForce() {
		for _, subnet := range n.Subnets {
			if subnet.Span.IsValid() {
				all = union(all, model.Span{Whole: subnet.Span, Own: subnet.Prefix})
			}
		}
	}
	slices.SortFunc(all, func(a, b model.Span) int { return cmp.Or(a.Own.Compare(b.Own), a.Whole.Compare(b.Whole)) })
	return all
}
