package mesh

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vishvananda/netlink"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
	"nomad-bridge-cni/test/wire"
)

// What the report counts.
const (
	countAllowed   = "allowed probes"
	countForbidden = "forbidden probes"
)

// probe tries the paths in one burst, and waits only for those that must work. It tries those
// again until they do, since the other nodes learn of a change in their own time. What arrives
// on a forbidden path ends the test, now or during a later step.
func (m *model) probe(paths []path) {
	burst, sent, err := m.fire(paths)
	m.Must(err)
	defer func() { burst.Close() }()

	var due []*message
	m.probed = nil
	for _, msg := range sent {
		switch {
		case m.mustWork(msg.path):
			m.counts[countAllowed]++
			due = append(due, msg)
		case msg.verdictSince(msg.number) == forbiddenByAll:
			m.counts[countForbidden]++
		}
		if !msg.client.isClosed() {
			m.probed = append(m.probed, msg.path)
		}
	}

	retry := newPacer()
	m.await(func() error {
		burst.Push()
		due = slices.DeleteFunc(due, (*message).hasArrived)
		if len(due) > 0 && retry.isDue() {
			burst.Close()
			burst, due, err = m.fire(pathsOf(due))
			m.Must(err)
		}
		return missing("allowed probes have not arrived", due)
	})
}

func (m *model) fire(paths []path) (*wire.Burst, []*message, error) {
	var probes []wire.Probe
	var sent []*message
	for _, p := range paths {
		msg := m.post.record(&message{path: p})
		sent = append(sent, msg)
		probes = append(probes, wire.Probe{Route: p.route, Number: msg.number})
	}
	burst, err := wire.Fire(probes)
	return burst, sent, err
}

func pathsOf(messages []*message) (paths []path) {
	for _, msg := range messages {
		paths = append(paths, msg.path)
	}
	return paths
}

// missing returns an error that names some of the messages, or nil if there are none.
func missing(what string, messages []*message) error {
	if len(messages) == 0 {
		return nil
	}
	var lines []string
	for _, msg := range messages[:min(len(messages), mostReported)] {
		lines = append(lines, msg.String())
	}
	return fmt.Errorf("%d %s:\n  %s", len(messages), what, strings.Join(lines, "\n  "))
}

// pacer spaces out the repetitions of a message.
type pacer struct {
	last  time.Time
	pause time.Duration
}

func newPacer() *pacer { return &pacer{time.Now(), 20 * time.Millisecond} }

func (p *pacer) isDue() bool {
	if time.Since(p.last) < p.pause {
		return false
	}
	p.last, p.pause = time.Now(), min(p.pause*3/2, time.Second)
	return true
}

// underTraffic keeps up a trickle of probes while work runs, on the paths of the latest burst, so that
// a gap is seen even if it closes again. Half of the open flows talk meanwhile, and the others wait.
func (m *model) underTraffic(work func()) {
	paths := m.probed
	talking := slices.DeleteFunc(slices.Clone(m.flows), func(*flow) bool { return m.chance.IntN(2) == 0 })
	// These have just been seen to work. The rest may still be waiting for something.
	working := map[path]bool{}
	for _, p := range paths {
		working[p] = m.mustWork(p)
	}

	qdiscs := m.countQdiscs()
	var sent []*message
	var err error
	var running sync.WaitGroup
	done := make(chan struct{})
	chance := rand.New(rand.NewPCG(m.chance.Uint64(), 0))
	running.Go(func() { sent, err = m.trickle(paths, talking, chance, done) })
	func() {
		defer running.Wait()
		defer close(done)
		work()
	}()
	m.Must(err)

	// Without tcx the policy's guard needs a qdisc, and a link drops packets while it gets or loses one.
	for n, count := range m.countQdiscs() {
		n.disturbed = n.disturbed || count != qdiscs[n]
	}
	due := slices.DeleteFunc(sent, func(msg *message) bool { return !working[msg.path] || mayBeLost(msg) })
	m.counts["datagrams that no change may lose"] += len(due)
	m.await(func() error {
		due = slices.DeleteFunc(due, (*message).hasArrived)
		return missing("allowed datagrams were lost during the step", due)
	})
}

func (m *model) countQdiscs() map[*member]int {
	counts := map[*member]int{}
	for _, n := range m.nodes {
		m.await(func() error {
			return n.Do(func() error {
				qdiscs, err := netlink.QdiscList(nil)
				counts[n] = len(qdiscs)
				return err
			})
		})
	}
	return counts
}

// mayBeLost reports whether a probe of the trickle had a reason not to arrive. The trickle does
// not wait for a TCP handshake, and gossip may share its flow with the other direction.
func mayBeLost(msg *message) bool {
	disturbed := slices.ContainsFunc(msg.nodes(), func(n *member) bool { return n.disturbed })
	return disturbed || msg.protocol == lab.TCP || msg.isGossip() || msg.verdictSince(msg.number) != allowedByAll
}

// trickle runs beside the step, and so touches nothing that the step may change.
func (m *model) trickle(paths []path, talking []*flow, chance *rand.Rand, done <-chan struct{}) (sent []*message, err error) {
	const atOnce = 12
	byClient := map[*party][]path{}
	for _, p := range paths {
		byClient[p.client] = append(byClient[p.client], p)
	}
	start := time.Now()
	for len(paths) > 0 {
		// The probes of one client are the cheapest to send together.
		own := byClient[oracle.OneOf(chance, paths...).client]
		chance.Shuffle(len(own), func(i, j int) { own[i], own[j] = own[j], own[i] })
		burst, messages, err := m.fire(own[:min(len(own), atOnce)])
		burst.Close()
		if err != nil {
			return nil, err
		}
		sent = append(sent, messages...)
		if len(talking) > 0 {
			m.speak(oracle.OneOf(chance, talking...), chance.IntN(2) == 0)
		}
		// A step that lasts is waiting for something, so the trickle slows down.
		pause := min(3*time.Millisecond+time.Since(start)/20, 40*time.Millisecond)
		select {
		case <-done:
			return sent, nil
		case <-time.After(pause):
		}
	}
	return nil, nil
}
