package mesh

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// The model test puts a cluster through random operations and faults, and holds it to two rules:
// nothing forbidden ever arrives, and everything allowed does unless a fault is in its way.
//
//	model_test.go              the rounds, and what follows each step
//	model_cluster_test.go      the nodes and their containers
//	model_operations_test.go   what Nomad and the operator do
//	model_addresses_test.go    how the nodes' addresses change
//	model_faults_test.go       what goes wrong
//	model_policies_test.go     which policies may be in force on a node, and what they allow
//	model_paths_test.go        the ways from each party to each other
//	model_probes_test.go       new connections, after each step and during it
//	model_flows_test.go        connections that stay open
//	model_messages_test.go     what was sent, and whether it should have arrived

var (
	soakOperations = flag.Int("soak", 0, "operations for TestSoak, in all")
	soakSeed       = flag.Uint64("seed", 1000, "first seed for TestSoak")
)

// TestModel has each trouble once, spread over a few clusters that run side by side.
func TestModel(t *testing.T) {
	seeds := []int{0, 1, 2}
	lab.Parallel(t)
	for _, seed := range lab.Sample(t, seeds) {
		runModel(t, uint64(seed), func(m *model) {
			for i := seed; i < len(troubles); i += len(seeds) {
				m.playRound(troubles[i])
			}
			m.changeAddresses()
			m.operate(1, 2)
		})
	}
}

// TestSoak is TestModel at length, with troubles that overlap. Each seed has a cluster of its own,
// so that a failure can be repeated without those before it. Without the flag it plays one round.
func TestSoak(t *testing.T) {
	const operationsPerSeed = 500
	lab.Parallel(t)
	seed := *soakSeed
	for left := max(*soakOperations, 1); left > 0; left -= operationsPerSeed {
		runModel(t, seed, func(m *model) {
			for goal := len(m.history) + min(left, operationsPerSeed); len(m.history) < goal; {
				m.operate(0, 14)
				m.playRound(m.drawTroubles()...)
				if m.random.IntN(4) == 0 {
					m.changeAddresses()
				}
			}
		})
		seed++
	}
}

// model is a cluster, and what the test knows of it. The seed fixes what is done. If an ADD may
// fail, whether it does is up to the machine, and the rest of the run depends on that.
type model struct {
	*fixture
	seed uint64
	// random chooses what is done, and chance how it is probed.
	random, chance *rand.Rand

	nodes    []*member
	outsider *party
	// containers are those that run. Those that are leaving have had a DEL or a failed ADD in this step.
	containers, leaving []*party
	containersMade      int

	// editions are the policies that have been put into the variable, the latest last.
	editions []*edition
	snapshot snapshot
	// ongoing are the troubles that have begun and not ended.
	ongoing []*ongoing

	post post
	// probed are the paths of the latest burst.
	probed []path
	// flows are open. Those that are closing have been checked for the last time.
	flows, closing []*flow
	// pairsUsed has the clients and servers that have had a flow between listening ports.
	pairsUsed map[[2]*party]bool

	operations deck[operation]
	troubles   deck[trouble]
	// history has a line for each step.
	history []string
	counts  map[string]int
	started time.Time
}

func runModel(t *testing.T, seed uint64, play func(m *model)) {
	t.Helper()
	t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
		if !agent.Isolate(t) {
			return
		}
		lab.UnderInit()
		m := &model{
			fixture: newFixture(t, lab.IPTablesNFT), seed: seed,
			random: rand.New(rand.NewPCG(seed, 1)), chance: rand.New(rand.NewPCG(seed, 2)),
			operations: deck[operation]{cards: operationCards()}, troubles: deck[trouble]{cards: troubles},
			pairsUsed: map[[2]*party]bool{}, counts: map[string]int{}, started: time.Now(),
		}
		defer m.report()
		m.buildCluster()
		play(m)
		if m.counts[countAllowed] == 0 || m.counts[countForbidden] == 0 {
			t.Error("the policies have tested only one of allowed and forbidden")
		}
	})
}

// playRound has some operations on a sound cluster, and more while the troubles begin and end.
func (m *model) playRound(overlapping ...trouble) {
	m.operate(1, 3)
	// Without an enforced policy a fault has nothing to open, so that is the rare case.
	if m.random.IntN(8) != 0 {
		m.enforceEverywhere()
	}
	for i, at := range m.random.Perm(len(m.nodes))[:len(overlapping)] {
		m.begin(overlapping[i], m.nodes[at])
		m.operate(1, 3)
	}
	for len(m.ongoing) > 0 {
		m.end(m.ongoing[m.random.IntN(len(m.ongoing))])
		if len(m.ongoing) > 0 {
			m.operate(0, 2)
		}
	}
}

// operate does a random number of the operations that are possible now.
func (m *model) operate(least, most int) {
	for range least + m.random.IntN(most-least+1) {
		op := m.operations.draw(m.random, func(op operation) bool { return op.possible(m) })
		m.step(op.name, func() { op.do(m) })
	}
}

// step does one thing under traffic, and then checks the whole cluster.
func (m *model) step(name string, do func()) {
	m.history = append(m.history, fmt.Sprintf("%4d %6.1fs %s", len(m.history)+1, time.Since(m.started).Seconds(), name))
	for _, n := range m.nodes {
		n.disturbed = !m.sound(n)
	}
	m.underTraffic(func() {
		do()
		m.awaitPolicies()
	})
	m.probe(m.somePaths())
	m.closeFlows()
	m.checkFlows()
	m.removeLeaving()
	m.openFlows()
	m.forgetOldMessages()
}

// note adds a detail to the current step's line of the history.
func (m *model) note(format string, args ...any) {
	m.history[len(m.history)-1] += "; " + fmt.Sprintf(format, args...)
}

// patience bounds each wait for the product, whose longest pause between two tries is a minute.
const patience = 90 * time.Second

// await waits for a condition. It ends the test as soon as something forbidden arrives.
func (m *model) await(condition func() error) {
	m.T.Helper()
	start := time.Now()
	for {
		m.judgeArrivals()
		// A test that runs into its timeout prints no report.
		if deadline, ok := m.T.Deadline(); ok && time.Until(deadline) < 10*time.Second {
			m.T.Fatal("the test is out of time")
		}
		err := condition()
		if err == nil {
			return
		}
		waited := time.Since(start)
		if waited > patience {
			m.T.Fatalf("after %s: %v", patience, err)
		}
		time.Sleep(min(time.Millisecond+waited/8, 200*time.Millisecond))
	}
}

func (m *model) report() {
	var counts []string
	for _, what := range slices.Sorted(maps.Keys(m.counts)) {
		counts = append(counts, fmt.Sprint(m.counts[what], " ", what))
	}
	m.T.Logf("seed %d: %d operations in %s, with %s", m.seed, len(m.history), time.Since(m.started).Round(time.Second), strings.Join(counts, ", "))
	if m.T.Failed() {
		m.T.Logf("the operations so far:\n%s\n%s", strings.Join(m.history, "\n"), m.describeCluster())
	}
}

// deck deals its cards in random order, and all of them before any comes again. So even a short
// run has most of them.
type deck[T any] struct{ cards, left []T }

// draw returns the next card that fits. Some card must.
func (d *deck[T]) draw(random *rand.Rand, fits func(T) bool) T {
	if !slices.ContainsFunc(d.left, fits) {
		d.left = nil
		for _, i := range random.Perm(len(d.cards)) {
			d.left = append(d.left, d.cards[i])
		}
	}
	i := slices.IndexFunc(d.left, fits)
	card := d.left[i]
	d.left = slices.Delete(d.left, i, i+1)
	return card
}
