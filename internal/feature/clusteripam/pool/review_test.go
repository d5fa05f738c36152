package pool

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model/cnierr"
)

// snapshot returns a function that takes the store back to what it holds now. As in Nomad, later writes get new indexes.
func (m *memory) snapshot() (restore func()) {
	saved := maps.Clone(m.Versions)
	for path, versions := range saved {
		saved[path] = slices.Clip(versions)
	}
	return func() { m.Versions = maps.Clone(saved) }
}

func named(id, label string, set Set) Request {
	req := request(id, set)
	req.Name = Name{"default", label}
	return req
}

func mustDelete(t *testing.T, n Node, id string) {
	t.Helper()
	_ = n.Journal.Withdraw(Attachment{id, "eth0"})
	if _, err := n.Settle(t.Context()); err != nil {
		t.Fatal(err)
	}
}

// expectAfterReviews has the nodes review in turn, twice, since one may have to wait for another. want has "address name holder" for each lease.
func expectAfterReviews(t *testing.T, nodes []Node, want ...string) {
	t.Helper()
	for _, n := range nodes {
		_, _ = n.Review(t.Context())
	}
	for _, n := range nodes {
		if _, err := n.Review(t.Context()); err != nil {
			t.Fatal(err)
		}
	}
	entries, err := nodes[0].Entries(t.Context())
	var got []string
	for _, e := range entries {
		got = append(got, fmt.Sprintf("%s %s %s", e.Addr, e.Name.Label, e.Holder.ContainerID))
	}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %q, %v; want %q", got, err, want)
	}
}

func TestReviewsUndoARestoreInEitherOrder(t *testing.T) {
	set := span("10.0.0.0/24", "10.0.0.2", "10.0.0.9")
	store := newMemory()
	wipe := store.snapshot()
	a, b := newNode(store, newNotebook(), 1), newNode(store, newNotebook(), 2)
	mustAcquire(t, a, named("old", "db", set))
	mustAcquire(t, a, request("ended", set))
	mustAcquire(t, a, named("renumbered", "web", set))
	mustDelete(t, a, "renumbered")
	restore := store.snapshot()

	mustDelete(t, a, "old")
	mustDelete(t, a, "ended")
	mustAcquire(t, b, named("heir", "db", set))
	mustAcquire(t, b, named("resting", "cache", set))
	mustDelete(t, b, "resting")
	if err := a.Forget(t.Context(), Entry{netip.MustParseAddr("10.0.0.4"), Lease{Name: Name{"default", "web"}}}); err != nil {
		t.Fatal(err)
	}
	mustAcquire(t, b, named("web", "web", set))

	for _, goBack := range []func(){restore, wipe} {
		for _, nodes := range [][]Node{{a, b}, {b, a}} {
			goBack()
			expectAfterReviews(t, nodes, "10.0.0.2 db heir", "10.0.0.5 cache ", "10.0.0.6 web web")
			for label, want := range map[string]string{"db": "[10.0.0.2]", "cache": "[10.0.0.5]", "web": "[10.0.0.6]"} {
				bound, _, _ := load[binding](t.Context(), a.Pool, a.namePath(Name{"default", label}))
				if got := fmt.Sprint(bound.Addrs); got != want {
					t.Errorf("%s stands for %s, want %s", label, got, want)
				}
			}
		}
	}
}

func TestReviewRespectsAnOperatorsRelease(t *testing.T) {
	set := span("10.0.0.0/24", "10.0.0.2", "10.0.0.2")
	store := newMemory()
	a, b := newNode(store, newNotebook(), 1), newNode(store, newNotebook(), 2)
	mustAcquire(t, a, named("old", "db", set))
	entries, _ := b.Entries(t.Context())
	if err := b.Release(t.Context(), entries[0]); err != nil {
		t.Fatal(err)
	}
	a.LAN = segment{judge: func(*Claim) liveness.Verdict { return liveness.Gone }}
	expectAfterReviews(t, []Node{a}, "10.0.0.2 db ")

	mustAcquire(t, b, named("heir", "db", set))
	// The heir does not answer on the LAN, as while it starts.
	for _, verdict := range []liveness.Verdict{liveness.Unknown, liveness.Alive} {
		a.LAN = segment{judge: func(*Claim) liveness.Verdict { return verdict }}
		const phrase = "still has 10.0.0.2, which is leased to allocation heir"
		if _, err := a.Review(t.Context()); err == nil || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v, want %q", err, phrase)
		}
		entries, _ = b.Entries(t.Context())
		if got := entries[0].Holder.ContainerID; got != "heir" {
			t.Errorf("the holder is %s, want the heir", got)
		}
	}
}

func TestAddressMovesOnceItsUserHasLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		set := span("10.0.0.0/24", "10.0.0.2", "10.0.0.9")
		n := newNode(newMemory(), newNotebook(), 1)
		addr := mustAcquire(t, n, named("old", "db", set))
		mustDelete(t, n, "old")

		n.LAN = segment{users: func(netip.Addr) []string { return []string{"a stranger"} }}
		if _, err := n.Acquire(t.Context(), named("heir", "db", set)); cnierr.CodeOf(err) != cnierr.Retry {
			t.Errorf("while a stranger has the address: %v", err)
		}
		left := time.Now().Add(time.Second)
		n.LAN = segment{users: func(netip.Addr) []string {
			if time.Now().Before(left) {
				return []string{"the old holder"}
			}
			return nil
		}}
		if got := mustAcquire(t, n, named("heir", "db", set)); got != addr || time.Now().Before(left) {
			t.Errorf("got %s, %s before its user left; want %s", got, time.Until(left), addr)
		}
	})
}
