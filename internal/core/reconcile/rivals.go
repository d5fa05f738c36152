package reconcile

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/desired"
)

// Two containers that map the same host port are rivals. The newest gets the port and a warning,
// unless its network says "portConflict": "refuse".

// refusesRivals reports whether storing rec must fail if another container has one of its ports.
// A new ADD is asked at its start, and a repeated one when it publishes. A running container that
// is taken over is never refused.
func (t *transaction) refusesRivals(rec *model.Attachment) bool {
	if !rec.Network.RefusePorts || len(rec.Ports.Mappings) == 0 || rec.Phase == model.Removing {
		return false
	}
	if rec.Phase == model.Adding {
		return true
	}
	isRepeat := rec.Published() && !t.Store.Has(ledger.Pending, rec.Key())
	return isRepeat
}

func (t *transaction) validatePorts(ctx context.Context, c Change, rec *model.Attachment) error {
	if !t.refusesRivals(rec) {
		return nil
	}
	rivals := c.After.Rivals(rec, model.Adding, model.Attached)
	// Only the rules tell of a container that has no record, unless the digest already does.
	if len(rivals) == 0 && !t.provesUncontested(rec) {
		host := t.observationOf(c.Before)
		rules := t.newFirewall(desired.Of(c.Before, desired.Facts{Unrecorded: host}).Rules, c.Before.Notes.AdminChains, nil)
		report := rules.Diff(ctx)
		if err := report.ErrOf(func(f model.Failure) bool { return f.Concerns(rec.Network) }); err != nil {
			return cnierr.Host.Wrap(err)
		}
		rivals = t.unrecordedRivals(rec, c.After, rules.found)
	}
	if len(rivals) == 0 {
		return nil
	}
	return cnierr.PortTaken.Errorf(`host port %s belongs to %s; stop that container, choose another port, or set "portConflict": "newest"`,
		rivals[0].Mapping, rivals[0].Owner)
}

// provesUncontested reports whether the digest shows that nobody else has rec's ports.
func (t *transaction) provesUncontested(rec *model.Attachment) bool {
	return t.rulesHold(0) && !t.cache.digest.Overlaps(rec)
}

// unrecordedRivals returns the running containers that have no record, and rules for one of rec's ports.
func (t *transaction) unrecordedRivals(rec *model.Attachment, s desired.Snapshot, found firewall.Findings) (rivals []desired.Rival) {
	host := t.observationOf(s)
	anyFamily := func(model.Family) bool { return true }
	for _, other := range slices.Concat(found.Stock, found.OrphanPorts) {
		m, contested := desired.Contested(rec, other.Owner.ContainerID, other.Mappings, anyFamily)
		recorded := slices.ContainsFunc(s.Attachments, func(r *model.Attachment) bool { return r.Owner() == other.Owner })
		if !contested || recorded {
			continue
		}
		if !slices.ContainsFunc(other.Addrs, func(addr netip.Addr) bool { return host.MayUse(model.HostPrefix(addr)) }) {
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

// recordRivals writes into a new record, the log and the history the ports that it has taken from others.
func (t *transaction) recordRivals(out *Outcome) {
	rec := RecordPut(t.edits)
	if rec == nil || rec.Phase != model.Attached || !rec.Published() {
		return
	}
	older := out.Snapshot.WithoutAttachments(func(other *model.Attachment) bool { return other.Order > rec.Order })
	rivals := slices.Concat(older.Rivals(rec, model.Attached), t.unrecordedRivals(rec, out.Snapshot, out.Firewall))
	if len(rivals) == 0 {
		return
	}
	for _, r := range rivals {
		const text = `took host port %s from %s; set "portConflict": "refuse" to fail instead`
		rec.Warnf(text, r.Mapping, r.Owner)
		t.Log.Warn(fmt.Sprintf(text, r.Mapping, r.Owner))
	}
	t.Tolerate("cannot store a warning", t.Store.Put(rec))
	// A line of the history may take a rotation of its files, so it waits until the lock is free.
	out.Later = append(out.Later, func(context.Context) model.Report {
		for _, r := range rivals {
			t.History.TookOver(rec, r.Mapping, r.Owner)
		}
		return model.Report{}
	})
}
