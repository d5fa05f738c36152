package services

import (
	"context"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/services/balancer"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model/desired"
)

// There may be thousands of services, and a container's ADD changes none of them. So they are read only as far as needed:
//
//	a call on the fast path     nothing
//	the agent's change on it    the shards that change
//	a full comparison           the revision, and all services only if the kernel has another
//	a thorough one              all services

// Load implements reconcile.Feature. It reads what the fast path needs, and leaves the rest to Observe.
func (Feature) Load(h *reconcile.Host, depth reconcile.Depth, edits []reconcile.Edit) (desired.Part, error) {
	puts := reconcile.EditsOf[PutShards](edits)
	if depth != reconcile.Sample || len(puts) == 0 {
		return Part{thorough: depth == reconcile.Thorough}, nil
	}
	files := FilesIn(h.Store)
	part := Part{revision: files.Head().Revision, shards: map[Shard][]balancer.Service{}}
	for _, put := range puts {
		for shard := range put.Shards {
			services, err := files.Shard(shard)
			if err != nil {
				return part, reconcile.ErrNoFastPath
			}
			part.shards[shard] = forKernel(services)
		}
	}
	return part, nil
}

// Observe implements reconcile.Observer. It reads all services, unless the kernel is seen to have them. A file
// that cannot be used leaves its services without instances, but fails no call.
func (Feature) Observe(ctx context.Context, h *reconcile.Host, _, after desired.Snapshot) (desired.Part, error) {
	part := partOf(after)
	design := designOf(after)
	if len(design.Ranges) == 0 || part.whole {
		return part, nil
	}
	files := FilesIn(h.Store)
	revision := files.Head().Revision
	edited := part.shards != nil
	if !part.thorough && !edited {
		inKernel, err := h.NFT().ReadSet(ctx, nft.Inet(balancer.TableName), balancer.SetRevision)
		isCurrent := func(e nft.Counted) bool { return e.Element == design.RevisionElement(revision) }
		if err != nil || slices.ContainsFunc(inKernel, isCurrent) {
			return part, err
		}
	}

	whole := Part{revision: revision, shards: map[Shard][]balancer.Service{}, whole: true}
	var damage error
	for shard := range Shards {
		services, err := files.Shard(Shard(shard))
		damage = errors.Join(damage, err)
		whole.shards[Shard(shard)] = forKernel(services)
	}
	h.Tolerate("some services are out of reach", damage)
	return whole, nil
}

// Store implements reconcile.Feature. Only the feature's own edits change its files, and they are never taken back.
func (Feature) Store(h *reconcile.Host, c reconcile.Change) error {
	files := FilesIn(h.Store)
	for _, edit := range reconcile.EditsOf[PutShards](c.Edits) {
		if err := files.put(edit.Head, edit.Shards); err != nil {
			return err
		}
	}
	if len(reconcile.EditsOf[DeleteServices](c.Edits)) > 0 {
		return files.deleteAll()
	}
	return nil
}
