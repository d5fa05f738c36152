package reconcile

import (
	"context"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// This file keeps track of what the other nodes have been told of this one's containers, so
// that a recycled address inherits nothing there.

// withPublications returns s with that of each cluster network that is under a policy.
func (h *Host) withPublications(s desired.Snapshot) desired.Snapshot {
	if s.Remote.Published = nil; len(s.Domains) == 0 {
		return s
	}
	for _, name := range s.ClusterNetworks() {
		if s.DomainOf(name) == nil {
			continue
		}
		if s.Remote.Published == nil {
			s.Remote.Published = map[string]model.Publication{}
		}
		s.Remote.Published[name] = h.Store.Publication(name)
	}
	return s
}

// OwnContainers returns what the other nodes of a cluster network are to be told, in the
// order of the addresses. It takes no lock.
func (h *Host) OwnContainers(network string) (list []model.RemoteContainer, err error) {
	contents, err := h.Contents()
	mesh := contents.Mesh(network)
	if err != nil || mesh == nil {
		return nil, err
	}
	for _, scope := range contents.Scopes() {
		for _, m := range scope.Members {
			addrs := slices.DeleteFunc(slices.Clone(m.Addrs), mesh.Self.Lacks)
			if m.Network == network && len(addrs) > 0 {
				list = append(list, model.RemoteContainer{Addrs: addrs, Job: m.Job.Identity()})
			}
		}
	}
	slices.SortFunc(list, func(a, b model.RemoteContainer) int { return a.Addrs[0].Compare(b.Addrs[0]) })
	return list, nil
}

// Publishing must succeed before a list is sent. From then on, another job that gets one of
// its addresses is closed to the other nodes.
func (h *Host) Publishing(ctx context.Context, network string, list []model.RemoteContainer) error {
	return h.editPublication(ctx, network, list, func(old model.Publication) model.Publication { return old.With(list) })
}

// Published says that the other nodes know of no containers but these. An address may occur twice.
func (h *Host) Published(ctx context.Context, network string, list []model.RemoteContainer) error {
	return h.editPublication(ctx, network, list, func(model.Publication) model.Publication { return model.Publication("").With(list) })
}

func (h *Host) editPublication(ctx context.Context, network string, list []model.RemoteContainer, edit func(model.Publication) model.Publication) error {
	var compare bool
	err := h.locked(ctx, func() error {
		before := h.Store.Publication(network)
		after := edit(before)
		if compare = h.Store.Digest() == nil; before == after {
			return nil
		}
		// A container whose record is lost is in the list too, and withholdsOthers cannot see it.
		freed := slices.ContainsFunc(list, func(c model.RemoteContainer) bool {
			return before.Contradicts(c.Job, c.Addrs) && !after.Contradicts(c.Job, c.Addrs)
		})
		if compare = compare || freed || h.withholdsOthers(network, before, after); compare {
			if err := h.Store.DeleteDigest(); err != nil {
				return err
			}
		}
		return h.Store.PutPublication(network, after)
	})
	if err == nil && compare {
		var out *Outcome
		if out, err = h.Update(ctx, Edit{}); err == nil {
			err = out.policyErr
		}
	}
	return errors.Join(err, h.Store.SyncPublication(network))
}

// withholdsOthers reports whether the two may differ in whom they close. It reads only the
// records of the addresses that they differ in.
func (h *Host) withholdsOthers(network string, before, after model.Publication) bool {
	holders, err := h.Store.Holders(network)
	for addr, key := range holders {
		if slices.Equal(before.Of(addr), after.Of(addr)) {
			continue
		}
		rec, _ := h.Store.Get(ledger.Ready, key)
		if rec == nil || before.Contradicts(rec.Job, rec.Addrs()) != after.Contradicts(rec.Job, rec.Addrs()) {
			return true
		}
	}
	return err != nil
}
