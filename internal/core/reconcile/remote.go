package reconcile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/desired"
)

// This file keeps the policy tables in line with the containers of other nodes.

// WithRemote returns s with all that the other nodes have published.
func (h *Host) WithRemote(s desired.Snapshot) desired.Snapshot {
	if s.Remote.Containers, s.Remote.Unstored = nil, nil; len(s.Domains) == 0 {
		return s
	}
	inForce := s.ClusterNetworks()
	for _, m := range s.Meshes {
		switch {
		case slices.Contains(inForce, m.Network):
			lists, err := h.Store.Remotes(m)
			s.Remote.Containers = append(s.Remote.Containers, lists...)
			h.Tolerate("some containers of other nodes are unknown", err)
		case m.Policy && s.Network(m.Network) == nil:
			s.Remote.Unstored = append(s.Remote.Unstored, m.Membership)
		}
	}
	return h.withPublications(s)
}

func (e Edit) checkRemote() error {
	seen := map[[2]string]bool{}
	for _, p := range e.Remote {
		if err := p.Check(); err != nil {
			return cnierr.Config.Errorf("network %s: %w", p.Network, err)
		} else if seen[[2]string{p.Network, p.Node}] {
			return cnierr.Config.Errorf("network %s: node %q has two lists of containers", p.Network, p.Node)
		}
		seen[[2]string{p.Network, p.Node}] = true
	}
	return nil
}

// remoteChange is the lists that an edit has stored, and those that they replace.
type remoteChange struct {
	before, after []model.PeerContainers
	// damaged means that one of the latter could not be read.
	damaged bool
}

// storeRemote writes the edit's lists, unless they are stored already or not of peers.
func (t *tx) storeRemote() (change remoteChange, err error) {
	peers := map[string][]model.Node{}
	for _, p := range t.Remote {
		old, readErr := t.Store.Remote(p)
		if old == nil && peers[p.Network] == nil { // only a peer has a file
			if peers[p.Network], err = t.Store.Peers(p.Network); err != nil {
				return change, err
			}
		}
		if reflect.DeepEqual(old, &p) || (old == nil && !slices.ContainsFunc(peers[p.Network], p.IsOf)) {
			continue
		}
		if change.damaged = change.damaged || readErr != nil; old != nil {
			change.before = append(change.before, *old)
		}
		change.after = append(change.after, p)
	}
	if change.after != nil {
		err = t.Store.DeleteDigest()
	}
	for i := 0; i < len(change.after) && err == nil; i++ {
		err = t.Store.PutRemote(change.after[i])
	}
	return change, err
}

// updateRemote is the fast path for an edit that has only new lists and new peers. It reads no
// record, and no list of another peer. With neither an Outcome nor an error, everything must be compared.
func (t *tx) updateRemote(ctx context.Context) (*Outcome, error) {
	if !reflect.DeepEqual(t.Edit, Edit{Mesh: t.Mesh, Remote: t.Remote}) || !t.rulesHold(0) {
		return nil, nil
	}
	before, err := t.readShared()
	if err = cmp.Or(t.checkRemote(), err); err != nil {
		return nil, err
	}
	after := before
	if t.Mesh != nil {
		before.Meshes = t.meshes()
		// Only the records tell whether a network that does not match the mesh may go.
		if after = t.withMesh(before); len(after.Networks) < len(before.Networks) || !t.linksHold || !t.storeJoins(before.Mesh(t.Mesh.Network)) {
			return nil, nil
		}
	}
	change, err := t.storeRemote()
	if err != nil {
		return nil, err
	} else if change.after == nil && t.Mesh == nil {
		return &Outcome{}, nil
	}
	digest := t.digest
	if t.digest = nil; change.damaged {
		return nil, nil
	}
	before.Remote.Containers, after.Remote.Containers = change.before, change.after
	domains := after.Scopes()
	differences, commits, err := t.updateElements(ctx, policyTables(before.Scopes()), policyTables(domains))
	if t.lastStamp = t.stamp.after(commits); err == nil && t.Mesh != nil {
		err = t.admitJoins(ctx, before, after)
	}
	if err != nil || t.readStamp(ctx) != t.lastStamp {
		return nil, nil //nolint:nilerr // the full comparison mends it, or says why not
	}
	digest.Stamp = t.lastStamp.String()
	t.Tolerate("cannot cache the host's state", t.Store.PutDigest(digest))
	return &Outcome{demoted: tables.Explain(domains, tables.Orphans{}, differences).Demoted}, nil
}

// finishRemote does what is too slow for the host lock, which every allocation in the
// cluster makes every node take. If it is cut short, a thorough comparison makes up for it.
func (h *Host) finishRemote(lists []model.PeerContainers, out *Outcome) error {
	err := flows.Demoted(out.demoted, func() ([]*spec.Evaluator, error) {
		contents, err := h.Contents()
		if err != nil {
			return nil, err
		}
		contents.Remote.Containers = lists
		return h.PolicyDomains(contents.Scopes())
	})
	if err != nil {
		err = errors.Join(fmt.Errorf("end the connections that the policy forbids: %w", err), h.Store.DeleteDigest())
	}
	return errors.Join(err, h.Store.SyncRemotes(lists))
}
