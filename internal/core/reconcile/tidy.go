package reconcile

import (
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// Every transaction tidies the stored networks after its edits: it brings back those whose files
// are lost, and drops those that are of no more use.

// withLostNetworks has the newest container's copy stand in for each network whose file is lost,
// under the limits of all the copies.
func withLostNetworks(s desired.Snapshot) desired.Snapshot {
	restored := s
	for _, rec := range s.In(model.Attached) {
		if s.Network(rec.Network.Name) != nil {
			continue
		}
		n := rec.Network
		if newer := restored.Network(n.Name); newer != nil {
			n = *newer
			n.Access = n.Access.Strictest(rec.Network.Access)
		}
		restored = restored.WithNetwork(n)
	}
	return restored
}

// withKeptNetworks has a feature's copy stand in for each network whose file is lost, and of which
// no container's record has one.
func (h *Host) withKeptNetworks(s desired.Snapshot) desired.Snapshot {
	for _, keeper := range Implementing[NetworkKeeper](h.Features) {
		for _, n := range keeper.LostNetworks(withLostNetworks(s)) {
			s = s.WithNetwork(n)
		}
	}
	return s
}

// withoutIdleNetworks drops each network that has no containers, and that is in the way or that
// the operator is done with. One that the edits store stays.
func withoutIdleNetworks(s desired.Snapshot, edits []Edit, host observation) desired.Snapshot {
	put := EditsOf[PutNetwork](edits)
	return s.WithoutNetworks(func(n model.Network) bool {
		justPut := slices.ContainsFunc(put, func(e PutNetwork) bool { return e.Network.Name == n.Name })
		if justPut || s.Uses(n.Name) {
			return false
		}
		return isInTheWay(n, s, host) || host.abandoned(n)
	})
}

// isInTheWay reports whether an idle network's limits would hold for another network's containers
// on the same subnet, and are needed by no container whose record is lost.
func isInTheWay(n model.Network, s desired.Snapshot, unrecorded model.Unrecorded) bool {
	if s.CheckAccess(n) == nil {
		return false
	}
	return !slices.ContainsFunc(n.Subnets, func(subnet model.Subnet) bool { return unrecorded.MayUse(subnet.Prefix) })
}
