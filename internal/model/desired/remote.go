package desired

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Remote is what the ledger holds for the policies of cluster networks.
type Remote struct {
	// Published has what other nodes may have been told, by network.
	Published map[string]model.Publication
	// Containers are those of the peers. Only a full comparison has all of them.
	Containers []model.PeerContainers
	// Unstored are memberships under a policy whose networks are not in force. Such a record
	// may be lost while its containers run, so every domain keeps their ranges closed.
	Unstored []model.Membership
}

// clustersOf returns the cluster networks of a domain.
func (s Snapshot) clustersOf(d model.StoredDomain) (clusters []model.RemoteNetwork) {
	for _, n := range s.InForce() { // the stored one comes first, and has the node's present subnets
		if n.Spans == nil || d.Network(n.Name) == nil || slices.ContainsFunc(clusters, func(c model.RemoteNetwork) bool { return c.Network == n.Name }) {
			continue
		}
		c := scopeCluster(n.Name, n.Spans, subnetsOf(n))
		if mesh := s.Mesh(n.Name); mesh != nil {
			c.Nodes = mesh.PeerAddrs()
		}
		for _, p := range s.Remote.Containers {
			if p.Network == n.Name {
				c.Containers = append(c.Containers, p.Containers...)
			}
		}
		clusters = append(clusters, c)
	}
	for _, m := range s.Remote.Unstored {
		clusters = append(clusters, scopeCluster(m.Network, m.Prefixes(), m.Self.Subnets))
	}
	return clusters
}

func scopeCluster(network string, ranges, own []netip.Prefix) model.RemoteNetwork {
	c := model.RemoteNetwork{Network: network}
	for _, whole := range ranges {
		if i := slices.IndexFunc(own, whole.Overlaps); i >= 0 {
			c.Ranges = append(c.Ranges, model.Span{Whole: whole, Own: own[i]})
		}
	}
	return c
}

// withhold marks the members that other nodes may take for another job.
func (s Snapshot) withhold(scope model.Domain) {
	for _, c := range scope.Remote {
		for i, m := range scope.Members {
			if m.Network == c.Network {
				scope.Members[i].Disputed = s.Remote.Published[c.Network].Contradicts(m.Job, m.Addrs)
			}
		}
	}
}
