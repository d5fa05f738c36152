package follow

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/nomad"
)

// kept is a keeper that only remembers.
type kept map[catalog.Name][]catalog.Instance

func (k kept) Put(name catalog.Name, instances []catalog.Instance) { k[name] = instances }
func (kept) SetProblems([]services.Problem)                        {}

func (k kept) Listed(keep func(catalog.Name) bool) {
	maps.DeleteFunc(k, func(name catalog.Name, _ []catalog.Instance) bool { return !keep(name) })
}

func instance(service, id, node string) nomad.Registration {
	return nomad.Registration{ID: id, ServiceName: service, Namespace: "prod", NodeID: node, AllocID: id, Address: "10.0.0.1", Port: 80}
}

func TestAnInstanceWaitsForItsNodesReport(t *testing.T) {
	keeper := kept{}
	known := newInstances(keeper)
	r := instance("api", "one", "east")
	expect := func(when string, want catalog.State) {
		t.Helper()
		if got := keeper[nameOf(r)]; len(got) != 1 || got[0].State != want {
			t.Errorf("%s: the keeper has %+v, want one instance that is %s", when, got, want)
		}
	}

	known.register(nameOf(r), []nomad.Registration{r})
	known.setListed()
	if len(keeper) > 0 {
		t.Errorf("the keeper has %+v before the reports have been read", keeper)
	}
	known.setReportsRead()
	expect("with no report", catalog.Unwatched)
	known.setReport("east", verdicts{})
	expect("with a report that lacks it", catalog.NotReady)
	if got := known.awaited(); !slices.Equal(got, []string{"east"}) {
		t.Errorf("the awaited nodes are %q", got)
	}
	known.setSilent("east")
	expect("with its agent stopped", catalog.Unwatched)
	known.setReport("east", verdicts{keyOf(r.ID): notReady("a check fails")})
	expect("with its agent back", catalog.NotReady)

	known.setSelf("east")
	expect("on its own node, before the first poll", catalog.NotReady)
	known.setOwn("east", verdicts{keyOf(r.ID): {State: catalog.Ready}})
	expect("on its own node, before the report is published", catalog.Ready)
}

// Whichever way the reads and a lagging stream interleave, the outcome is the registry's last state.
func TestReadsAndEventsMergeInAnyOrder(t *testing.T) {
	for seed := range uint64(300) {
		random := rand.New(rand.NewPCG(seed, 0))
		const last = 40
		var history []nomad.ServiceEvent
		for index := range uint64(last) {
			service := fmt.Sprint("service", random.IntN(4))
			r := instance(service, fmt.Sprint(service, "-", random.IntN(3)), "east")
			history = append(history, nomad.ServiceEvent{Registration: r, Removed: random.IntN(2) == 0, Index: index + 1})
		}
		stateAt := func(index uint64) map[catalog.Name][]nomad.Registration {
			state := map[catalog.Name][]nomad.Registration{}
			for _, e := range history[:index] {
				name := nameOf(e.Registration)
				state[name] = applied(state[name], []nomad.ServiceEvent{e})
			}
			maps.DeleteFunc(state, func(_ catalog.Name, all []nomad.Registration) bool { return len(all) == 0 })
			return state
		}

		keeper := kept{}
		known := newInstances(keeper)
		known.setReportsRead()
		for name, all := range stateAt(random.Uint64N(last)) {
			known.register(name, all)
		}
		l := list{index: 1 + random.Uint64N(last)}
		for name := range stateAt(l.index) {
			l.names = append(l.names, name.Service)
		}
		slices.Sort(l.names)
		m, toRead := newMerger(known, map[string]list{"prod": l})
		stream := history[random.Uint64N(l.index+1):]
		for len(toRead)+len(stream) > 0 {
			if random.IntN(len(toRead)+len(stream)) < len(toRead) {
				index := l.index + random.Uint64N(last-l.index+1)
				m.takeRead(toRead[0], stateAt(index)[toRead[0]], index)
				toRead = toRead[1:]
			} else {
				m.takeEvents(stream[:1])
				stream = stream[1:]
			}
		}

		var got, want []string
		for _, i := range slices.Concat(slices.Collect(maps.Values(keeper))...) {
			got = append(got, i.Job.Alloc)
		}
		for _, r := range slices.Concat(slices.Collect(maps.Values(stateAt(last)))...) {
			want = append(want, r.AllocID)
		}
		slices.Sort(got)
		slices.Sort(want)
		if !slices.Equal(got, want) || !m.isComplete() {
			t.Fatalf("seed %d: the keeper has %q, want %q", seed, got, want)
		}
	}
}

func TestEventsOfAHiddenNamespaceAreIgnored(t *testing.T) {
	keeper := kept{}
	known := newInstances(keeper)
	known.setReportsRead()
	m, _ := newMerger(known, map[string]list{"default": {index: 1}})
	m.takeEvents([]nomad.ServiceEvent{{Registration: instance("api", "one", "east"), Index: 2}})
	if len(keeper) > 0 {
		t.Errorf("the keeper has %+v", keeper)
	}
}
