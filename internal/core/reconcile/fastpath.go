package reconcile

import (
	"context"
	"errors"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// updateInPlace is the fast path. Where the kernel is as the digest has it, and one
// attachment changes nothing that it shares, it reads a few records and no rule.
// With neither an Outcome nor an error, everything must be compared.
func (t *tx) updateInPlace(ctx context.Context) (*Outcome, error) {
	rec := t.Put
	if rec == nil || !t.linksHold || !reflect.DeepEqual(t.Edit, Edit{Network: t.Network, Policies: t.Policies, Put: rec, PortsWritten: t.PortsWritten}) {
		return nil, nil
	}
	sample, ok := t.sample()
	if !ok || t.editsNetwork(sample) || !t.keepsPolicies(sample) {
		return nil, nil
	}
	// A delegate may be about to turn forwarding on, which an idle host has not prepared for.
	if t.digest.Links.DelegateForwards && len(sample.In(model.Attached)) == 0 {
		return nil, nil
	}
	change, sharedUnchanged := desired.ChangeOf(sample, rec)
	if !sharedUnchanged || !t.canUpdateInPlace(sample.Find(rec.Key()), change) {
		return nil, nil
	}
	after := sample.With(rec)
	if t.digest.Firewalld && !zoningOf(sample).Equal(zoningOf(after)) {
		return nil, nil
	}
	if slices.ContainsFunc(after.Networks, func(idle model.Network) bool { return !after.Uses(idle.Name) && after.CheckAccess(idle) != nil }) {
		return nil, nil
	}
	if err := t.validate(ctx, sample, after); err != nil {
		return nil, err
	}
	out := &Outcome{State: desired.State{Rules: model.Rules{PortSets: change.After}}}
	if t.lastStamp = t.stamp; rec.Phase == model.Adding {
		return out, t.Store.Put(rec)
	}

	if err := t.Store.DeleteDigest(); err != nil {
		return nil, err
	}
	if err := t.storeRecord(rec); err != nil {
		return nil, err
	}
	if len(hostnet.Apply(change.Links).Errs) > 0 || !t.updatePorts(ctx, change) || !t.updateMembers(ctx, change) {
		t.digest = nil
		return nil, nil
	}
	t.digest.Drop(rec.Key())
	t.digest.Add(rec)
	t.digest.Stamp = t.lastStamp.String()
	t.Tolerate("cannot cache the host's state", t.Store.PutDigest(t.digest))
	return out, nil
}

// sample reads as much of the ledger as desired.ChangeOf and validate need, in the
// phases that the kernel knows. It fails if a record is not as the digest has it.
func (t *tx) sample() (s desired.Snapshot, ok bool) {
	s, err := t.readShared()
	own := t.Put.Key()
	keys := t.digest.Sample(own)
	if t.digest.Attached(own) {
		keys = append(keys, own)
	}
	for _, key := range keys {
		rec, _ := t.Store.Get(ledger.Ready, key)
		if rec == nil {
			return s, false
		}
		s.Attachments = append(s.Attachments, rec)
	}
	switch {
	case t.Put.Phase != model.Removing && t.claimsPorts():
		pending, _, pendingErr := t.Store.All(ledger.Pending)
		s.Attachments, err = append(s.Attachments, t.inEffect(pending)...), errors.Join(err, pendingErr)
	case t.Put.Phase == model.Removing && !t.digest.Attached(own):
		if intent, _ := t.Store.Get(ledger.Pending, own); intent != nil && intent.Phase == model.Adding {
			s.Attachments = append(s.Attachments, intent)
		}
	}
	return t.withPublications(s), err == nil
}

// canUpdateInPlace reports whether the change concerns no other container, and needs
// no rule to be read. old is the attachment's earlier record, or nil.
func (t *tx) canUpdateInPlace(old *model.Attachment, change desired.Change) bool {
	rec := t.Put
	if rec.Phase == model.Adding {
		return t.rulesHold(0) && (!t.claimsPorts() || t.uncontested())
	}
	for _, version := range []*model.Attachment{old, rec} {
		if version != nil && (version.StockRules || version.Ports.Opaque || t.digest.Overlaps(version)) {
			return false
		}
	}
	if rec.Ports.Backend != model.IPTables || reflect.DeepEqual(change.Before, change.After) && len(change.After) > 0 {
		return t.rulesHold(0)
	}
	// An iptables chain can be removed unread if it is known to be whole, or gone. An
	// ADD that never got as far as publishing may have left any part of one.
	if len(change.After) == 0 {
		published := (old == nil || old.Phase == model.Attached) && (len(change.Before) > 0 || rec.Order != 0)
		return published && t.rulesHold(0)
	}
	// It can be taken as written if stock portmap's transactions are all that were made.
	var stockCommits uint32
	if t.PortsWritten {
		stockCommits = iptables.StockCommits(change.After)
	}
	return len(change.Before) == 0 && t.rulesHold(stockCommits)
}

// uncontested reports whether the digest proves that nobody else has the edit's ports.
func (t *tx) uncontested() bool { return t.rulesHold(0) && !t.digest.Overlaps(t.Put) }

// updatePorts reports whether the ruleset has changed by just our own transactions.
// Under legacy iptables it never has, since its stamp cannot be predicted.
func (t *tx) updatePorts(ctx context.Context, change desired.Change) bool {
	if (t.PortsWritten && len(change.Before) == 0) || reflect.DeepEqual(change.Before, change.After) {
		return true
	}
	for _, backend := range t.backends(nil) {
		commits, err := backend.Update(ctx, change.Before, change.After)
		if t.lastStamp = t.lastStamp.after(commits); err != nil {
			return false
		}
	}
	return t.readStamp(ctx) == t.lastStamp
}
