package reconcile

import (
	"slices"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// PutRecord replaces an attachment's record. It needs the attachment's lock. Among several edits
// it comes first, so that the others see the record.
type PutRecord struct {
	Record *model.Attachment
	// PortsWritten says that stock portmap has written the record's rules since this process's
	// last transaction.
	PortsWritten bool
	// JustBuilt says that since then the builtin driver has made all of the record's links, and no
	// delegate has run.
	JustBuilt bool
}

// Requires implements Edit.
func (e PutRecord) Requires(ledger.Store) Requirements {
	return Requirements{Depth: Sample, Keys: []model.Key{e.Record.Key()}}
}

// Apply implements Edit.
func (e PutRecord) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	// Another call may have noted a loss since the caller read the record.
	if old := s.Find(e.Record.Key()); old != nil && old.RulesLost {
		e.Record.RulesLost = true
	}
	return s.With(e.Record)
}

// StoppedBy implements Edit.
func (e PutRecord) StoppedBy(f model.Failure) bool {
	rec := e.Record
	if rec.Phase == model.Removing {
		// Stock plugins choose their own backend, so their rules may be in either.
		anywhere := rec.StockRules && len(rec.Addrs()) > 0
		return f.LeavesRules && (anywhere || f.Concerns(rec.Network))
	}
	for _, iface := range rec.Interfaces {
		if slices.ContainsFunc(iface.Veths, func(veth model.Veth) bool { return veth.Name == f.Link }) {
			return true
		}
	}
	return f.Concerns(rec.Network)
}

// PutNetwork makes a network the stored one of its name.
type PutNetwork struct {
	Network model.Network
	// WithAccess puts the network's access into force as well. Otherwise that in force stays.
	WithAccess bool
}

// Requires implements Edit.
func (e PutNetwork) Requires(ledger.Store) Requirements {
	return Requirements{Depth: Sample, AllOrNothing: true}
}

// Apply implements Edit.
func (e PutNetwork) Apply(s desired.Snapshot, unrecorded model.Unrecorded) desired.Snapshot {
	s = withLostNetworks(s)
	n := e.Network
	// Validation refuses a clash with running containers, so only idle networks have to give way.
	s = s.WithoutNetworks(func(other model.Network) bool {
		return other.Name != n.Name && !s.Uses(other.Name) && desired.Clash(n, other) != nil
	})
	if !e.isStoredIn(s) {
		if stored := s.Network(n.Name); stored != nil {
			n.Access = stored.Access
		}
		if !e.WithAccess {
			n.Subnets = withoutUnrecordedSubnets(n.Subnets, s, unrecorded)
		}
		s = s.WithNetwork(n)
	}
	if e.WithAccess {
		s = SetAccess{e.Network}.Apply(s, unrecorded)
	}
	return s
}

// isStoredIn reports whether s has the network already, access aside.
func (e PutNetwork) isStoredIn(s desired.Snapshot) bool {
	stored := s.Network(e.Network.Name)
	return stored != nil && stored.SameRevision(e.Network)
}

// withoutUnrecordedSubnets leaves out each subnet that is new to the ledger and has containers without a record.
// Their rules may be all that limits them, and ours would take the place of those. The ADD stores
// the whole network once it has succeeded.
func withoutUnrecordedSubnets(subnets []model.Subnet, s desired.Snapshot, unrecorded model.Unrecorded) []model.Subnet {
	ruled := desired.Of(s, desired.Facts{}).Rules.Subnets
	return slices.DeleteFunc(slices.Clone(subnets), func(subnet model.Subnet) bool {
		return !slices.ContainsFunc(ruled, subnet.Same) && unrecorded.MayUse(subnet.Prefix)
	})
}

// StoppedBy implements Edit.
func (e PutNetwork) StoppedBy(f model.Failure) bool { return f.Concerns(e.Network) }

// SetAccess gives a network's Access to the stored network of its name, and so to all of its
// containers.
type SetAccess struct{ Network model.Network }

// Requires implements Edit.
func (e SetAccess) Requires(ledger.Store) Requirements {
	return Requirements{Depth: Whole, AllOrNothing: true}
}

// Apply implements Edit. The containers' copies get the access too, so that an earlier one cannot
// come back if the network's file is lost.
func (e SetAccess) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	name, access := e.Network.Name, e.Network.Access
	s = withLostNetworks(s)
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

// StoppedBy implements Edit.
func (e SetAccess) StoppedBy(f model.Failure) bool { return f.Backend == e.Network.Backend }

// PutHostLease stores a host-side link. It needs the network's lock.
type PutHostLease struct{ Lease model.HostLease }

// Requires implements Edit.
func (e PutHostLease) Requires(ledger.Store) Requirements {
	return Requirements{Depth: Whole, AllOrNothing: true}
}

// Apply implements Edit.
func (e PutHostLease) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	others := slices.DeleteFunc(slices.Clone(s.HostLeases), func(l model.HostLease) bool { return l.Link.Name == e.Lease.Link.Name })
	s.HostLeases = slices.Concat(others, []model.HostLease{e.Lease})
	return s
}

// StoppedBy implements Edit.
func (e PutHostLease) StoppedBy(f model.Failure) bool { return f.Link == e.Lease.Link.Name }

// RemoveRules removes the rules of dead containers that have no record. Its records are in the
// phase Removing, and count in this transaction alone.
type RemoveRules struct{ Of []*model.Attachment }

// Requires implements Edit.
func (RemoveRules) Requires(ledger.Store) Requirements { return Requirements{Depth: Whole} }

// Apply implements Edit.
func (e RemoveRules) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	s.Attachments = slices.Concat(s.Attachments, e.Of)
	return s
}

// StoppedBy implements Edit.
func (RemoveRules) StoppedBy(f model.Failure) bool { return f.LeavesRules }

// Disown leaves networks to other plugins. They and their records are deleted, and our rules go,
// while their containers and bridges stay.
type Disown struct{ Selects func(model.Network) bool }

// Requires implements Edit.
func (Disown) Requires(ledger.Store) Requirements {
	return Requirements{Depth: Whole, AllOrNothing: true}
}

// Apply implements Edit.
func (e Disown) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	s.Disowned = slices.DeleteFunc(s.InForce(), func(n model.Network) bool { return !e.Selects(n) })
	return s.WithoutNetworks(e.Selects).WithoutAttachments(func(rec *model.Attachment) bool {
		return rec.Phase == model.Attached && e.Selects(rec.Network)
	})
}

// StoppedBy implements Edit.
func (Disown) StoppedBy(f model.Failure) bool {
	return f.Area == model.InFirewall || f.Area == model.InFeatureRules
}
