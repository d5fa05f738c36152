package services

import (
	"maps"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/services/balancer"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// PutShards is the edit that replaces all services of some shards.
type PutShards struct {
	Head   Head
	Shards map[Shard][]catalog.Service
	// Whole means that these are all shards, and that the files are not trusted to tell what the kernel has.
	Whole bool
}

// Requires implements reconcile.Edit.
func (e PutShards) Requires(ledger.Store) reconcile.Requirements {
	if e.Whole {
		return reconcile.Requirements{Depth: reconcile.Whole}
	}
	return reconcile.Requirements{Depth: reconcile.Sample}
}

// Apply implements reconcile.Edit.
func (e PutShards) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	part := partOf(s)
	shards := map[Shard][]balancer.Service{}
	maps.Copy(shards, part.shards)
	for shard, services := range e.Shards {
		shards[shard] = forKernel(services)
	}
	part.shards = shards
	part.revision = e.Head.Revision
	part.whole = e.Whole
	return s.WithPart(part)
}

// StoppedBy implements reconcile.Edit.
func (PutShards) StoppedBy(f model.Failure) bool { return isOwnFailure(f) }

// DeleteServices is the edit that forgets all services, once no network has the key.
type DeleteServices struct{}

// Requires implements reconcile.Edit.
func (DeleteServices) Requires(ledger.Store) reconcile.Requirements {
	return reconcile.Requirements{Depth: reconcile.Whole}
}

// Apply implements reconcile.Edit.
func (DeleteServices) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	return s.WithPart(Part{shards: map[Shard][]balancer.Service{}, whole: true})
}

// StoppedBy implements reconcile.Edit.
func (DeleteServices) StoppedBy(f model.Failure) bool { return isOwnFailure(f) }

// isOwnFailure reports whether it is the table or the link that has failed. The table's failure names that link too.
func isOwnFailure(f model.Failure) bool { return f.Link == SinkName }
