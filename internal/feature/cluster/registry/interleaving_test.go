package registry

import (
	"errors"
	"flag"
	"fmt"
	"iter"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad/journal"
	"nomad-bridge-cni/internal/nomad/nomadtest"
)

var seeds = flag.Uint64("seeds", 150, "interleavings to try")

// fourSlots is too small for the nodes that want to join.
var fourSlots = topology.Cluster{Tunnel: topology.TunnelAuto, VNI: 1, Port: 4789, Ranges: []topology.Range{
	{Subnet: netip.MustParsePrefix("10.64.0.0/22"), NodePrefix: 24}, {Subnet: netip.MustParsePrefix("fd64::/48"), NodePrefix: 64},
}}

func registry(store journal.Store, c topology.Cluster, seed uint64) Registry {
	return Registry{Store: store, Network: "mesh", Cluster: c, Rand: rand.New(rand.NewPCG(seed, 0))}
}

func newNode(i int) topology.Node {
	return topology.Node{ID: fmt.Sprint("id", i), Name: "same", Addrs: []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("192.0.%d.%d/16", i/250, 1+i%250))}, MTU: 1500, Release: "2.0.0", Lists: true}
}

// TestInterleavings has agents start, die and be released in random order, while requests and
// answers are lost, reads are stale and writes arrive late.
func TestInterleavings(t *testing.T) {
	seen := map[string]int{}
	for seed := range *seeds {
		synctest.Test(t, func(t *testing.T) {
			w := &world{t: t, Faults: &nomadtest.Faults{Store: nomadtest.NewMemory(), Rand: rand.New(rand.NewPCG(seed, 2)), Seen: seen}}
			w.run()
		})
		if t.Failed() {
			t.Fatalf("seed %d", seed)
		}
	}
	for _, event := range []string{"claimed", "kept", "full", "taken", "released", "killed", "stale read", "answer lost", "late write applied", "late write void"} {
		if seen[event] == 0 {
			t.Errorf("no seed has led to %q", event)
		}
	}
}

type machine struct {
	// Node has the subnets that are on its disk.
	topology.Node
	// inUse is false from the operator's word that it is gone, until its agent has made sure again.
	inUse, busy bool
}

type world struct {
	*nomadtest.Faults
	t        *testing.T
	machines []*machine
	calls    []func() (struct{}, bool)
}

func (w *world) run() {
	for i := range 6 {
		w.machines = append(w.machines, &machine{Node: newNode(i)})
	}
	for step := 0; step < 400 || len(w.calls) > 0; step++ {
		switch {
		case len(w.Late) > 0 && w.Chance(5):
			w.Deliver()
		case len(w.calls) == 0 || (step < 400 && len(w.calls) < 5 && w.Chance(25)):
			w.begin(w.machines[w.Rand.IntN(len(w.machines))])
		default:
			i := w.Rand.IntN(len(w.calls))
			if _, more := w.calls[i](); !more {
				w.calls = slices.Delete(w.calls, i, i+1)
			}
		}
		w.checkHolders()
	}
}

func (w *world) begin(m *machine) {
	if m.busy {
		return
	}
	work := w.join
	if m.busy = true; m.Subnets != nil && w.Chance(35) {
		m.inUse, work = false, w.release
	}
	next, _ := iter.Pull(func(yield func(struct{}) bool) {
		d := Open(registry(&nomadtest.Process{Faults: w.Faults, Yield: yield}, fourSlots, w.Rand.Uint64()), nil)
		if d.Refresh(w.t.Context()) == nil {
			work(d, m)
		}
		m.busy = false
	})
	w.calls = append(w.calls, next)
}

func (w *world) join(d *Directory, m *machine) {
	held, err := d.Hold(w.t.Context(), m.Node, topology.Workload{})
	_, full := errors.AsType[topology.Problem](err)
	switch _, taken := errors.AsType[TakenError](err); {
	case full:
		w.Seen["full"]++
	case taken:
		w.Seen["taken"]++
		m.Subnets, m.inUse = nil, false
	case err == nil:
		w.Seen[map[bool]string{true: "claimed", false: "kept"}[m.Subnets == nil]]++
		m.Subnets, m.inUse = held.Subnets, true
	}
}

func (w *world) release(d *Directory, m *machine) {
	if d.Release(w.t.Context(), m.Node) == nil {
		w.Seen["released"]++
	}
}

// checkHolders fails unless the servers have each subnet that is in use in its user's name.
func (w *world) checkHolders() {
	r := registry(w.Store, fourSlots, 0)
	for _, m := range w.machines {
		if !m.inUse {
			continue
		}
		if found := r.read(w.t.Context(), r.NodePath(m.Subnets[0])); found.ID != m.ID || found.Released || !slices.Equal(found.Subnets, m.Subnets) {
			w.t.Errorf("%s uses %v, and the servers have %+v", m.ID, m.Subnets, found)
		}
	}
}
