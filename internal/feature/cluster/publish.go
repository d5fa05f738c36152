package cluster

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// Under a policy each node tells the others which job has which of its addresses. They hear of a
// change a moment late, so they could take a container with a reused address for the job that had the
// address before. The ledger therefore keeps all that they may have been told, as a Publication, and
// a container that contradicts it stays closed to them.

// OwnContainers returns the containers that the other nodes of a cluster network are to be told of,
// in the order of their addresses. It returns none on a network where a container could use another's
// address. It takes no lock.
func OwnContainers(h *reconcile.Host, network string) (list []model.Container, err error) {
	contents, err := h.Contents()
	if err != nil {
		return nil, err
	}
	mesh := PartOf(contents.Snapshot).Mesh(network)
	directory := contents.Directory()
	if mesh == nil || !slices.Contains(directory.Verified, network) {
		return nil, nil
	}
	for _, c := range directory.Local[network] {
		c.Addrs = slices.DeleteFunc(slices.Clone(c.Addrs), func(addr netip.Addr) bool { return !mesh.Self.CanAssign(addr) })
		if len(c.Addrs) > 0 {
			list = append(list, c)
		}
	}
	slices.SortFunc(list, func(a, b model.Container) int { return a.Addrs[0].Compare(b.Addrs[0]) })
	return list, nil
}

// AddToPublication adds a list to the publication, and must succeed before that list is sent. From then on,
// another job that gets one of its addresses is closed to the other nodes.
func AddToPublication(ctx context.Context, h *reconcile.Host, network string, list []model.Container) error {
	return (&publicationEdit{network: network, list: list}).commit(ctx, h)
}

// ReplacePublication replaces the publication, once the other nodes know of no containers but these. An
// address may occur twice.
func ReplacePublication(ctx context.Context, h *reconcile.Host, network string, list []model.Container) error {
	return (&publicationEdit{network: network, list: list, replaces: true}).commit(ctx, h)
}

// publicationEdit is the edit that changes a network's publication.
type publicationEdit struct {
	network string
	list    []model.Container
	// replaces says that the list takes the place of all that was published, and does not add to it.
	replaces bool
}

func (e *publicationEdit) commit(ctx context.Context, h *reconcile.Host) error {
	_, err := h.Update(ctx, e)
	return errors.Join(err, FilesIn(h.Store).SyncPublication(e.network))
}

// after returns what the edit makes of a publication.
func (e *publicationEdit) after(before topology.Publication) topology.Publication {
	if e.replaces {
		before = ""
	}
	return before.With(e.list)
}

// Requires has the sample include the containers at the addresses whose published jobs change.
func (e *publicationEdit) Requires(store ledger.Store) reconcile.Requirements {
	before := FilesIn(store).Publication(e.network)
	after := e.after(before)
	if before.IsLost() != after.IsLost() {
		return reconcile.Requirements{Depth: reconcile.Whole}
	}
	return reconcile.Requirements{Depth: reconcile.Sample, Addrs: before.DiffersIn(after)}
}

func (e *publicationEdit) Apply(s desired.Snapshot, _ model.Unrecorded) desired.Snapshot {
	part := PartOf(s)
	published := map[string]topology.Publication{}
	maps.Copy(published, part.Published)
	published[e.network] = e.after(published[e.network])
	part.Published = published
	return s.WithPart(part)
}

func (e *publicationEdit) StoppedBy(f model.Failure) bool { return f.Area == model.InFeatureRules }
