package reconcile

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// apply returns the ledger's contents as they will be after the edit. vacant says that
// no container without a record is in a subnet.
func (e Edit) apply(s desired.Snapshot, vacant func(netip.Prefix) bool) desired.Snapshot {
	if e.Put != nil {
		if old := s.Find(e.Put.Key()); old != nil && old.RulesLost {
			e.Put.RulesLost = true // noted since the caller read it
		}
		s = s.With(e.Put)
	}
	s = withLostNetworks(s)
	if e.Network != nil {
		n := *e.Network
		if stored := s.Network(n.Name); stored != nil {
			n.Access = stored.Access
		}
		ruled := desired.Of(s).Rules.Subnets
		// Containers whose records are lost keep their rules until an ADD has succeeded.
		n.Subnets = slices.DeleteFunc(slices.Clone(n.Subnets), func(subnet model.Subnet) bool {
			return e.Access == nil && !slices.ContainsFunc(ruled, subnet.Same) && !vacant(subnet.Prefix)
		})
		// validate refuses a clash with containers, so these networks have none.
		s = s.WithoutNetworks(func(idle model.Network) bool { return !s.Uses(idle.Name) && desired.Clash(n, idle) != nil }).WithNetwork(n)
	}
	if e.Access != nil {
		s = withAccess(s, e.Access.Name, e.Access.Access)
	}
	if e.HostLease != nil {
		others := slices.DeleteFunc(slices.Clone(s.HostLeases), func(l model.HostLease) bool { return l.Link.Name == e.HostLease.Link.Name })
		s.HostLeases = slices.Concat(others, []model.HostLease{*e.HostLease})
	}
	if e.Remove != nil {
		s.Attachments = slices.Concat(s.Attachments, e.Remove())
	}
	if e.Disown != nil {
		s = s.WithoutNetworks(e.Disown).WithoutAttachments(func(rec *model.Attachment) bool {
			return rec.Phase == model.Attached && e.Disown(rec.Network)
		})
	}
	return s.WithoutNetworks(func(n model.Network) bool {
		if s.Uses(n.Name) || (e.Network != nil && n.Name == e.Network.Name) {
			return false
		}
		// Its limits would hold for another network's containers on the same subnet.
		inTheWay := s.CheckAccess(n) != nil && !slices.ContainsFunc(n.Subnets, func(subnet model.Subnet) bool { return !vacant(subnet.Prefix) })
		return inTheWay || abandoned(n)
	})
}

// withLostNetworks has the newest container's copy stand in for each network whose
// file is lost, under the limits of all the copies.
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

// withAccess sets a network's access. Its containers' copies get it too, so that an
// earlier one cannot come back if the network's file is lost.
func withAccess(s desired.Snapshot, name string, access model.Access) desired.Snapshot {
	if stored := s.Network(name); stored != nil {
		n := *stored
		n.Access = access
		s = s.WithNetwork(n)
	}
	s.Attachments = slices.Clone(s.Attachments)
	for i, rec := range s.Attachments {
		if rec.Phase == model.Attached && rec.Network.Name == name && !rec.Network.Access.Equal(access) {
			s.Attachments[i] = rec.In(model.Attached)
			s.Attachments[i].Network.Access = access
		}
	}
	return s
}

// abandoned reports whether the operator is done with a network that has no
// containers: its bridge has been deleted, or is the operator's own and has changed.
func abandoned(n model.Network) bool {
	return slices.ContainsFunc(n.Links.Bridges, func(b model.Bridge) bool {
		link, err := rtnl.Host.LinkNamed(b.Name)
		if link == nil || hostnet.Ours(link) {
			return link == nil && err == nil
		}
		b.Localnet = b.Localnet && n.Serves(model.IPv4)
		return len(hostnet.Diff(model.Links{Bridges: []model.Bridge{b}}).Drift) > 0
	})
}
