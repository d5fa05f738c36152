package pool

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"iter"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"

	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/nomadtest"
)

var seeds = flag.Uint64("seeds", 150, "how many interleavings to try")

// TestInterleavings runs calls from three nodes one request at a time, in a seeded
// order, while requests are lost, repeated, stale or applied late and calls are
// killed. The pool is tiny, so that all of them fight over the same addresses. With every
// third seed the store is also restored from snapshots, and wiped.
func TestInterleavings(t *testing.T) {
	seen := map[string]int{}
	for seed := range *seeds {
		synctest.Test(t, func(t *testing.T) {
			w := &world{t: t, seed: seed, store: newMemory(), bound: map[Name][]netip.Addr{}, behind: map[*notebook]bool{}}
			w.Faults = &nomadtest.Faults{Store: w.store.Memory, Rand: rand.New(rand.NewPCG(seed, 1)), Seen: seen}
			w.run()
		})
		if t.Failed() {
			return
		}
	}
	for _, event := range []string{"added", "repeated", "name moved", "exhausted", "killed", "stale read", "answer lost", "late write applied", "late write void", "restored", "answered", "reviewed"} {
		if seen[event] == 0 {
			t.Errorf("no run had the event %q", event)
		}
	}
	t.Log(seen)
}

// Each set straddles two blocks.
var worldSets = []Set{span("10.0.0.0/24", "10.0.0.61", "10.0.0.66"), span("fd00::/64", "fd00::3d", "fd00::43")}

type container struct {
	req     Request
	journal *notebook
	// using is the truth: the addresses on its interface.
	using []netip.Addr
	busy  bool
}

type world struct {
	*nomadtest.Faults
	t          *testing.T
	seed       uint64
	store      *memory
	journals   []*notebook
	containers []*container
	calls      []func() (struct{}, bool)
	bound      map[Name][]netip.Addr
	started    int
	processes  []*process
	snapshots  []func()
	// restored is set by the first restore. behind has the nodes that have not reviewed their claims since the last.
	restored bool
	behind   map[*notebook]bool
}

func (w *world) failf(format string, args ...any) {
	w.t.Errorf("seed %d: %s", w.seed, fmt.Sprintf(format, args...))
}

func (w *world) run() {
	w.journals = []*notebook{newNotebook(), newNotebook(), newNotebook()}
	for step := 0; step < 600 || len(w.calls) > 0; step++ {
		switch {
		case w.seed%3 == 0 && step%50 == 0 && step < 600:
			w.saveOrRestore()
		case len(w.Late) > 0 && w.Chance(5):
			w.Deliver()
		case len(w.calls) == 0 || (step < 600 && len(w.calls) < 5 && w.Chance(25)):
			w.begin()
		default:
			i := w.Rand.IntN(len(w.calls))
			if _, more := w.calls[i](); !more {
				w.calls = slices.Delete(w.calls, i, i+1)
			}
		}
	}
	if w.restored {
		w.checkLeasesAreBack()
	}
	w.checkNothingIsLeft()
}

// saveOrRestore takes a snapshot, or goes back to one. The first is of the empty store. A restore
// ends the calls that are under way, whose addresses nobody could answer for yet.
func (w *world) saveOrRestore() {
	if len(w.snapshots) == 0 || w.Chance(60) {
		w.snapshots = append(w.snapshots, w.store.snapshot())
		return
	}
	w.snapshots[w.Rand.IntN(len(w.snapshots))]()
	w.restored = true
	w.Seen["restored"]++
	for _, journal := range w.journals {
		w.behind[journal] = true
	}
	for _, p := range w.processes {
		p.Killed = true
	}
}

// node returns a node whose LAN tells the truth.
func (w *world) node(cluster Cluster, journal Journal, seed uint64) Node {
	n := newNode(cluster, journal, seed)
	n.LAN = segment{users: func(addr netip.Addr) (ids []string) {
		for _, c := range w.containers {
			if slices.Contains(c.using, addr) {
				ids = append(ids, c.req.Holder.ContainerID)
				w.Seen["answered"]++
			}
		}
		return ids
	}}
	return n
}

// reviewEverywhere lets the last writes land, and then has each node review its claims undisturbed.
// In the first round one may still wait for another to give a lease up.
func (w *world) reviewEverywhere() {
	for len(w.Late) > 0 {
		w.Deliver()
	}
	for _, journal := range w.journals {
		_, _ = w.node(w.store, journal, 0).Review(w.t.Context())
		_, _ = w.node(w.store, journal, 0).Settle(w.t.Context())
	}
	for _, journal := range w.journals {
		if _, err := w.node(w.store, journal, 0).Review(w.t.Context()); err != nil {
			w.failf("%v", err)
		}
	}
}

func (w *world) checkLeasesAreBack() {
	w.reviewEverywhere()
	entries, _ := newNode(w.store, nil, 0).Entries(w.t.Context())
	for _, c := range w.containers {
		for _, addr := range c.using {
			want := Entry{addr, c.journal.live[c.req.Holder.Attachment].stored()}
			if !slices.Contains(entries, want) {
				w.failf("%s uses %s without a lease", c.req.Holder, addr)
			}
		}
	}
}

// spawn starts a process, which runs up to its next request each time it is chosen.
func (w *world) spawn(journal *notebook, c *container, body func(Node)) {
	c.busy = true
	next, _ := iter.Pull(func(yield func(struct{}) bool) {
		p := &process{&nomadtest.Process{Faults: w.Faults, Yield: yield}, journal, w.store}
		w.processes = append(w.processes, p)
		n := w.node(p, p, w.Rand.Uint64())
		if w.behind[journal] {
			// As in the plugin, a call goes on after a review that has failed.
			if _, err := n.Review(w.t.Context()); err == nil && !p.Killed {
				w.Seen["reviewed"]++
				w.behind[journal] = false
			}
		}
		body(n)
		c.busy = false
	})
	w.calls = append(w.calls, next)
}

func (w *world) begin() {
	ctx, journal := w.t.Context(), w.journals[w.Rand.IntN(len(w.journals))]
	idle := slices.DeleteFunc(slices.Clone(w.containers), func(c *container) bool { return c.busy })
	if len(idle) == 0 || (len(w.containers) < 8 && w.Chance(45)) {
		w.add(w.newContainer(journal))
		return
	}
	c := idle[w.Rand.IntN(len(idle))]
	id, allocation := c.req.Holder.ContainerID, c.req.Holder.IsAllocation()
	switch roll := w.Rand.IntN(100); {
	case roll < 25:
		w.add(c)
	case roll < 60: // DEL, after which the same ID may be added again
		c.using = nil
		_ = c.journal.Withdraw(c.req.Holder.Attachment)
		w.spawn(c.journal, c, func(n Node) { _, _ = n.Settle(ctx) })
		if w.Chance(70) {
			w.remove(c)
		}
	case roll < 82 && allocation: // whatever Nomad says, no DEL has come and it keeps its addresses
		w.store.states[id] = []nomad.State{nomad.Stopped, nomad.Lost, nomad.Disconnected, nomad.Forgotten}[w.Rand.IntN(4)]
	default:
		w.spawn(journal, &container{}, func(n Node) { _, _ = n.Settle(ctx) })
	}
}

func (w *world) remove(c *container) {
	w.containers = slices.DeleteFunc(w.containers, func(other *container) bool { return other == c })
}

func (w *world) newContainer(journal *notebook) *container {
	w.started++
	// All nodes have the same host name, which must not matter.
	c := &container{req: request(strconv.Itoa(w.started), worldSets...), journal: journal}
	w.store.states[c.req.Holder.ContainerID] = nomad.Running
	twin := func(other *container) bool { return other.journal == journal && !other.req.Holder.IsAllocation() }
	if w.Chance(25) && !slices.ContainsFunc(w.containers, twin) && journal.live[Attachment{"1", "eth1"}].Netns == "" {
		// No allocation, though it has the ID of one, and the same on every node.
		c.req.Holder, c.req.Netns = Holder{Attachment: Attachment{"1", "eth1"}}, "/run/netns/1"
	}
	switch roll := w.Rand.IntN(100); {
	case roll < 40:
		c.req.Name = Name{[]string{"default", "other"}[w.Rand.IntN(2)], "db"}
	case roll < 55:
		c.req.Fixed = []netip.Addr{netip.AddrFrom4([4]byte{10, 0, 0, byte(61 + w.Rand.IntN(6))})}
	}
	w.containers = append(w.containers, c)
	return c
}

func (w *world) add(c *container) {
	w.spawn(c.journal, c, func(n Node) {
		addrs, err := n.Acquire(w.t.Context(), c.req)
		if errors.Is(err, ErrExhausted) {
			w.Seen["exhausted"]++
		}
		if err == nil {
			w.checkResult(c, addrs)
			c.using = addrs
		}
	})
}

func (w *world) checkResult(c *container, addrs []netip.Addr) {
	for i, set := range worldSets {
		if !set.Has(addrs[i]) || (i < len(c.req.Fixed) && addrs[i] != c.req.Fixed[i]) {
			w.failf("asked for %v, got %v", c.req.Fixed, addrs)
		}
	}
	for _, other := range w.containers {
		if other != c && slices.ContainsFunc(addrs, func(a netip.Addr) bool { return slices.Contains(other.using, a) }) {
			w.failf("%s got %v while %s uses %v", c.req.Holder, addrs, other.req.Holder, other.using)
		}
	}
	if w.restored {
		// A name that is asked for before its node has written it back gets a new address.
		clear(w.bound)
	}
	for name, reserved := range w.bound {
		if name != c.req.Name && slices.ContainsFunc(addrs, func(a netip.Addr) bool { return slices.Contains(reserved, a) }) {
			w.failf("%s got %v, but %s stands for %v", c.req.Holder, addrs, name, reserved)
		}
	}
	event, want := "added", addrs
	if c.using != nil {
		event, want = "repeated", c.using
	} else if w.bound[c.req.Name] != nil {
		event, want = "name moved", w.bound[c.req.Name]
	}
	if w.Seen[event]++; !slices.Equal(addrs, want) {
		w.failf("%s: got %v, want %v", event, addrs, want)
	}
	if !c.req.Name.IsZero() {
		w.bound[c.req.Name] = addrs
	}
}

// checkNothingIsLeft deletes every container, and only then lets the last writes land.
func (w *world) checkNothingIsLeft() {
	ctx := w.t.Context()
	var n Node
	for _, journal := range w.journals {
		for attachment := range journal.live {
			_ = journal.Withdraw(attachment)
		}
		n = newNode(w.store, journal, 0)
		if _, err := n.Settle(ctx); err != nil || len(journal.withdrawn) > 0 {
			w.failf("%d claims are not settled: %v", len(journal.withdrawn), err)
		}
	}
	if w.restored {
		w.reviewEverywhere()
	}
	for _, write := range w.Late {
		write()
	}
	entries, err := n.Entries(ctx)
	if err != nil {
		w.failf("%v", err)
	}
	reserved := map[Name][]netip.Addr{}
	for _, entry := range entries {
		if reserved[entry.Name] = append(reserved[entry.Name], entry.Addr); entry.Held() || entry.Name.IsZero() {
			w.failf("%s has leaked: %+v", entry.Addr, entry.Lease)
		}
	}
	if w.restored {
		return
	}
	for _, name := range []Name{{"default", "db"}, {"other", "db"}} {
		if b, _, _ := load[binding](ctx, n.Pool, n.namePath(name)); !slices.Equal(b.Addrs, reserved[name]) {
			w.failf("%s stands for %v, but %v is reserved for it", name, b.Addrs, reserved[name])
		}
	}
}

// process is one call's faulty view of the cluster, and of its node's journal.
type process struct {
	*nomadtest.Process
	*notebook
	store *memory
}

func (p *process) State(ctx context.Context, id string) (nomad.State, error) {
	state, _ := p.store.State(ctx, id)
	return state, p.Travel()
}

func (p *process) Withdraw(a Attachment) error {
	if p.Killed {
		return nomadtest.ErrTimeout
	}
	return p.notebook.Withdraw(a)
}
