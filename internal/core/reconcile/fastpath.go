package reconcile

import (
	"context"
	"errors"
	"reflect"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/model"
)

// The fast path is for a host that is still as the digest has it. It reads a sample of the ledger,
// works out the desired state with and without the edits, and writes the difference between the
// two without reading a rule. Whenever it cannot be sure, it answers ErrNoFastPath, and the
// transaction compares everything instead. It never leads to another result than that would.

// commitDifference is the fast path.
func (t *transaction) commitDifference(ctx context.Context) (*Outcome, error) {
	if !t.cache.linksHold {
		return nil, ErrNoFastPath
	}
	d, err := t.differenceOf(ctx)
	if err != nil {
		return nil, err
	}
	stockCommits, ok := t.iptablesInPlace(d)
	if !ok || !t.rulesHold(stockCommits) {
		return nil, ErrNoFastPath
	}
	if err := t.validate(ctx, d.Change); err != nil {
		return nil, err
	}

	t.Reached("writing only the difference")
	t.lastStamp = t.cache.stamp
	out := &Outcome{Snapshot: d.After, State: d.to.State}
	// Storing an intent changes nothing in the kernel, so the digest stays true.
	if !d.changesHost() {
		if err := t.store(d.Change); err != nil {
			return nil, err
		}
		return out, nil
	}
	if err := t.forgetDigest(); err != nil {
		return nil, err
	}
	if err := t.store(d.Change); err != nil {
		return nil, err
	}
	later, err := t.writeDifference(ctx, d, stockCommits > 0)
	if err != nil {
		// The ledger has the change, and the full comparison mends whatever the kernel lacks of it.
		t.Log.Debug("leaving the fast path", "error", err)
		t.cache.digest = nil
		t.cache.interrupted = true
		return nil, ErrNoFastPath
	}
	out.Later = later

	digest := t.cache.digest
	if d.record != nil {
		digest.Drop(d.record.Key())
		digest.Add(d.record)
	}
	digest.Owners = d.owners
	digest.Stamp = t.lastStamp.String()
	t.putDigest(digest, out.Later)
	return out, nil
}

// iptablesInPlace reports whether the record's iptables chain can be dealt with unread. If stock
// portmap has written it, stockCommits is how many nftables transactions that must have taken.
func (t *transaction) iptablesInPlace(d *difference) (stockCommits uint32, ok bool) {
	rec := d.record
	if rec == nil || rec.Phase == model.Adding || rec.Ports.Backend != model.IPTables {
		return 0, true
	}
	switch {
	case len(d.portsAfter) == 0:
		// A chain can be removed if it is known to be whole, or gone. An ADD that never got as far
		// as publishing may have left any part of one.
		wasAdding := d.earlier != nil && d.earlier.Phase != model.Attached
		return 0, !wasAdding && (len(d.portsBefore) > 0 || rec.Published())
	case len(d.portsBefore) > 0:
		return 0, reflect.DeepEqual(d.portsBefore, d.portsAfter) // a chain cannot be exchanged
	case EditsOf[PutRecord](t.edits)[0].PortsWritten:
		return iptables.StockCommits(d.portsAfter), true
	}
	return 0, true
}

// writeDifference changes the host in the three stages of a full comparison, and returns the work
// for after the lock.
func (t *transaction) writeDifference(ctx context.Context, d *difference, portsWritten bool) ([]model.Task, error) {
	var report model.Report
	for _, syncer := range d.closing {
		report.Add(syncer.Apply(ctx))
	}
	if err := report.Err(); err != nil {
		return nil, err
	}

	if err := t.writeRules(ctx, d, portsWritten); err != nil {
		return nil, err
	}
	for i, wants := range d.to.features {
		report.Add(wants.Tables.report(t.Host, d.featureElements[i]))
	}

	for _, syncer := range d.opening {
		report.Add(syncer.Apply(ctx))
	}
	return report.Later, report.Err()
}

// writeRules changes the set elements and the record's iptables chain. It fails if the ruleset has
// changed by more than that. Under legacy iptables a change of ports always looks so, since its stamp
// cannot be predicted.
func (t *transaction) writeRules(ctx context.Context, d *difference, portsWritten bool) error {
	commits, err := t.nft.Write(ctx, d.elements...)
	if err != nil {
		return err
	}
	if !portsWritten && !reflect.DeepEqual(d.portsBefore, d.portsAfter) {
		more, err := iptables.UpdatePorts(ctx, d.portsBefore, d.portsAfter)
		if err != nil {
			return err
		}
		commits += more
	}
	if commits == 0 {
		return nil
	}
	now := t.readStamp(ctx)
	if !now.same(t.lastStamp.after(commits)) {
		return errors.New("the ruleset is not as our own writes should have left it")
	}
	t.lastStamp = now
	return nil
}
