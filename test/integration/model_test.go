package integration

import (
	"errors"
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
)

var (
	soakOperations = flag.Int("soak", 0, "operations for TestSoak, in all")
	soakSeed       = flag.Uint64("seed", 1000, "first seed for TestSoak")
)

func TestModel(t *testing.T) {
	for seed := range uint64(2) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			lab.Each(t, func(h *lab.Host) { newModel(h, seed).run(80) })
		})
	}
}

// TestSoak is TestModel at length, split evenly over the firewalls.
func TestSoak(t *testing.T) {
	operations := max(*soakOperations, 3) // without the flag, just prove that it runs
	lab.Each(t, func(h *lab.Host) { newModel(h, *soakSeed+uint64(len(h.Firewall))).run((operations + 2) / 3) })
}

// slot is a place for one container at a time.
type slot struct {
	network *lab.Network
	c       *lab.Container
	// attached is the round of the latest successful ADD, or 0.
	attached int
	// generation counts the IDs used up. An ID is abandoned to lose its DEL.
	generation int
}

// model runs random operations against the real kernel. The seed fixes what is
// done in each round; how a round's calls interleave is up to the machine.
type model struct {
	h        *lab.Host
	random   *rand.Rand
	networks []*lab.Network
	slots    []*slot
	round    int
	// damaged means that rules or links are being destroyed during this round.
	damaged bool
	// died means that a namespace ends in this round, of which no call learns.
	died bool

	mu     sync.Mutex
	counts map[string]int
}

const (
	modelPorts    = 10 // few enough that containers contend for them
	modelParallel = 6
)

func newModel(h *lab.Host, seed uint64) *model {
	h.Connect()
	h.T.Logf("seed %d", seed)
	m := &model{h: h, random: rand.New(rand.NewPCG(seed, seed)), counts: map[string]int{}}
	// The pools are small, so that they fill with dead owners.
	m.networks = []*lab.Network{
		h.Network("small", `"bridge": "br1", "subnets": ["10.1.0.0/29"]`),
		h.Network("dual", `"bridge": "br2", "subnets": ["10.2.0.0/28", "fd00:2::/124"]`),
		h.Network("lan", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap)),
	}
	for i := range 4 * len(m.networks) {
		m.slots = append(m.slots, &slot{network: m.networks[i%len(m.networks)]})
	}
	return m
}

func (m *model) count(what string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.counts[what]++
}

func (m *model) run(operations int) {
	clean, start := m.h.Baseline(m.networks...), time.Now()
	done := 0
	for m.round = 1; done < operations && !m.h.T.Failed(); m.round++ {
		batch := m.draw()
		together(m.h, len(batch), func(i int) error { return batch[i]() })
		if done += len(batch); m.h.T.Failed() {
			continue // a container whose ADD failed has no result to check
		}
		if m.random.IntN(25) == 0 {
			m.reboot()
			done++
		}
		m.settle()
		if m.round%100 == 0 {
			m.h.T.Logf("%s: %d of %d operations", m.h.Firewall, done, operations)
		}
	}
	if m.h.T.Failed() {
		m.h.T.Fatalf("failed in round %d\n%s", m.round-1, m.h.Snapshot())
	}

	for _, s := range m.slots {
		if s.c != nil {
			s.network.Del(s.c)
		}
	}
	for _, n := range m.networks {
		n.Call("GC", nil).Set("cniVersion", `"1.1.0"`).Must() // for the lost DELs
	}
	m.h.Must(clean.Diff(m.h.Baseline(m.networks...)))
	var summary strings.Builder
	for _, what := range slices.Sorted(maps.Keys(m.counts)) {
		fmt.Fprintf(&summary, ", %s %d", what, m.counts[what])
	}
	m.h.T.Logf("%s: %d operations in %d rounds, %s%s", m.h.Firewall, done, m.round-1, time.Since(start).Round(time.Second), summary.String())
}

// draw picks the operations of one round, each on a different slot.
func (m *model) draw() (batch []func() error) {
	m.died = false
	for _, i := range m.random.Perm(len(m.slots))[:modelParallel] {
		batch = append(batch, m.operation(i))
	}
	if m.damaged = m.random.IntN(5) == 0; m.damaged {
		kind, delay := m.random.IntN(3), time.Duration(m.random.IntN(100))*time.Millisecond
		batch = append(batch, func() error {
			time.Sleep(delay)
			m.count("damage")
			// A command may lose its own race, or find its target gone.
			_, _ = m.h.Try([]string{
				"nft flush ruleset; for t in filter nat mangle; do iptables -w -t $t -F; ip6tables -w -t $t -F; done",
				"iptables -w -t nat -F CNI-HOSTPORT-DNAT || nft flush map inet nomad_cni ports4",
				"ip link del br1",
			}[kind])
			return nil
		})
	}
	return batch
}

func (m *model) operation(i int) func() error {
	s, roll := m.slots[i], m.random.IntN(100)
	delay, family, retry := time.Duration(m.random.IntN(120_000))*time.Microsecond, m.random.IntN(2) == 0, m.random.IntN(2) == 0
	if s.c == nil {
		s.c = m.h.Container(fmt.Sprintf("c%d-%d", i, s.generation), 8000+m.random.IntN(modelPorts), 9000+i)
	}
	killed := func(command string) func() error {
		return func() error {
			m.count("killed " + command)
			if err := killAfter(s.network.Call(command, s.c).Cmd(), delay, family); err != nil || retry {
				return errors.Join(err, m.add(s))
			}
			return m.del(s)
		}
	}
	switch {
	case roll < 12:
		return killed("ADD")
	case s.attached == 0 && roll < 92, roll < 27:
		return func() error { return m.add(s) }
	case s.attached == 0, roll < 50:
		return func() error { return m.del(s) }
	case roll < 62:
		return killed("DEL")
	case roll < 82:
		return func() error { m.count("CHECK"); return s.network.TryCheck(s.c) }
	}
	m.died = true
	return func() error {
		m.count("namespace death")
		s.c.Die()
		if s.c, s.attached = nil, 0; !retry {
			s.generation++
		}
		return nil
	}
}

// call tolerates a failure only while the firewall is being flushed under it, and
// then allows the three tries that Nomad gives an ADD.
func (m *model) call(name string, f func() error) error {
	m.count(name)
	err := f()
	for range 2 {
		if err != nil && m.damaged {
			m.count("retry during damage")
			err = f()
		}
	}
	return err
}

func (m *model) add(s *slot) error {
	s.attached = m.round
	return m.call("ADD", func() error { return s.network.TryAdd(s.c) })
}

func (m *model) del(s *slot) error {
	s.attached = 0
	return m.call("DEL", func() error { return s.network.TryDel(s.c) })
}

func (m *model) reboot() {
	m.count("reboot")
	for _, s := range m.slots {
		if s.c != nil {
			s.c.Die()
		}
		s.c, s.attached = nil, 0
	}
	reboot(m.h)
}

// settle sends the one CHECK that damage or a death calls for, and then tests every running
// container with real packets.
func (m *model) settle() {
	var live []*lab.Container
	newest := map[int]int{}
	for _, s := range m.slots {
		if s.attached == 0 {
			continue
		}
		if len(live) == 0 && (m.damaged || m.died) {
			s.network.Check(s.c)
		}
		live = append(live, s.c)
		for _, mapping := range s.c.Mappings {
			newest[mapping.HostPort] = max(newest[mapping.HostPort], s.attached)
		}
	}
	distinct(m.h, live)
	for port, round := range newest {
		for _, protocol := range []lab.Protocol{lab.UDP, lab.TCP} {
			answer, err := m.h.LAN.Ask(protocol, lab.HostV4, port)
			// ADDs of one round may have finished in any order.
			if err != nil || !slices.ContainsFunc(m.slots, func(s *slot) bool { return s.attached == round && s.c.Name == answer.Server }) {
				m.h.T.Errorf("%s port %d: answered by %q (%v), want a container added in round %d", protocol, port, answer.Server, err, round)
			}
			m.count("probes")
		}
	}
	for _, c := range live {
		for _, ip := range c.Result.IPs {
			m.h.Reaches(ip.Address.IP.String(), lab.Port, c.Name)
		}
	}
}
