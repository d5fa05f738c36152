package ledger_test

import (
	"errors"
	"net/netip"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/host/ledger"
)

func TestOnlyNotesThatRemainAreHeld(t *testing.T) {
	store := ledger.Store{Dir: t.TempDir()}
	addr, other := netip.MustParseAddr("fd00::2"), netip.MustParseAddr("fd00::20")
	first := ledger.FlowMarker{Addr: addr, Tag: "first"}
	second := ledger.FlowMarker{Addr: addr, Tag: "second"}
	unrelated := ledger.FlowMarker{Addr: other, Tag: "first"}
	if err := errors.Join(store.PutFlowMarker(first), store.PutFlowMarker(unrelated)); err != nil {
		t.Fatal(err)
	}

	// A next owner comes and leaves before the first teardown gets to its flows.
	found := store.FlowMarkersOn([]netip.Addr{addr})
	if err := errors.Join(store.RemoveFlowMarkers(found), store.PutFlowMarker(second)); err != nil {
		t.Fatal(err)
	}
	var held []ledger.FlowMarker
	err := store.HoldFlowMarkers([]ledger.FlowMarker{first, unrelated}, func(notes []ledger.FlowMarker) error {
		held = notes
		return nil
	})
	if err != nil || !slices.Equal(held, []ledger.FlowMarker{unrelated}) {
		t.Errorf("the first teardown holds %v, want only %v: %v", held, unrelated, err)
	}
}

func TestStoppedHolderDoesNotKeepANote(t *testing.T) {
	store := ledger.Store{Dir: t.TempDir()}
	note := ledger.FlowMarker{Addr: netip.MustParseAddr("10.0.0.2"), Tag: "first"}
	if err := store.PutFlowMarker(note); err != nil {
		t.Fatal(err)
	}
	err := store.HoldFlowMarkers([]ledger.FlowMarker{note}, store.RemoveFlowMarkers)
	if left := store.FlowMarkersOn([]netip.Addr{note.Addr}); err != nil || len(left) > 0 {
		t.Errorf("%v is left: %v", left, err)
	}
}
