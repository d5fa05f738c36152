package pool

import (
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad"
)

func mustAcquire(t *testing.T, n Node, req Request) netip.Addr {
	t.Helper()
	addrs, err := n.Acquire(t.Context(), req)
	if err != nil {
		t.Fatal(err)
	}
	return addrs[0]
}

func TestRequestsDoNotGrowUpToTheLastAddress(t *testing.T) {
	store, set := newMemory(), span("10.0.0.0/22", "10.0.0.1", "10.0.3.254")
	n := newNode(store, newNotebook(), 1)
	given := map[netip.Addr]bool{}
	for i := range 1021 {
		store.Requests.Store(0)
		given[mustAcquire(t, n, request(strconv.Itoa(i), set))] = true
		// A probe, the survey's two, the block's two, and two to note it as full.
		if store.Requests.Load() > 7 {
			t.Fatalf("ADD %d took %d requests", i, store.Requests.Load())
		}
	}
	if len(given) != 1021 || given[set[0].Gateway] {
		t.Errorf("%d distinct addresses, want all 1021 but the gateway", len(given))
	}
	store.Requests.Store(0)
	if _, err := n.Acquire(t.Context(), request("extra", set)); !errors.Is(err, ErrExhausted) || store.Requests.Load() > 4 {
		t.Errorf("a full pool gave %v after %d requests", err, store.Requests.Load())
	}

	// The release leaves the note that its block is full, which must not hide it.
	freed, _ := n.Journal.Live(Attachment{"500", "eth0"})
	_ = n.Journal.Withdraw(freed.Holder.Attachment)
	if _, err := n.Settle(t.Context()); err != nil {
		t.Fatal(err)
	}
	if got := mustAcquire(t, n, request("extra", set)); got != freed.Addrs[0] {
		t.Errorf("got %s, want the freed %s", got, freed.Addrs[0])
	}
}

// Neither writes that free nothing nor a change of the ranges may make a node search
// the full blocks again.
func TestFullBlocksStayKnown(t *testing.T) {
	store, set := newMemory(), span("10.0.0.0/20", "10.0.0.1", "10.0.3.255")
	n := newNode(store, newNotebook(), 1)
	for i := range 1022 {
		req := request(strconv.Itoa(i), set)
		req.Name = Name{"default", strconv.Itoa(i)}
		mustAcquire(t, n, req)
	}
	for i := range 100 {
		req := request(strconv.Itoa(i), set)
		req.Name = Name{"default", strconv.Itoa(i)}
		mustAcquire(t, n, req)
		if i%2 == 0 {
			_ = n.Journal.Withdraw(req.Holder.Attachment)
			_, _ = n.Settle(t.Context())
		}
	}
	for i := range 20 {
		store.Requests.Store(0)
		mustAcquire(t, n, request("new"+strconv.Itoa(i), span("10.0.0.0/20", "10.0.0.1", "10.0.4.50")))
		if store.Requests.Load() > 5 {
			t.Errorf("ADD %d took %d requests", i, store.Requests.Load())
		}
	}
}

func TestHugeRangeUsesFewVariables(t *testing.T) {
	store, set := newMemory(), span("fd00::/64", "fd00::1", "fd00::ffff:ffff:ffff:ffff")
	n := newNode(store, newNotebook(), 1)
	for i := range 1000 {
		mustAcquire(t, n, request(strconv.Itoa(i), set))
	}
	if len(store.Versions) > window {
		t.Errorf("%d variables, want at most %d", len(store.Versions), window)
	}
}

func TestFreedAddressRests(t *testing.T) {
	n, set := newNode(newMemory(), newNotebook(), 1), span("10.0.0.0/24", "10.0.0.2", "10.0.0.4")
	for _, want := range []string{"10.0.0.2", "10.0.0.3", "10.0.0.4", "10.0.0.2"} {
		if got := mustAcquire(t, n, request("c", set)); got.String() != want {
			t.Errorf("got %s, want %s", got, want)
		}
		_ = n.Journal.Withdraw(Attachment{"c", "eth0"})
		_, _ = n.Settle(t.Context())
	}
}

func TestLongestLabelsFitNomadsLimits(t *testing.T) {
	const prefix = "fd00:1111:2222:3333:4444:5555:6666:"
	n, set := newNode(newMemory(), newNotebook(), 1), span("fd00::/8", prefix+"7700", prefix+"773f")
	long := strings.Repeat("<\x01é", 200)
	n.Network = strings.Repeat("a.b", 80)
	for i := range blockSize {
		req := request(strconv.Itoa(i)+long, set)
		req.Holder.IfName, req.Holder.Node, req.Holder.Job, req.Holder.Since = long, long, long, time.Now()
		req.Name = Name{strings.Repeat("n", 128), strings.Repeat("l", 61) + strconv.Itoa(10+i)}
		mustAcquire(t, n, req)
	}
}

func TestNoStateOfAHolderFreesItsAddress(t *testing.T) {
	set := span("10.0.0.0/24", "10.0.0.2", "10.0.0.2")
	for _, state := range []nomad.State{nomad.Running, nomad.Lost, nomad.Disconnected, nomad.Forgotten, nomad.Stopped} {
		for refusal, wish := range map[cnierr.Code]func(*Request){
			cnierr.NoAddress:    func(*Request) {},
			cnierr.AddressTaken: func(r *Request) { r.Fixed = []netip.Addr{set[0].First} },
			cnierr.Retry:        func(r *Request) { r.Name = Name{"default", "db"} },
		} {
			synctest.Test(t, func(t *testing.T) {
				store, old, heir := newMemory(), request("old", set), request("heir", set)
				wish(&old)
				wish(&heir)
				mustAcquire(t, newNode(store, newNotebook(), 1), old)
				store.states["old"] = state
				_, err := newNode(store, newNotebook(), 2).Acquire(t.Context(), heir)
				if err == nil || cnierr.CodeOf(err) != refusal {
					t.Errorf("holder %s, refusal %d: got %v", state, refusal, err)
				}
			})
		}
	}
}

func TestOperatorsRelease(t *testing.T) {
	store, set := newMemory(), span("10.0.0.0/24", "10.0.0.2", "10.0.0.9")
	first, second := newNode(store, newNotebook(), 1), newNode(store, newNotebook(), 2)
	old, heir := request("old", set), request("heir", set)
	old.Name, heir.Name = Name{"default", "db"}, Name{"default", "db"}
	addr := mustAcquire(t, first, old)
	before, _ := second.Entries(t.Context())
	if err := second.Release(t.Context(), before[0]); err != nil {
		t.Fatal(err)
	}
	if got := mustAcquire(t, second, heir); got != addr {
		t.Errorf("the name moved to %s, want %s", got, addr)
	}
	// Neither the old node, back from the dead, nor a second release harms the heir.
	first.LAN = segment{judge: func(*Claim) liveness.Verdict { return liveness.Unknown }}
	if _, err := first.Acquire(t.Context(), old); cnierr.CodeOf(err) != cnierr.Retry {
		t.Errorf("the old holder's repeated ADD gave %v", err)
	}
	_ = second.Release(t.Context(), before[0])
	if after, _ := second.Entries(t.Context()); len(after) != 1 || after[0].Holder.ContainerID != "heir" {
		t.Errorf("the leases are %+v", after)
	}
}

func TestUnknownFormatIsLeftAlone(t *testing.T) {
	store, set := newMemory(), span("10.0.0.0/24", "10.0.0.2", "10.0.0.9")
	n := newNode(store, newNotebook(), 1)
	path := n.blockPath(set[0].First)
	for _, items := range []map[string]string{{"version": "2", "data": "{}"}, {"version": "1", "data": "{"}} {
		index, _ := store.Put(t.Context(), path, items)
		_, err := n.Acquire(t.Context(), request("c", set))
		if cnierr.CodeOf(err) != cnierr.Decode || !strings.Contains(err.Error(), path) || store.Index != index {
			t.Errorf("%v: got %v, and the index went from %d to %d", items, err, index, store.Index)
		}
	}
}

func TestBlocksAtTheEdges(t *testing.T) {
	set := slices.Concat(span("255.255.255.0/24", "255.255.255.130", "255.255.255.140"), span("255.255.255.0/24", "255.255.255.150", "255.255.255.255"))
	want := []netip.Addr{netip.MustParseAddr("255.255.255.128"), netip.MustParseAddr("255.255.255.192")}
	if got := slices.Collect(set.blocks()); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
