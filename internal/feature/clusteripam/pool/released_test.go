package pool

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/internal/nomad"
)

// The networks of the fixture, and its one Nomad allocation.
const (
	releasedNetwork     = "lan.prod"
	releasedLongNetwork = "long-long-long-long-long-long-long-long-long-long-long-long-name"
	releasedAllocation  = "50ab1399-0cc9-1b50-afa0-baf55520306c"
)

var releasedSets = []Set{
	span("192.0.2.0/24", "192.0.2.124", "192.0.2.129"),
	span("2001:db8:1::/64", "2001:db8:1::100", "2001:db8:1::110"),
}

// releasedNode returns a node whose cluster holds the variables that commit 5d4da51
// wrote to a Nomad server, in the calls of test/cluster/released_test.go. Never edit
// that file: a cluster keeps its variables across an upgrade.
func releasedNode(t *testing.T, network string) (Node, *memory) {
	t.Helper()
	data, err := os.ReadFile("testdata/v1/variables.json")
	if err != nil {
		t.Fatal(err)
	}
	var variables map[string]nomad.Variable
	if err := json.Unmarshal(data, &variables); err != nil {
		t.Fatal(err)
	}
	store := newMemory()
	for name, v := range variables {
		store.Versions[name], store.Index = []nomad.Variable{v}, max(store.Index, v.Index)
	}
	n := newNode(store, newNotebook(), 1)
	n.Network = network
	return n, store
}

func TestReleasedLeasesAreReadWhole(t *testing.T) {
	const (
		plain   = "name=/ VQ4JTXZSDDPHNYXJOYLXZUPWLY plain@eth0 on node-a since 2026-12-25T15:37:21Z job="
		cache   = "name=prod/cache"
		offline = "name=/ INR7KYJJFSR3FWNXCRZ74UUT4Y offline@eth0 on node-a since 2026-12-25T15:37:21Z job="
		db      = "name=default/db YQTZ3AKDCOYEGDR7XZSIV7AJV7 " + releasedAllocation + "@eth0 on node-a since 2026-12-25T15:37:22Z job=default/shop"
	)
	for network, want := range map[string][]string{
		releasedNetwork: {
			"192.0.2.124 " + plain, "192.0.2.125 " + cache, "192.0.2.126 " + offline, "192.0.2.127 " + db,
			"2001:db8:1::100 " + plain, "2001:db8:1::101 " + cache, "2001:db8:1::102 " + offline, "2001:db8:1::103 " + db,
		},
		releasedLongNetwork: {"192.0.2.100 name=/ VHOLNH2B7AS5DN7J3E3UDKZVWO plain@eth0 on node-a since 2026-12-25T15:37:21Z job="},
	} {
		n, _ := releasedNode(t, network)
		entries, err := n.Entries(t.Context())
		var got []string
		for _, e := range entries {
			line := fmt.Sprintf("%s name=%s", e.Addr, e.Name)
			if h := e.Holder; e.Held() {
				line += fmt.Sprintf(" %s %s@%s on %s since %s job=%s", h.Claim, h.ContainerID, h.IfName, h.Node, h.Since.Format(time.RFC3339Nano), h.Job)
			}
			got = append(got, line)
		}
		if err != nil || !slices.Equal(got, want) {
			t.Errorf("%s: %v\n got %q\nwant %q", network, err, got, want)
		}
	}
}

// Nodes are upgraded one by one, so the release goes on reading what this code writes.
func TestReleasedVariablesAreRewrittenUnchanged(t *testing.T) {
	n, store := releasedNode(t, releasedNetwork)
	names, err := store.List(t.Context(), Root)
	if err != nil || len(names) == 0 {
		t.Fatalf("variables: %v, %v", names, err)
	}
	for name := range names {
		before := store.Latest(name)
		switch {
		case strings.Contains(name, "/blocks/"):
			_, err = update(t.Context(), n.Pool, name, func(*block, uint64) error { return nil })
		case strings.Contains(name, "/names/"):
			_, err = update(t.Context(), n.Pool, name, func(*binding, uint64) error { return nil })
		case path.Base(name) == "full":
			_, err = update(t.Context(), n.Pool, name, func(*fullBlocks, uint64) error { return nil })
		}
		after := store.Latest(name)
		if err != nil || after.Index == before.Index || after.Items["version"] != before.Items["version"] || after.Items["data"] != before.Items["data"] {
			t.Errorf("%s: %v\n got %v\nwant %v", name, err, after, before)
		}
	}
}

func TestReleasedLeasesDecideNewOnes(t *testing.T) {
	n, store := releasedNode(t, releasedNetwork)
	store.states[releasedAllocation] = nomad.Running
	for _, c := range []struct {
		id   string
		name Name
		want string
	}{
		{"first", Name{}, "2001:db8:1::104]"},
		{"successor", Name{"prod", "cache"}, "[192.0.2.125 2001:db8:1::101]"},
		{"rival", Name{"default", "db"}, "is held by allocation " + releasedAllocation},
		{"second", Name{}, "2001:db8:1::105]"},
		{"third", Name{}, ErrExhausted.Error()}, // the fixture leaves two IPv4 addresses
	} {
		req := request(c.id, releasedSets...)
		req.Name = c.name
		if got := fmt.Sprint(n.Acquire(t.Context(), req)); !strings.Contains(got, c.want) {
			t.Errorf("%s: got %s, want %s", c.id, got, c.want)
		}
	}
}

func TestReleasedFullBlockIsKnown(t *testing.T) {
	n, _ := releasedNode(t, releasedNetwork)
	for first, want := range map[string]bool{"192.0.2.124": true, "192.0.2.123": false} {
		full := map[netip.Addr]bool{}
		err := n.survey(t.Context(), span("192.0.2.0/24", first, "192.0.2.129"), full)
		if got := full[netip.MustParseAddr("192.0.2.64")]; err != nil || got != want {
			t.Errorf("for a range from %s: full is %v, want %v; %v", first, got, want, err)
		}
	}
}

func TestReleasedLeasesCanBeFreed(t *testing.T) {
	for _, network := range []string{releasedNetwork, releasedLongNetwork} {
		n, _ := releasedNode(t, network)
		entries, err := n.Entries(t.Context())
		if err != nil || len(entries) == 0 {
			t.Fatalf("%s: %v, %v", network, entries, err)
		}
		for _, entry := range entries {
			if err := errors.Join(n.Release(t.Context(), entry), n.Forget(t.Context(), entry)); err != nil {
				t.Error(err)
			}
		}
		if left, err := n.Entries(t.Context()); err != nil || len(left) > 0 {
			t.Errorf("%s: left %v, %v", network, left, err)
		}
	}
}
