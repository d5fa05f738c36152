package flows

import (
	"errors"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/internal/model"
)

// Vacate begins the removal of rec's flows, and must come before its addresses are freed.
// The flows may be deleted only after another container has got an address, so it leaves
// the notes by which that container's flows are spared. The result can be used after an error.
func Vacate(store ledger.Store, rec *model.Attachment) (stale model.StaleFlows, err error) {
	stale = model.StaleFlows{Ports: rec.Ports, Former: rec.Addrs(), Tag: rec.Tag}
	notes := notesOf(stale)
	for _, note := range notes {
		err = errors.Join(err, store.PutFlowMarker(note))
	}
	if err != nil {
		stale.Tag = ""
	}

	// By the time of a retry, an address may already have a next owner. The notes come first,
	// so that an owner which is published only after this look will find them.
	successors, _ := store.Successors(rec)
	stale.Former = slices.DeleteFunc(stale.Former, func(addr netip.Addr) bool {
		return successors[addr] != ""
	})
	needed := notesOf(stale)
	needless := slices.DeleteFunc(notes, func(note ledger.FlowMarker) bool { return slices.Contains(needed, note) })
	return stale, errors.Join(err, store.RemoveFlowMarkers(needless))
}

// Departed deletes the flows of an attachment of n that is being removed: at once those that
// lead to it through its mappings, and those that it started once disconnected is closed. The
// peer of such a flow keeps it alive, and with it keeps the host's port from the container's
// replacement.
func Departed(store ledger.Store, stale model.StaleFlows, n model.Network, disconnected <-chan struct{}) error {
	removal := []model.StaleFlows{stale}
	filter := toPorts(stale.Ports.Mappings, n)
	leadsToIt := func(former []netip.Addr) staleness { return misdirected(nil, former) }
	if len(stale.Senders) == 0 {
		err := deleteUnlessTaken(store, removal, filter, leadsToIt)
		return errors.Join(err, store.RemoveFlowMarkers(notesOf(stale)))
	}
	from := fromAddrs(stale.Senders)
	filter.IPv4 = filter.IPv4 || from.IPv4
	filter.IPv6 = filter.IPv6 || from.IPv6
	filter.Sources = from.Sources
	watch := conntrack.StartWatch(filter)
	defer watch.Close()
	var inboundErr error
	if len(filter.Ports) > 0 {
		inboundErr = deleteUnlessTaken(store, removal, watch, leadsToIt)
	}
	<-disconnected
	outboundErr := deleteUnlessTaken(store, removal, watch, startedBy)
	return errors.Join(inboundErr, outboundErr, store.RemoveFlowMarkers(notesOf(stale)))
}

// Inherited deletes the flows that earlier owners of a new attachment's addresses have left,
// if their teardowns have not yet done so. From then on those teardowns delete nothing more.
// Call it after rec has been published, and before its container starts.
func Inherited(store ledger.Store, rec *model.Attachment) error {
	notes := store.FlowMarkersOn(rec.Addrs())
	if len(notes) == 0 {
		return nil
	}
	addrs := addrsOf(notes)
	filter := inFamiliesOf(addrs)
	filter.All = true // the earlier owners' ports are not known here
	abandoned := startedBy(addrs)
	own := firewall.Resolve(rec.PortSets())
	err := deleteStale(filter, func(f conntrack.Connection) bool {
		return abandoned(f) || (leadsTo(f, addrs) && !follows(f, own))
	})
	return errors.Join(err, store.RemoveFlowMarkers(notes))
}

// deleteUnlessTaken lists flows, and deletes those that the selector calls stale. The selector
// is given the former addresses on which no next owner can have started a flow yet. They are
// worked out after the slow listing, and stay so until the flows have been deleted.
func deleteUnlessTaken(
	store ledger.Store,
	removals []model.StaleFlows,
	candidates lister,
	selector func(former []netip.Addr) staleness,
) error {
	flows, listErr := candidates.List()
	if len(flows) == 0 {
		return listErr
	}
	var withoutNotes []netip.Addr
	for _, stale := range removals {
		if stale.Tag == "" {
			withoutNotes = append(withoutNotes, stale.Former...)
		}
	}
	deleteErr := store.HoldFlowMarkers(notesOf(removals...), func(held []ledger.FlowMarker) error {
		former := slices.Concat(withoutNotes, addrsOf(held))
		return deleteAmong(flows, selector(former))
	})
	return errors.Join(listErr, deleteErr)
}

// notesOf returns the notes that Vacate has left for teardowns. One without a tag could leave none.
func notesOf(removals ...model.StaleFlows) (notes []ledger.FlowMarker) {
	for _, stale := range removals {
		if stale.Tag == "" {
			continue
		}
		for _, addr := range stale.Former {
			notes = append(notes, ledger.FlowMarker{Addr: addr, Tag: stale.Tag})
		}
	}
	return notes
}

func addrsOf(notes []ledger.FlowMarker) (addrs []netip.Addr) {
	for _, note := range notes {
		addrs = append(addrs, note.Addr)
	}
	return addrs
}
