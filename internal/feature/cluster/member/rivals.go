package member

import (
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
)

// Another node's record may have this node's address. Mostly that node is gone, and this machine has
// replaced it. But both may run, as when each has the same private address behind its own NAT. The
// nodes tell the two cases apart by topology.Node.Supersedes.

// precedenceOf returns the Precedence that the node is to publish.
func (m *member) precedenceOf(self topology.Node) uint64 {
	precedence := max(m.own.node.Precedence, m.mesh.Self.Precedence)
	for _, rival := range m.directory.SharedNodes() {
		if rival.ID == self.ID || !rival.SharesAddrWith(self) {
			continue
		}
		drewLevelBefore := precedence > 0 && precedence == rival.Precedence
		if slices.Contains(m.own.rivals, rival.ID) || drewLevelBefore {
			precedence = max(precedence, rival.Precedence)
		} else {
			precedence = max(precedence, rival.Precedence+1)
		}
		m.own.rivals = model.Union(m.own.rivals, rival.ID)
	}
	return precedence
}
