package bench

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

// agentScale is the size of a run of TestAgentCost.
type agentScale struct {
	// healed is the number of containers beside which damage is timed, and idle that at
	// which the agent is left alone.
	healed, idle, trials, calls int
	idleTime, soakTime          time.Duration
}

var agentIdleOnly = flag.Bool("bench-agent-idle", false, "measure only what the agent costs while it is idle")

var agentSoak = flag.Duration("bench-agent-soak", 24*time.Second, "the length of the agent's soak")

// TestAgentCost is `make bench-agent`. Without -bench-run it is a test of the harness.
func TestAgentCost(t *testing.T) {
	p, err := planFromFlags(flag.CommandLine)
	if err != nil {
		t.Fatal(err)
	}
	scale, firewalls := agentScale{2, 3, 1, 2, 0, 0}, []lab.Firewall{lab.NFTables}
	if p.timed {
		scale, firewalls = agentScale{250, 1000, 5, 200, 30 * time.Second, *agentSoak}, append(firewalls, lab.IPTablesNFT, lab.IPTablesLegacy)
	}
	for _, firewall := range firewalls {
		// The outer subtest waits for the parallel one inside it.
		t.Run(string(firewall), func(t *testing.T) {
			t.Run("host", func(t *testing.T) {
				if lab.Isolate(t) {
					lab.UnderInit()
					(&agentBench{Host: lab.NewHost(t, firewall), agentScale: scale, timed: p.timed}).run()
				}
			})
		})
	}
}

type agentBench struct {
	*lab.Host
	agentScale
	timed   bool
	network *lab.Network
	agent   *lab.Agent
	running []*lab.Container
}

func (b *agentBench) printf(format string, args ...any) {
	if b.timed {
		fmt.Printf("%-16s"+format+"\n", append([]any{b.Firewall}, args...)...)
	}
}

func (b *agentBench) run() {
	b.Connect()
	b.PrivateEtc()
	// The history goes to the machine's own disk, as it would.
	b.Sh("mkdir /var/lib/nomad-bridge-cni /etc/nomad-bridge-cni; mount --bind '" + b.T.TempDir() + "' /var/lib/nomad-bridge-cni")
	b.NewNetns("timed")
	b.NewNetns("passer")
	b.network = b.Network("apps", `"builtin": true, "subnets": ["`+subnet+`"]`)
	if !*agentIdleOnly {
		b.atWork()
	}
	b.growTo(b.healed)
	if b.Firewall != lab.IPTablesLegacy { // there each ADD rewrites every rule
		b.growTo(b.idle)
	}
	b.idleCost()
}

func (b *agentBench) atWork() {
	if b.Firewall == lab.NFTables {
		b.timeCalls()
	}
	b.growTo(b.healed)
	b.timeRepairs()
	if b.Firewall == lab.NFTables {
		b.soak()
	}
	b.agent.Kill()
}

// container describes one whose namespace exists.
func (b *agentBench) container(id, job string, port int) *lab.Container {
	return &lab.Container{
		Netns: b.NetnsAt(id, "/run/netns/"+id), ID: id, IfName: "eth0", Mappings: lab.Ports("", port),
		Args: lab.JobArgs("default", job, "main"),
	}
}

func (b *agentBench) growTo(n int) {
	b.Sh(fmt.Sprintf("seq -f 'netns add c%%g' %d %d | ip -batch -", len(b.running), n-1))
	for i := len(b.running); i < n; i++ {
		b.running = append(b.running, b.container(fmt.Sprint("c", i), fmt.Sprint("job", i/10), firstPort+i))
		b.network.Call("ADD", b.running[i]).Must()
	}
}

// start waits until the agent's first sweep is over.
func (b *agentBench) start(flags ...string) {
	b.agent = b.StartAgent(flags...)
	b.awaitSweep(1)
}

func (b *agentBench) awaitSweep(n float64) {
	for deadline := time.Now().Add(time.Minute); b.agent.Metric("agent_sweeps_total") < n; time.Sleep(250 * time.Millisecond) {
		if time.Now().After(deadline) {
			b.T.Fatal("the sweep does not end")
		}
	}
}

func middle(samples []float64) float64 { return slices.Sorted(slices.Values(samples))[len(samples)/2] }

// timeCalls takes turns between the settings, so that the machine's moods fall on all alike.
func (b *agentBench) timeCalls() {
	const off, turns = "/etc/nomad-bridge-cni/history.off", 10
	settings := []string{"without history", "with history", "with history and the agent"}
	c, samples := b.container("timed", "timed", lastPort), map[string][]float64{}
	for turn := range min(b.calls, turns) * len(settings) {
		setting, stop := settings[turn%len(settings)], func() {}
		if _ = os.Remove(off); setting == settings[0] {
			b.Write(off, "", 0o644)
		} else if setting == settings[2] {
			b.start()
			stop = b.agent.Kill
		}
		for range max(b.calls/turns, 1) {
			for _, command := range []string{"ADD", "DEL"} {
				call := b.network.Call(command, c)
				time.Sleep(15 * time.Millisecond) // for the last call's helper to end
				start := time.Now()
				call.Must()
				samples[command+setting] = append(samples[command+setting], time.Since(start).Seconds()*1000)
			}
		}
		stop()
	}
	for _, setting := range settings {
		b.printf("builtin, %s: ADD %.2f ms, DEL %.2f ms", setting, middle(samples["ADD"+setting]), middle(samples["DEL"+setting]))
	}
}

// damages come in an order in which no two in a row are alike, or the agent would back off.
func (b *agentBench) damages() [][2]string {
	flush := "nft flush ruleset"
	if b.Firewall == lab.IPTablesLegacy {
		flush = `printf '*nat\nCOMMIT\n*filter\nCOMMIT\n*mangle\nCOMMIT\n' | iptables-restore --wait`
	}
	return [][2]string{
		{"flush", flush},
		{"deleted bridge", "ip link del nomad-cni0"},
		{"lost route", "ip route del " + subnet},
		{"lost address", "ip -4 addr flush dev nomad-cni0"},
		{"forwarding off", "echo 0 >/proc/sys/net/ipv4/ip_forward"},
	}
}

// damage returns the milliseconds from the end of a script until the agent has said that
// it has mended everything.
func (b *agentBench) damage(script string) float64 {
	repairs := func() int { return lab.TransactionsIn(b.agent.Log()).Mended }
	before := repairs()
	b.Sh(script)
	start := time.Now()
	for ; repairs() == before; time.Sleep(2 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			b.T.Fatalf("not mended: %s", script)
		}
	}
	return time.Since(start).Seconds() * 1000
}

func (b *agentBench) timeRepairs() {
	b.start("--interval", "1h")
	witnesses := []*lab.Container{b.running[0], b.running[len(b.running)-1]}
	for _, c := range witnesses {
		c.Serve(lab.Port)
		defer c.StopServing()
	}
	samples := map[string][]float64{}
	for range b.trials {
		for _, damage := range b.damages() {
			samples[damage[0]] = append(samples[damage[0]], b.damage(damage[1]))
			// A time counts only if that repair has left nothing for another.
			b.Must(b.agent.Signal(syscall.SIGSTOP))
			if out := b.Sh(lab.Binary() + " repair --dry-run"); !strings.HasPrefix(out, "Nothing") {
				b.T.Errorf("after the %s was mended: %.500s", damage[0], out)
			}
			for _, c := range witnesses {
				b.LAN.Reaches(lab.HostV4, c.Mappings[0].HostPort, c.Name)
			}
			b.Must(b.agent.Signal(syscall.SIGCONT))
			time.Sleep(100 * time.Millisecond)
		}
	}
	for _, damage := range b.damages() {
		b.printf("%d containers, %s: mended in %.0f ms, at worst %.0f ms", len(b.running), damage[0], middle(samples[damage[0]]), slices.Max(samples[damage[0]]))
	}
}

// soak keeps every part of the agent busy, and prints what it holds after each third.
func (b *agentBench) soak() {
	const thirds = 3
	c, rounds := b.container("passer", "", lastPort), 0
	for range thirds {
		for start, first := time.Now(), true; first || time.Since(start) < b.soakTime/thirds; rounds, first = rounds+1, false {
			c.ID = fmt.Sprint("passer", rounds)
			c.As("default/" + c.ID)
			b.network.Call("ADD", c).Must()
			b.agent.Get("/metrics")
			b.network.Call("DEL", c).Must()
			b.damage(b.damages()[rounds%2*4][1])
			if rounds%10 == 0 {
				b.Must(b.agent.Signal(syscall.SIGHUP))
			}
		}
		b.rest()
		heap := b.agent.Metric("go_memstats_heap_alloc_bytes")
		fds, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", b.agent.Pid))
		b.Must(err)
		b.printf("soak, after %d rounds: %.1f MB resident, %.1f MB of heap in use, %d descriptors, %.0f goroutines",
			rounds, b.process().megabytes("VmRSS"), heap/1e6, len(fds), b.agent.Metric("go_goroutines"))
	}
}

// rest gives the agent the time after which it returns memory.
func (b *agentBench) rest() {
	if b.agent.Get("/metrics"); b.timed {
		time.Sleep(3 * time.Second)
	}
}

func (b *agentBench) idleCost() {
	const scrapeEvery = 15 * time.Second
	b.start()
	b.rest()
	start, before := time.Now(), b.process().processorSeconds()
	for range b.idleTime / scrapeEvery {
		b.agent.Get("/metrics")
		time.Sleep(scrapeEvery)
	}
	share, resident := (b.process().processorSeconds()-before)/time.Since(start).Seconds(), b.process().megabytes("VmRSS")
	before = b.process().processorSeconds()
	b.Must(b.agent.Signal(syscall.SIGHUP))
	b.awaitSweep(2)
	b.printf("%d containers, idle and scraped every %s: %.2f%% of a core, %.1f MB resident; a sweep with doctor takes %.2f s of a core; peak %.1f MB",
		len(b.running), scrapeEvery, 100*share, resident, b.process().processorSeconds()-before, b.process().megabytes("VmHWM"))
}

func (b *agentBench) process() processOf { return processOf{b.Host, b.agent.Pid} }
