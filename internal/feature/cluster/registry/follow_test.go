package registry

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/nomadtest"
	"nomad-bridge-cni/pkg/portmap"
)

// someWorkload returns containers at a random choice of a node's first addresses, each with a port.
func someWorkload(r *rand.Rand, n topology.Node, addresses int) (w topology.Workload) {
	addr := model.GatewayOf(n.Subnets[0])
	for i := range addresses {
		addr = addr.Next()
		if r.IntN(4) == 0 {
			continue
		}
		job := model.Job{Namespace: "prod", ID: fmt.Sprint("job", r.IntN(3))}
		w.Containers = append(w.Containers, model.Container{Addrs: []netip.Addr{addr}, Job: job})
		at := netip.AddrPortFrom(netip.IPv4Unspecified(), uint16(2000+2*i+r.IntN(2)))
		w.Ports = append(w.Ports, model.MappedPort{Protocol: portmap.TCP, At: at, To: netip.AddrPortFrom(addr, 80)})
	}
	return w
}

// follow does what an agent does when its queries return.
func follow(t *testing.T, d *Directory) {
	t.Helper()
	journal, _, err := d.AwaitJournal(t.Context(), 0)
	must(t, err)
	markers, _, err := d.Channel().AwaitMarkers(t.Context(), 0)
	must(t, err)
	d.HearJournal(journal)
	d.HearMarkers(markers)
	must(t, d.Follow(t.Context()))
}

// knowledge describes all that a directory knows of the nodes, in an order of its own.
func knowledge(d *Directory) (facts []string) {
	for _, e := range d.entries {
		if e.holder() == nil {
			continue
		}
		facts = append(facts, fmt.Sprint(e.latest.Node, e.latest.Sequence))
		for addr, job := range topology.JobsByAddr(e.latest.Jobs) {
			facts = append(facts, fmt.Sprint(addr, job))
		}
		for _, port := range e.latest.Ports {
			facts = append(facts, fmt.Sprint(port))
		}
	}
	slices.Sort(facts)
	return facts
}

func TestManyChangesCostOneRequestAndNoneOfTheLeader(t *testing.T) {
	store, leader, r := nomadtest.NewMemory(), nomadtest.NewMemory(), rand.New(rand.NewPCG(1, 1))
	writer, reader := Open(registry(store, large, 1), nil), Open(registry(store, large, 2), nil)
	for i := range 20 {
		hold(t, writer, newNode(i), nil)
	}
	must(t, writer.Refresh(t.Context()))
	must(t, reader.Refresh(t.Context()))
	clear(reader.Lists)
	for _, n := range writer.Nodes() {
		_, err := writer.Hold(t.Context(), n, someWorkload(r, n, 5))
		must(t, err)
		must(t, writer.Announce(t.Context()))
	}

	reader.Store, reader.AnyServer = leader, store
	store.Requests.Store(0)
	journal, _, err := reader.AwaitJournal(t.Context(), 0)
	must(t, err)
	reader.HearJournal(journal)
	must(t, reader.Follow(t.Context()))
	if store.Requests.Load() != 1 || leader.Requests.Load() != 0 || len(reader.Lists) != 20 {
		t.Errorf("%d requests, and %d of the leader, have brought %d lists", store.Requests.Load(), leader.Requests.Load(), len(reader.Lists))
	}
	if !slices.Equal(knowledge(reader), knowledge(writer)) {
		t.Errorf("the reader knows\n%q\nand the writer\n%q", knowledge(reader), knowledge(writer))
	}
}

// A reader looks now and then, through a server that may lag, while nodes join, change and are released,
// and while the journal overflows or is damaged. In the end a restore takes much of that back.
func TestReadersLoseNothing(t *testing.T) {
	for seed := range *seeds / 10 {
		store, r := nomadtest.NewMemory(), rand.New(rand.NewPCG(seed, 3))
		writer, reader := Open(registry(store, large, seed), nil), Open(registry(store, large, seed+1), nil)
		lagging, restore := nomadtest.NewMemory(), func() {}
		agree := func(when string, d *Directory) {
			if !slices.Equal(knowledge(d), knowledge(writer)) || d.ServersLackAny() || len(d.Problems()) > 0 {
				t.Fatalf("seed %d, %s: %v\n got %q\nwant %q", seed, when, d.Problems(), knowledge(d), knowledge(writer))
			}
		}
		for step := range 120 {
			nodes := writer.Nodes()
			switch action := r.IntN(100); {
			case action < 10 || len(nodes) == 0:
				hold(t, writer, newNode(step), nil)
			case action < 14:
				must(t, writer.Release(t.Context(), nodes[r.IntN(len(nodes))]))
			case action < 16:
				_, err := store.Put(t.Context(), writer.Channel().JournalPath(), map[string]string{"version": "1", "data": "{"})
				must(t, err)
			case action < 24:
				lagging = &nomadtest.Memory{Versions: maps.Clone(store.Versions), Index: store.Index}
			case action < 28:
				reader.AnyServer = lagging
				follow(t, reader)
				must(t, reader.CatchUp(t.Context()))
				agree("after catching up", reader)
			case action < 34:
				reader.AnyServer = nil
				follow(t, reader)
				agree("after following", reader)
			case action < 37:
				restore = store.Snapshot()
			default:
				n := nodes[r.IntN(len(nodes))]
				_, err := writer.Hold(t.Context(), n, someWorkload(r, n, []int{3, 20, 100}[r.IntN(3)]))
				must(t, err)
				must(t, writer.Announce(t.Context()))
			}
		}

		last := hold(t, writer, newNode(999), nil)
		reader.AnyServer = nil
		follow(t, reader)
		reader.Rewound()
		restore()
		if seed%3 == 0 { // The servers are rebuilt instead.
			store.Versions, store.Index = map[string][]nomad.Variable{}, 0
		}
		lostAny := store.Latest(writer.NodePath(last.Subnets[0])).Index == 0
		follow(t, reader)
		if reader.Rewound() != lostAny || reader.ServersLackAny() != lostAny {
			t.Fatalf("seed %d: whether the servers have lost anything is %t, and the reader thinks otherwise", seed, lostAny)
		}
		must(t, reader.WriteBack(t.Context(), last.Subnets[0], 1000))
		agree("after writing back", reader)
		newcomer := Open(registry(store, large, seed+2), nil)
		must(t, newcomer.Refresh(t.Context()))
		agree("for a new node", newcomer)
	}
}
