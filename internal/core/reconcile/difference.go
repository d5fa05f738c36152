package reconcile

import (
	"cmp"
	"context"
	"net/netip"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// difference is what some edits change in the desired state, if that can be written blind.
type difference struct {
	// Change holds the sample of the ledger, before and after the edits.
	Change
	to wholeState
	// record is the one that the edits store, and earlier the one that it replaces. Either may be nil.
	record, earlier *model.Attachment

	// closing and opening run before and after the rules change. They see to the record's own links
	// and routes, and then come those of the features' syncers whose values have changed.
	closing, opening []model.Syncer
	// elements change the sets of all nftables tables. featureElements has each feature's share.
	elements        []nft.Difference
	featureElements [][]nft.Difference
	// owners are the digest's counts of set elements, after the change.
	owners nft.Owners
	// portsBefore and portsAfter are the record's own port sets, for iptables.
	portsBefore, portsAfter []model.PortSet
}

// wholeState is the desired state of the core and of each feature.
type wholeState struct {
	desired.State
	features []Wants
}

func (h *Host) wholeStateOf(s desired.Snapshot) wholeState {
	state := wholeState{State: desired.Of(s, desired.Facts{})}
	for _, feature := range h.Features {
		state.features = append(state.features, feature.Desired(s, desired.Facts{}))
	}
	return state
}

// mayRevert reports whether a feature's files are to be put back if the kernel refuses its tables.
// Only the full comparison can do that.
func (s wholeState) mayRevert() bool {
	return slices.ContainsFunc(s.features, func(wants Wants) bool { return wants.Tables.Revert })
}

// differenceOf works out the difference from a sample of the ledger. It does not look at the kernel.
func (t *transaction) differenceOf(ctx context.Context) (*difference, error) {
	sample, ok := t.readSample()
	if !ok {
		return nil, ErrNoFastPath
	}
	host := &blind{}
	change, err := t.changeOf(ctx, sample, host)
	if host.asked {
		return nil, ErrNoFastPath
	}
	if err != nil {
		return nil, err
	}
	d := &difference{Change: change, record: RecordPut(t.edits)}
	if d.record != nil {
		d.earlier = sample.Find(d.record.Key())
	}
	if !t.sharesNothing(d) {
		return nil, ErrNoFastPath
	}

	from := t.wholeStateOf(change.Before)
	d.to = t.wholeStateOf(change.After)
	if !t.keepsSharedState(d, from) || d.to.mayRevert() {
		return nil, ErrNoFastPath
	}
	onlyElements := d.diffTables(from, t.cache.digest.Owners)
	if !onlyElements {
		return nil, ErrNoFastPath
	}
	d.diffRecord(from, t.cache.linksJustSeen)
	if d.record != nil && d.record.Phase == model.Attached {
		d.opening = append(d.opening, t.ownGuards(d.After, d.to.Rules, d.record))
	}
	d.diffSyncers(from)
	return d, nil
}

// blind is the fast path's observation. It does not look at the host, and notes if it was asked to.
type blind struct{ asked bool }

func (b *blind) MayUse(netip.Prefix) bool {
	b.asked = true
	return true
}

// abandoned need not look: every network's bridges are among the links that have been found to hold.
func (*blind) abandoned(model.Network) bool { return false }

// readSample reads the shared files, the records that the edits require, and one more record for
// each distinct copy of a network. Records with the same copy need the same shared rules and links, so
// one stands for all. It fails if a record is not as the digest has it.
func (t *transaction) readSample() (s desired.Snapshot, ok bool) {
	s, err := t.readShared(Sample, t.edits)
	if err != nil {
		return s, false
	}
	for _, key := range t.cache.digest.Sample(t.Keys, t.Addrs) {
		rec, _ := t.Store.Get(ledger.Ready, key)
		if rec == nil {
			return s, false
		}
		s.Attachments = append(s.Attachments, rec)
	}
	// A snapshot has the newest first, and the digest has any order. An element with several owners
	// is written in the name of the first.
	slices.SortStableFunc(s.Attachments, func(a, b *model.Attachment) int { return cmp.Compare(b.Order, a.Order) })

	rec := RecordPut(t.edits)
	switch {
	case rec == nil:
	case t.refusesRivals(rec):
		// An ADD that is under way is a rival too, and is not in the digest.
		pending, _, err := t.Store.All(ledger.Pending)
		s.Attachments = append(s.Attachments, t.inEffect(pending)...)
		return s, err == nil
	case rec.Phase == model.Removing && s.Find(rec.Key()) == nil:
		// An ADD is being rolled back, and takes its intent along.
		if intent, _ := t.Store.Get(ledger.Pending, rec.Key()); intent != nil && intent.Phase == model.Adding {
			s.Attachments = append(s.Attachments, intent)
		}
	}
	return s, true
}

// sharesNothing reports whether the record has no rules but ours, and no address or port in common
// with another container. Only then does the sample show all that depends on it.
func (t *transaction) sharesNothing(d *difference) bool {
	if d.record == nil {
		return true
	}
	if d.record.Phase == model.Adding { // it asks for no rule of its own yet
		return !t.refusesRivals(d.record) || !t.cache.digest.Overlaps(d.record)
	}
	return !slices.ContainsFunc([]*model.Attachment{d.earlier, d.record}, func(rec *model.Attachment) bool {
		return rec != nil && (rec.StockRules || rec.Ports.Opaque || t.cache.digest.Overlaps(rec))
	})
}

// keepsSharedState reports whether the edits leave the networks, and all that containers share, as they are.
func (t *transaction) keepsSharedState(d *difference, from wholeState) bool {
	if !reflect.DeepEqual(d.Before.Networks, d.After.Networks) || !reflect.DeepEqual(from.Shared(), d.to.Shared()) {
		return false
	}
	if d.record != nil && d.Before.Network(d.record.Network.Name) == nil {
		return false
	}
	// The first container's delegate may turn forwarding on, and the transit table must be written before that.
	if from.Links.DelegateForwards && len(d.Before.In(model.Attached)) == 0 {
		return false
	}
	return !t.cache.digest.Firewalld || zoningOf(d.Before).Equal(zoningOf(d.After))
}

// diffTables fills in the set elements that change. It reports whether the nftables tables differ in
// nothing else, and whether none of those elements has an owner outside the sample.
func (d *difference) diffTables(from wholeState, owners nft.Owners) (ok bool) {
	before := nftables.Tables(from.Rules)
	after := nftables.Tables(d.to.Rules)
	d.elements, ok = nft.Between(before, after)
	if !ok {
		return false
	}
	for i, wants := range d.to.features {
		elements, ok := nft.Between(from.features[i].Tables.Want, wants.Tables.Want)
		if !ok {
			return false
		}
		d.featureElements = append(d.featureElements, elements)
		d.elements = append(d.elements, elements...)
		before = append(before, from.features[i].Tables.Want...)
		after = append(after, wants.Tables.Want...)
	}
	d.owners, ok = owners.Replace(before, after)
	return ok
}

func (d *difference) diffSyncers(from wholeState) {
	for i, wants := range d.to.features {
		if wants.Close != nil && !reflect.DeepEqual(from.features[i].Close, wants.Close) {
			d.closing = append(d.closing, wants.Close)
		}
		if wants.Open != nil && !reflect.DeepEqual(from.features[i].Open, wants.Open) {
			d.opening = append(d.opening, wants.Open)
		}
	}
}

// diffRecord fills in the record's own links and ports. linksMade says that the links need no look.
func (d *difference) diffRecord(from wholeState, linksMade bool) {
	if d.record == nil || d.record.Phase == model.Adding {
		return
	}
	var left model.Links
	left.Unused.Routes = slices.DeleteFunc(slices.Clone(d.to.Links.Unused.Routes), func(route model.Route) bool {
		return slices.Contains(from.Links.Unused.Routes, route)
	})
	d.closing = append(d.closing, &hostnet.Syncer{Want: left})
	if !linksMade {
		d.opening = append(d.opening, &hostnet.Syncer{Want: desired.OwnLinks(d.record)})
	}
	if d.earlier != nil && d.earlier.Phase == model.Attached {
		d.portsBefore = d.earlier.PortSets()
	}
	if d.record.Phase == model.Attached {
		d.portsAfter = d.record.PortSets()
	}
}

// changesHost reports whether there is anything to write to the kernel, or to note in the digest.
func (d *difference) changesHost() bool {
	changesReady := d.record != nil && d.record.Phase != model.Adding
	changesElements := slices.ContainsFunc(d.elements, func(e nft.Difference) bool { return !e.Empty() })
	return changesReady || changesElements || len(d.closing) > 0 || len(d.opening) > 0
}
