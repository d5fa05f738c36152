package bench

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

const (
	simulatedPeers    = 1000
	containersPerPeer = 20
	changesPerSecond  = 20
	meshDir           = "/var/lib/nomad-bridge-cni/cluster/networks/" + meshName
)

// scale is one real node among simulated peers. Its agent talks to a server that is not the leader.
type scale struct {
	*simulation
	real  *site.Node
	meter *meter
	// lists has the file in which the node keeps each peer's list, by the peer's ID.
	lists map[string]string
	// agent is nil while none runs.
	agent         *processOf
	spentByKilled float64
}

func (b *clusterBench) measureScale() {
	b.WritePolicy(benchPolicy(policyRules, 0))
	network := b.mesh(meterPort, lab.PolicyKey, builtinNFTables.keys())
	servers := b.startServers()
	s := &scale{simulation: b.simulate(servers), real: b.node(site.East), meter: b.startMeter(servers[1])}
	for range max(3, b.times(simulatedPeers)) {
		s.addPeer(containersPerPeer)
	}
	n := s.real

	b.row(fmt.Sprintf("One agent with %s peers", grouped(len(s.peers))), "Time (ms)", "Processor (ms)", "Requests", "Of the leader", "Answers (kB)")
	s.event("Joining", 1, func() {
		s.startAgent()
		s.awaitInForce(n.Path(lab.StateDir+"/networks/"+meshName+".json"), meshName)
	})
	if routes := strings.Count(n.Routes(), " via "); routes != len(s.peers) {
		b.T.Errorf("%d routes lead to the subnets of %d peers", routes, len(s.peers))
	}
	s.event("All peers confirm that they know it", 1, func() {
		s.confirmAll()
		s.awaitGone(n.Path(meshDir+"/membership.json"), `"unaware"`)
	})
	s.findLists()
	next := 0
	s.event("A container starts on a peer", 20, func() {
		next += 37
		s.change(s.peers[next%len(s.peers)])
	})
	s.event("A container stops on a peer", 20, func() {
		next += 37
		peer := s.peers[next%len(s.peers)]
		s.awaitGone(s.lists[peer.ID], `"`+s.stopContainer(peer).String()+`"`)
	})
	s.event("A peer joins", 10, func() { s.awaitInForce(n.Path(meshDir+"/peers.json"), s.addPeer(containersPerPeer).ID) })
	s.event("A peer leaves", 10, func() { s.awaitGone(n.Path(meshDir+"/peers.json"), s.releasePeer().ID) })
	s.event("A minute passes", 1, func() { time.Sleep(590 * b.plan.window) })
	steady := s.measureSteadyChanges()
	s.event("All peers write at once", 1, s.changeAll)
	s.event("The command `repair` runs", 3, func() { n.Sh(lab.Binary() + " repair") })
	resident, peak := s.agent.megabytes("VmRSS"), s.agent.megabytes("VmHWM")
	s.event("The agent restarts", 1, func() {
		s.killAgent()
		n.Sh("rm -r /run/nomad-bridge-agent")
		s.startAgent()
		s.awaitInForce(n.Path("/run/nomad-bridge-agent/"+meshName+".json"), `"joined":true`)
	})

	time.Sleep(50 * b.plan.window) // for its first sweep
	n.Add(network, b.container(n)) // With no other, each ADD and DEL would also take the bridge up and down.
	var adds []float64
	for range b.times(30) + 1 {
		adds = append(adds, b.timeAdd(n, network))
	}
	cost := s.measureServers()
	if b.plan.timed {
		fmt.Printf("\n%s\n%s\nThe agent holds %.0f MB, and %.0f MB at most. An ADD takes %.1f ms.\n", steady, cost, resident, peak, median(adds[1:]))
	}
}

// event adds a row. It counts requests until the agent has had time to fall silent.
func (s *scale) event(what string, times int, happen func()) {
	var took, requests, forLeader, kilobytes []float64
	spentBefore := s.agentsProcessorSeconds()
	for range s.times(times) {
		s.meter.reset()
		took = append(took, milliseconds(happen))
		time.Sleep(10 * s.plan.window)
		requests = append(requests, float64(s.meter.requests.Load()))
		forLeader = append(forLeader, float64(s.meter.forLeader.Load()))
		kilobytes = append(kilobytes, float64(s.meter.bytes.Load())/1000)
	}
	spent := 1000 * (s.agentsProcessorSeconds() - spentBefore) / float64(len(took))
	s.row(what, rounded(median(took)), rounded(spent), grouped(int(median(requests))), grouped(int(median(forLeader))), rounded(median(kilobytes)))
}

func (s *scale) startAgent() {
	s.real.StartAgent()
	s.agent = &processOf{s.Host, s.real.AgentPID()}
}

func (s *scale) killAgent() {
	s.spentByKilled = s.agentsProcessorSeconds()
	s.real.KillAgent()
	s.agent = nil
}

// agentsProcessorSeconds returns what all of the node's agents have used so far.
func (s *scale) agentsProcessorSeconds() float64 {
	if s.agent == nil {
		return s.spentByKilled
	}
	return s.spentByKilled + s.agent.processorSeconds()
}

func (s *scale) awaitInForce(file, text string) { s.awaitFile(file, text, true) }
func (s *scale) awaitGone(file, text string)    { s.awaitFile(file, text, false) }

// awaitFile waits until a file of the ledger has a text, or lacks it. The ledger has a change before the
// kernel does, and the digest says when that has followed. It may run beside other calls.
func (s *scale) awaitFile(file, text string, present bool) {
	for start := time.Now(); time.Since(start) < 2*time.Minute; time.Sleep(5 * time.Millisecond) {
		data, err := os.ReadFile(file)
		if err != nil || bytes.Contains(data, []byte(text)) != present {
			continue
		}
		if _, err := os.Stat(s.real.Path(lab.StateDir + "/digest")); err == nil {
			return
		}
	}
	s.T.Errorf("the agent has not put the change of %s into force", text)
}

func (s *scale) findLists() {
	author := regexp.MustCompile(`"node": ?"(\d+)"`)
	files, err := filepath.Glob(s.real.Path(meshDir) + "/remote/*")
	s.Must(err)
	s.lists = map[string]string{}
	for _, file := range files {
		data, err := os.ReadFile(file)
		s.Must(err)
		s.lists[author.FindStringSubmatch(string(data))[1]] = file
	}
}

// write starts a container on a peer. It may run beside calls for other peers.
func (s *scale) write(peer *simulatedPeer) netip.Addr {
	addr, err := s.startContainer(peer)
	if err != nil {
		s.T.Error(err)
	}
	return addr
}

func (s *scale) awaitListed(peer *simulatedPeer, addr netip.Addr) {
	s.awaitInForce(s.lists[peer.ID], `"`+addr.String()+`"`)
}

func (s *scale) change(peer *simulatedPeer) { s.awaitListed(peer, s.write(peer)) }

func (s *scale) changeAll() {
	addrs := make([]netip.Addr, len(s.peers))
	var writers sync.WaitGroup
	for i, peer := range s.peers {
		writers.Go(func() { addrs[i] = s.write(peer) })
	}
	writers.Wait()
	for i, peer := range s.peers {
		s.awaitListed(peer, addrs[i])
	}
}

// steadily calls change for so many peers, changesPerSecond of them a second, and waits for the calls.
func (s *scale) steadily(count int, change func(i int, peer *simulatedPeer)) {
	ticks := time.NewTicker(time.Second / changesPerSecond)
	defer ticks.Stop()
	var running sync.WaitGroup
	for i, peer := range s.peers[:count] {
		<-ticks.C
		running.Go(func() { change(i, peer) })
	}
	running.Wait()
}

func (s *scale) measureSteadyChanges() string {
	took := make([]float64, s.times(40*changesPerSecond))
	s.meter.reset()
	seconds := milliseconds(func() {
		s.steadily(len(took), func(i int, peer *simulatedPeer) { took[i] = milliseconds(func() { s.change(peer) }) })
	}) / 1000
	return fmt.Sprintf("At %d changes a second the agent makes %.2f requests a second, %d in all of the leader. A change is in force after %s ms, at worst %s.",
		changesPerSecond, float64(s.meter.requests.Load())/seconds, s.meter.forLeader.Load(), rounded(median(took)), rounded(slices.Max(took)))
}

// measureServers compares the servers' processor time under steady changes, without and with many
// readers of the journal. Those ask the followers, as often as an agent of a large cluster does.
func (s *scale) measureServers() string {
	const rest = 800 * time.Millisecond
	changes := s.times(15 * changesPerSecond)
	spend := func() (leader, followers float64) {
		before := s.processorSeconds()
		s.steadily(changes, func(_ int, peer *simulatedPeer) { s.write(peer) })
		after := s.processorSeconds()
		return after[0] - before[0], after[1] - before[1] + after[2] - before[2]
	}
	leader, followers := spend()

	ctx, stop := context.WithCancel(s.T.Context())
	var reads atomic.Int64
	var readers sync.WaitGroup
	for i := range s.times(100) {
		r := s.connect(s.servers[1+i%2])
		readers.Go(func() {
			for index := uint64(0); ctx.Err() == nil; pace.Sleep(ctx, rest) {
				_, index, _ = r.AwaitJournal(ctx, index)
				reads.Add(1)
			}
		})
	}
	busyLeader, busyFollowers := spend()
	stop()
	readers.Wait()

	perChange, perRead := 1000/float64(changes), 1000/float64(reads.Load())
	return fmt.Sprintf("A change costs the leader %.1f ms of a core, and the followers %.1f. A read of the journal costs them %.2f and %.2f.",
		leader*perChange, followers*perChange, (busyLeader-leader)*perRead, (busyFollowers-followers)*perRead)
}

func (s *scale) processorSeconds() (seconds []float64) {
	for _, server := range s.servers {
		seconds = append(seconds, processOf{s.Host, server.PID()}.processorSeconds())
	}
	return seconds
}
