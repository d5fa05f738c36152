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
	first := ledger.Vacated{Addr: addr, Tag: "first"}
	second := ledger.Vacated{Addr: addr, Tag: "second"}
	unrelated := ledger.Vacated{Addr: other, Tag: "first"}
	if err := errors.Join(store.PutVacated(first), store.PutVacated(unrelated)); err != nil {
		t.Fatal(err)
	}

	// A next owner comes and leaves before the first teardown gets to its flows.
	found := store.VacatedAmong([]netip.Addr{addr})
	if err := errors.Join(store.RemoveVacated(found), store.PutVacated(second)); err != nil {
		t.Fatal(err)
	}
	var held []ledger.Vacated
	err := store.HoldVacated([]ledger.Vacated{first, unrelated}, func(notes []ledger.Vacated) error {
		held = notes
		return nil
	})
	if err != nil || !slices.Equal(held, []ledger.Vacated{unrelated}) {
		t.Errorf("the first teardown holds %v, want only %v: %v", held, unrelated, err)
	}
}

func TestStoppedHolderDoesNotKeepANote(t *testing.T) {
	store := ledger.Store{Dir: t.TempDir()}
	note := ledger.Vacated{Addr: netip.MustParseAddr("10.0.0.2"), Tag: "first"}
	if err := store.PutVacated(note); err != nil {
		t.Fatal(err)
	}
	err := store.HoldVacated([]ledger.Vacated{note}, store.RemoveVacated)
	if left := store.VacatedAmong([]netip.Addr{note.Addr}); err != nil || len(left) > 0 {
		t.Errorf("%v is left: %v", left, err)
	}
}
