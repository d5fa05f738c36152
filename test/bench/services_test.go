package bench

import (
	"errors"
	"flag"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// servicesBench has two nodes that are alike, but for the number of services that they know.
type servicesBench struct {
	*clusterBench
	server    *agent.Agent
	network   *lab.Network
	few, many *servedNode
	// services is how many the crowded node has, with instancesEach.
	services int
	// target is the address of the service that leads to each node's own server.
	target netip.Addr
}

const instancesEach = 3

// servedNode has a client, and a server that listens on a bare socket.
type servedNode struct {
	*site.Node
	client, server *lab.Container
	listener       int
}

func TestServicesCost(t *testing.T) {
	p, err := planFromFlags(flag.CommandLine)
	if err != nil {
		t.Fatal(err)
	}
	// The outer test waits for the parallel one inside it.
	t.Run("site", func(t *testing.T) {
		if !agent.Isolate(t) {
			return
		}
		b := newServicesBench(&clusterBench{Site: site.New(lab.NewHost(t, lab.NFTables)), plan: p})
		b.row(grouped(b.services)+" services, "+grouped(instancesEach*b.services)+" instances", "Measured", "Target")
		b.measureFirstList()
		b.measureCalls()
		b.measureNewConnections()
		b.measureLoads()
		b.measureChanges()
		if p.timed {
			fmt.Printf("\n%s\n", table(b.lines))
		}
	})
}

// row also logs the figure, since the whole run takes minutes.
func (b *servicesBench) row(cells ...string) {
	b.T.Log(cells)
	b.clusterBench.row(cells...)
}

const benchServerPort = 81

// newServicesBench has real allocations register the services, on a client that runs no agent of ours.
func newServicesBench(c *clusterBench) *servicesBench {
	b := &servicesBench{clusterBench: c, services: 4}
	if b.plan.timed {
		b.services = 10_000
	}
	b.server = agent.StartServer(b.Host, agent.Config{Address: site.East.V4(site.Router), HCL: agent.Patient})
	bare := b.node(site.East)
	agent.Ready(b.server, agent.StartClient(b.Host, agent.Config{Machine: bare.Machine, Address: bare.V4(), Interface: "eth0"}, b.server))
	b.network = b.Network("apps", `"builtin": true`,
		fmt.Sprintf(`"services": {"upstreams": ["127.0.0.1:5353"], "nomad": {"address": "http://%s:4646"}}`, site.East.V4(site.Router)))
	b.few, b.many = b.servedNode(), b.servedNode()

	// Both nodes' servers have the same address.
	b.server.Submit(agent.Advertising("target", fmt.Sprint(b.few.server.IP(), ":", benchServerPort), "target", "second", "third"))
	for _, n := range []*servedNode{b.few, b.many} {
		b.target = netip.MustParseAddr(n.AwaitStates("target", "unwatched").Addresses[0])
		n.AwaitStates("third", "unwatched")
		n.StopAgent()
	}
	b.register()
	return b
}

func (b *servicesBench) servedNode() *servedNode {
	n := &servedNode{Node: b.node(site.East)}
	n.StartAgent()
	n.client, n.server = n.Add(b.network, b.container(n.Node)), n.Add(b.network, b.container(n.Node))
	b.Must(n.server.Do(func() (err error) {
		if n.listener, err = streamSocket(); err != nil {
			return err
		}
		return errors.Join(unix.Bind(n.listener, &unix.SockaddrInet4{Port: benchServerPort}), unix.Listen(n.listener, 16))
	}))
	return n
}

func (b *servicesBench) register() {
	const servicesOfOneJob = 1000
	var names []string
	for i := range b.services {
		names = append(names, fmt.Sprint("service-", i))
	}
	for some := range slices.Chunk(names, servicesOfOneJob) {
		for i := range instancesEach {
			job := fmt.Sprint(some[0], "-", i)
			b.server.Submit(agent.Advertising(job, fmt.Sprint(site.West.V4(100+i), ":80"), some...))
			b.server.Running(job, 1)
		}
	}
}

// awaitWithin is agent.Wait for what is being timed, or may take minutes.
func (b *servicesBench) awaitWithin(limit, pause time.Duration, what string, done func() bool) {
	b.T.Helper()
	for deadline := time.Now().Add(limit); !done(); time.Sleep(pause) {
		if time.Now().After(deadline) {
			b.T.Fatalf("%s has not come about", what)
		}
	}
}

// awaitTarget returns once the crowded node's rules lead to the server. All services come with them, in one transaction.
func (b *servicesBench) awaitTarget() {
	b.awaitWithin(time.Minute, 10*time.Millisecond, "a connection to the service", func() bool {
		conn, err := b.many.client.Dial(lab.TCP, b.target.String(), lab.Port, 20*time.Millisecond)
		if err != nil {
			return false
		}
		server, _, err := unix.Accept4(b.many.listener, unix.SOCK_CLOEXEC)
		b.Must(errors.Join(err, unix.Close(server), conn.Close()))
		return true
	})
}

func (b *servicesBench) instancesInKernel() int {
	return strings.Count(b.many.Sh("nft list map inet nomad_cni_services instances_v4"), " : "+site.West.V4(1))
}

func seconds(f func()) float64 { return milliseconds(f) / 1000 }

// startAndList starts a node's agent, and returns the function that waits until it has read all of Nomad's list.
func (b *servicesBench) startAndList(n *site.Node) (await func()) {
	lists := func() int { return strings.Count(n.AgentLog(), "follows Nomad's services") }
	earlier := lists()
	n.StartAgent()
	return func() {
		b.awaitWithin(15*time.Minute, 100*time.Millisecond, "the whole list", func() bool { return lists() > earlier })
	}
}

func (b *servicesBench) agentProcess() processOf { return processOf{b.Host, b.many.AgentPID()} }

// measureFirstList is mostly a measure of Nomad, which takes one request for each service.
func (b *servicesBench) measureFirstList() {
	b.row("A new node's first list from Nomad (s)", rounded(seconds(b.startAndList(b.many.Node))), "")
	b.awaitWithin(time.Minute, 10*b.plan.window, "every instance in the kernel", func() bool {
		return b.instancesInKernel() == instancesEach*b.services
	})
	b.row("The agent's processor time for that (s)", rounded(b.agentProcess().processorSeconds()), "")
}

func (b *servicesBench) measureLoads() {
	n := b.many
	var flushes, busy []float64
	for range b.times(3) {
		time.Sleep(30 * b.plan.window) // The agent backs off if a repair is undone at once.
		before := b.agentProcess().processorSeconds()
		n.Sh("nft flush ruleset")
		flushes = append(flushes, seconds(b.awaitTarget))
		busy = append(busy, b.agentProcess().processorSeconds()-before)
	}
	if got, want := b.instancesInKernel(), instancesEach*b.services; got != want {
		b.T.Errorf("the kernel has %d instances, want %d", got, want)
	}
	b.row("All in force again after a flush (s)", rounded(median(flushes)), "3")
	b.row("The agent's processor time for that (s)", rounded(median(busy)), "")
	peak := b.agentProcess().megabytes("VmHWM")

	n.StopAgent()
	repair := func() { n.Run(site.Plugin, "repair") }
	n.Sh("nft flush ruleset")
	b.row("The same by `repair`, with no agent (s)", rounded(seconds(repair)), "3")
	b.row("`repair` with nothing to mend (s)", rounded(seconds(repair)), "")

	n.Sh("nft flush ruleset")
	var awaitList func()
	b.row("All in force from disk, after the agent's start (s)", rounded(seconds(func() {
		awaitList = b.startAndList(b.many.Node)
		b.awaitTarget()
	})), "3")
	awaitList()
	time.Sleep(50 * b.plan.window) // for it to come to rest
	b.row("The agent's memory at rest (MB)", rounded(b.agentProcess().megabytes("VmRSS")), "100")
	b.row("The agent's peak memory (MB)", rounded(max(peak, b.agentProcess().megabytes("VmHWM"))), "100")
}

// measureCalls needs an agent on each node. That of the node with few services finds no server.
func (b *servicesBench) measureCalls() {
	b.few.Sh("ip route add unreachable " + site.East.V4(site.Router))
	b.few.StartAgent()
	var few, many []float64
	for range b.times(10) {
		few = append(few, b.timeAdd(b.few.Node, b.network))
		many = append(many, b.timeAdd(b.many.Node, b.network))
	}
	b.row("ADD, time over that with three services", rounded(median(many)/median(few)), "")
}

// measureNewConnections counts the processor time of the one thread that plays both ends, which includes the kernel's
// work on the packets. The nodes take short turns, so that a machine whose speed drifts treats both alike.
func (b *servicesBench) measureNewConnections() {
	to := &unix.SockaddrInet4{Addr: b.target.As4(), Port: lab.Port}
	threadTime := func() float64 {
		var now unix.Timespec
		_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now) // Linux always has this clock.
		return float64(now.Nano())
	}
	cost := func(n *servedNode) (nanoseconds float64) {
		b.Must(n.client.Do(func() error {
			start := threadTime()
			for range b.times(300) {
				if err := handshake(n.listener, to); err != nil {
					return err
				}
			}
			nanoseconds = threadTime() - start
			return nil
		}))
		return nanoseconds
	}
	var ratios []float64
	for range b.times(60) {
		few := cost(b.few)
		many := cost(b.many) + cost(b.many)
		few += cost(b.few)
		ratios = append(ratios, few/many)
	}
	b.row("New connections, rate over that with three services", rounded(median(ratios)), "0.95")
}
