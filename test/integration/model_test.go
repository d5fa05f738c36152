package integration

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
)

var (
	soakOperations = flag.Int("soak", 0, "operations for TestSoak, in all")
	soakAgent      = flag.Bool("agent", false, "run TestSoak with the agent on")
	soakSeed       = flag.Uint64("seed", 1000, "first seed for TestSoak")
)

// Each firewall has a seed of its own. The operations are enough to deal eventDeck once.
func TestModel(t *testing.T) {
	seeds := map[lab.Firewall]uint64{lab.IPTablesNFT: 0, lab.IPTablesLegacy: 1, lab.NFTables: 2}
	lab.Each(t, func(h *lab.Host) { newModel(h, seeds[h.Firewall]).run(len(eventDeck) * (modelParallel + 1)) })
}

// With the agent on, nothing is called to mend a flush, and gc runs every second.
func TestModelWithAgent(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		m := newModel(h, 3+uint64(len(h.Firewall)))
		m.startAgent()
		m.events = []event{damageEvent, noEvent, damageEvent, switchEvent, damageEvent}
		m.run(len(m.events) * (modelParallel + 1))
	})
}

// TestSoak is TestModel at length, split evenly over the firewalls. Without the
// flag it is a short run on the quickest of them.
func TestSoak(t *testing.T) {
	firewalls, operations := []lab.Firewall{lab.IPTablesNFT, lab.IPTablesLegacy, lab.NFTables}, (*soakOperations+2)/3
	if operations == 0 {
		firewalls, operations = []lab.Firewall{lab.NFTables}, 30
	}
	lab.On(t, firewalls, func(h *lab.Host) {
		m := newModel(h, *soakSeed+uint64(len(h.Firewall)))
		if *soakAgent {
			m.startAgent()
		}
		m.run(operations)
	})
}

// model runs random operations against the real kernel. The seed fixes what is
// done in each round; how a round's calls interleave is up to the machine.
type model struct {
	h        *lab.Host
	random   *rand.Rand
	networks []*modelNetwork
	slots    []*slot
	// policy is that of the bridge networks.
	policy oracle.Policy
	// agent is nil unless it runs.
	agent *lab.Agent
	// events are those still to come before the deck is shuffled again.
	events []event
	round  int
	// damaged means that rules or links are being destroyed during this round.
	damaged bool
	// died means that a namespace ends in this round, of which no call learns.
	died bool

	// mu guards counts, and the networks' inForce.
	mu     sync.Mutex
	counts map[string]int
}

const (
	firstSharedPort = 8000
	sharedPorts     = 10 // few enough that containers contend for them
	firstOwnPort    = 9000
	slotsPerNetwork = 4
	modelParallel   = 6
)

// event is what a round has besides the calls for single containers.
type event int

const (
	noEvent event = iota
	damageEvent
	initEvent
	repairEvent
	gcEvent
	switchEvent
	policyEvent
)

// eventDeck is dealt in random order, so that even a short run has every event.
var eventDeck = []event{noEvent, noEvent, policyEvent, damageEvent, damageEvent, initEvent, initEvent, repairEvent, gcEvent, switchEvent}

func newModel(h *lab.Host, seed uint64) *model {
	lab.UnderInit()
	h.Connect()
	h.Serve(lab.Port)
	h.T.Logf("seed %d", seed)
	installDropIn(h)
	writeFailingIPAM(h)
	m := &model{h: h, random: rand.New(rand.NewPCG(seed, seed)), networks: modelNetworks(h), counts: map[string]int{}}
	for i := range slotsPerNetwork * len(m.networks) {
		m.slots = append(m.slots, &slot{network: m.networks[i%len(m.networks)], index: i})
	}
	return m
}

func (m *model) startAgent() { m.agent = m.h.StartAgent("--interval", "1s") }

func (m *model) count(what string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.counts[what]++
}

func (m *model) live() []*slot {
	return slices.DeleteFunc(slices.Clone(m.slots), func(s *slot) bool { return s.attached == 0 })
}

func (m *model) run(operations int) {
	clean, start := m.baseline(), time.Now()
	m.drawPolicy()
	m.h.Must(m.command("policy", "apply"))
	done := 0
	for m.round = 1; done < operations; m.round++ {
		before := m.describe()
		done += m.playRound()
		if m.h.T.Failed() {
			m.h.T.Fatalf("failed in round %d\nbefore it:\n%safter it:\n%s%s%s",
				m.round, before, m.describe(), m.h.Sh("ip link; bridge link; ip address; ip route; ip neighbour"), m.h.Rules())
		}
		if m.round%100 == 0 {
			m.h.T.Logf("%s: %d of %d operations", m.h.Firewall, done, operations)
		}
	}

	for _, s := range m.live() {
		s.network.Del(s.c)
	}
	// These are for the lost DELs.
	for _, n := range m.networks {
		if n.kind != dropInNetwork {
			n.Call("GC", nil).Set("cniVersion", `"1.1.0"`).Must()
		}
	}
	for line := range strings.Lines(leftoversOf(m.h)) {
		contains(m.h, line, " nomad ") // the only network that has had no GC
	}
	m.h.Must(clean.Diff(m.baseline()))
	m.h.T.Logf("%s: %d operations in %d rounds, %s, %s", m.h.Firewall, done, m.round-1, time.Since(start).Round(time.Second), m.summary())
}

// baseline returns the host's state with no container and the first configurations.
func (m *model) baseline() lab.Snapshot {
	m.resetPolicy()
	var networks []*lab.Network
	for _, n := range m.networks {
		n.reset(m.h)
		m.apply(n)
		networks = append(networks, n.Network)
	}
	// Stock portmap leaves its shared chains after a switch, and nftables has no use for them.
	return slices.DeleteFunc(m.h.Baseline(networks...), func(line string) bool {
		return m.h.Firewall == lab.NFTables && strings.Contains(line, "CNI-HOSTPORT-") && !strings.Contains(line, "CNI-DN-")
	})
}

// playRound edits configurations, makes calls side by side, and checks the
// outcome. It returns the number of operations.
func (m *model) playRound() (operations int) {
	for _, n := range m.networks {
		if m.random.IntN(3) != 0 {
			m.count("edit")
			n.edit(m.h, m.random)
		}
	}
	event := m.nextEvent()
	batch := m.draw(event)
	together(m.h, len(batch), func(i int) error { return batch[i]() })
	operations = len(batch)
	if m.h.T.Failed() {
		return operations // a container whose ADD failed has no result to check
	}
	if m.random.IntN(25) == 0 {
		m.reboot()
		operations++
	}
	m.heal()
	if event == switchEvent {
		m.switchDropIn()
		operations++
	}
	if !m.h.T.Failed() {
		m.verify()
	}
	return operations
}

func (m *model) nextEvent() (next event) {
	if len(m.events) == 0 {
		for _, i := range m.random.Perm(len(eventDeck)) {
			m.events = append(m.events, eventDeck[i])
		}
	}
	next, m.events = m.events[0], m.events[1:]
	return next
}

// draw picks the calls of one round, each on a different slot, and the event's.
func (m *model) draw(event event) (batch []func() error) {
	m.died, m.damaged = false, event == damageEvent
	for _, i := range m.random.Perm(len(m.slots))[:modelParallel] {
		batch = append(batch, m.operation(m.slots[i]))
	}
	switch event {
	case damageEvent:
		batch = append(batch, m.damage())
	case initEvent:
		batch = append(batch, m.init)
	case repairEvent:
		batch = append(batch, func() error { return m.command("repair") })
	case gcEvent:
		batch = append(batch, func() error { return m.command("gc") })
	case policyEvent:
		m.drawPolicy()
		batch = append(batch, func() error { return m.command("policy", "apply") })
	case noEvent, switchEvent:
	}
	return batch
}

// heal makes the one call that damage or a death needs: a CHECK, or repair. With the
// agent on it makes none.
// A quiet round gets none, so its calls alone must leave the host in order.
func (m *model) heal() {
	if !m.damaged && !m.died {
		return
	}
	m.damaged = false
	if m.agent != nil {
		m.h.Eventually(func() error { return inOrder(m.h) })
	} else if live := m.live(); len(live) > 0 && m.random.IntN(3) != 0 {
		s := live[m.random.IntN(len(live))]
		s.network.Check(s.c)
	} else {
		m.h.Must(m.command("repair"))
	}
}

// describe says what the model expects, for a failure's report.
func (m *model) describe() string {
	var text strings.Builder
	fmt.Fprintf(&text, "  %s\n  %s\n", m.summary(), m.policy)
	for _, n := range m.networks {
		fmt.Fprintf(&text, "  %s: configured %+v %+v, in force %+v\n", n.name, n.access, n.options, n.inForce)
		for _, s := range m.live() {
			if s.network == n {
				fmt.Fprintf(&text, "    %s: added in round %d, %+v, %+v\n", s.c.ID, s.attached, s.options, s.identity)
			}
		}
	}
	return text.String()
}

func (m *model) summary() string {
	var counts []string
	for _, what := range slices.Sorted(maps.Keys(m.counts)) {
		counts = append(counts, fmt.Sprint(what, " ", m.counts[what]))
	}
	return strings.Join(counts, ", ")
}
