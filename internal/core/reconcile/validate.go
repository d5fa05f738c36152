package reconcile

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/desired"
)

// validate holds every guard on a change of the ledger.
func (t *tx) validate(ctx context.Context, before, after desired.Snapshot) error {
	if t.Mesh != nil && len(t.Mesh.Self.Subnets) > 0 {
		if err := t.Mesh.Check(); err != nil {
			return cnierr.Config.Wrap(err)
		}
	}
	if t.editsNetwork(before) {
		var self model.Key
		if t.Put != nil {
			self = t.Put.Key()
		}
		if err := cmp.Or(after.CheckPools(*t.Network, self), t.checkBridges(ctx, before)); err != nil {
			return err
		}
	}
	if err := cmp.Or(t.checkRemote(), t.checkPolicies(before, after)); err != nil {
		return err
	}
	if t.Access != nil {
		if err := after.CheckAccess(*t.Access); err != nil {
			return err
		}
	}
	rec := t.Put
	if rec == nil || rec.Phase == model.Removing {
		return nil
	}
	if err := cmp.Or(t.checkMembership(rec), after.CheckAddrs(rec), after.CheckAccess(rec.Network)); err != nil || !t.claimsPorts() {
		return err
	}
	rivals := after.Rivals(rec, model.Adding, model.Attached)
	if len(rivals) == 0 && !t.uncontested() {
		seen := &Outcome{State: desired.Of(before)}
		t.syncRules(ctx, seen, newVacancy(ctx, before), look)
		if err := seen.ErrFor(rec.Network); err != nil {
			return err
		}
		rivals = unrecordedRivals(ctx, rec, after, seen.Firewall)
	}
	if len(rivals) > 0 {
		return cnierr.PortTaken.Errorf(`host port %s belongs to %s; stop that container, choose another port, or set "portConflict": "newest"`,
			rivals[0].Mapping, rivals[0].Owner)
	}
	return nil
}

// checkMembership fails an ADD whose node has let go of its subnet since the call began.
func (t *tx) checkMembership(rec *model.Attachment) error {
	if rec.Phase != model.Adding || rec.Network.Spans == nil {
		return nil
	}
	m, err := t.Store.Membership(rec.Network.Name)
	if err == nil && (m == nil || !m.Matches(rec.Network)) {
		return cnierr.Retry.Errorf("network %s: this node's subnet has just changed; try again", rec.Network.Name)
	}
	return err
}

// editsNetwork reports whether the edit stores a network that is new or has changed.
func (e Edit) editsNetwork(s desired.Snapshot) bool {
	if e.Network == nil {
		return false
	}
	stored := s.Network(e.Network.Name)
	return stored == nil || stored.Revision() != e.Network.Revision()
}

// claimsPorts reports whether the edit must fail if another container has one of its
// ports. An ADD is asked at its start. A container that is taken over claims nothing.
func (t *tx) claimsPorts() bool {
	rec := t.Put
	if !rec.Network.RefusePorts || len(rec.Ports.Mappings) == 0 {
		return false
	}
	return rec.Phase == model.Adding || (rec.Order != 0 && !t.Store.Has(ledger.Pending, rec.Key()))
}

// checkBridges fails if a bridge of some other program, such as a stock network's
// or Docker's, already routes one of the network's subnets. So does one of ours with
// containers that no record tells of.
func (t *tx) checkBridges(ctx context.Context, before desired.Snapshot) error {
	n, known := t.Network, desired.Of(before).Links.Bridges
	if claims := t.Store.Owned(); claims != nil {
		known = append(known, claims.Bridges...)
	}
	for _, pool := range n.Pools {
		for _, r := range pool.Ranges {
			if !pool.Routed {
				break
			}
			bridges, err := hostnet.BridgesWithin(r.Subnet)
			if err != nil {
				return err
			}
			for _, bridge := range bridges {
				if bridge.Name == pool.Link {
					continue
				}
				ours := hostnet.Ours(bridge) && slices.ContainsFunc(known, func(b model.Bridge) bool { return b.Name == bridge.Name })
				if !ours || !newVacancy(ctx, before).proved(r.Subnet) {
					return cnierr.Config.Errorf("subnet %s of network %s overlaps that of bridge %s, which has separate leases and would get "+
						"the containers' traffic; choose another subnet, or delete that bridge if it is unused", r.Subnet, n.Name, bridge.Name)
				}
			}
		}
	}
	return nil
}

// unrecordedRivals returns the running containers that have no record, and rules
// for one of rec's ports.
func unrecordedRivals(ctx context.Context, rec *model.Attachment, s desired.Snapshot, report firewall.Report) (rivals []desired.Rival) {
	vacancy := newVacancy(ctx, s)
	for _, other := range slices.Concat(report.Stock, report.OrphanPorts) {
		m, contested := desired.Contested(rec, other.Owner.ContainerID, other.Mappings, func(model.Family) bool { return true })
		if !contested || slices.ContainsFunc(s.Attachments, func(r *model.Attachment) bool { return r.Owner() == other.Owner }) ||
			!slices.ContainsFunc(other.Addrs, func(addr netip.Addr) bool { return !vacancy.proved(model.HostPrefix(addr)) }) {
			continue
		}
		owner := fmt.Sprintf("container %s on network %s, which stock plugins attached", other.Owner.ContainerID, other.Owner.Network)
		if other.Owner.ContainerID == "" {
			owner = fmt.Sprintf("the container at %s, whose record is lost", other.Addrs[0])
		}
		rivals = append(rivals, desired.Rival{Mapping: m, Owner: owner})
	}
	return rivals
}

// warnOfRivals notes in a new record the ports that it has taken from others.
func (t *tx) warnOfRivals(ctx context.Context, out *Outcome) {
	rec := t.Put
	if rec == nil || rec.Phase != model.Attached || rec.Order == 0 {
		return
	}
	older := out.Snapshot.WithoutAttachments(func(other *model.Attachment) bool { return other.Order > rec.Order })
	rivals := append(older.Rivals(rec, model.Attached), unrecordedRivals(ctx, rec, out.Snapshot, out.Firewall)...)
	out.outranked = rivals
	for _, r := range rivals {
		const text = `took host port %s from %s; set "portConflict": "refuse" to fail instead`
		rec.Warnf(text, r.Mapping, r.Owner)
		t.Log.Warn(fmt.Sprintf(text, r.Mapping, r.Owner))
	}
	if len(rivals) > 0 {
		t.Tolerate("cannot store a warning", t.Store.Put(rec))
	}
}
