package bench

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/netip"
	"net/url"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/policy"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"

	"nomad-bridge-cni/internal/feature/cluster/member"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

const (
	simulatedPeers    = 1000
	containersPerPeer = 20
	meterPort         = 4700
)

// meter stands between the agent and the server, and counts the answers.
type meter struct{ requests, bytes atomic.Int64 }

func (b *clusterBench) startMeter() *meter {
	m := &meter{}
	target, err := url.Parse(b.server.URL())
	b.Must(err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport, proxy.ErrorHandler = &http.Transport{MaxIdleConnsPerHost: 16}, func(http.ResponseWriter, *http.Request, error) {}
	proxy.ModifyResponse = func(r *http.Response) error {
		body, err := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		m.requests.Add(1)
		m.bytes.Add(int64(len(body)))
		return err
	}
	listener, err := new(net.ListenConfig).Listen(b.T.Context(), "tcp", fmt.Sprint(":", meterPort))
	b.Must(err)
	go func() { _ = http.Serve(listener, proxy) }() // until the sandbox ends
	return m
}

// simulation writes the variables of nodes that do not exist, with the agent's own code. No
// packet is sent to their addresses.
type simulation struct {
	*clusterBench
	*registry.Directory
	peers []topology.Node
}

// simulate founds the cluster that the conflist describes.
func (b *clusterBench) simulate() *simulation {
	client, err := nomad.New(nomad.Config{Address: b.server.URL()})
	files, loadErr := conflist.Load(config.Schema{policy.Feature{}, cluster.Feature{}}, []string{lab.ConfDir})
	b.Must(errors.Join(err, loadErr))
	r := member.Registry(client, files[0].Network)
	_, err = r.Found(b.T.Context())
	b.Must(err)
	return &simulation{clusterBench: b, Directory: registry.Open(r, nil)}
}

// publish gives a peer so many containers, each of another job and with a mapped port, and returns the last one's address.
func (s *simulation) publish(peer topology.Node, count int) (addr netip.Addr) {
	var workload topology.Workload
	addr = model.GatewayOf(peer.Subnets[0])
	for i := range count {
		addr = addr.Next()
		namespace, job := benchJob(int(topology.SubnetNumber(peer.Subnets[0])) + i)
		container := model.Container{Addrs: []netip.Addr{addr}, Job: model.Job{Namespace: namespace, ID: job, Group: "main"}}
		workload.Containers = append(workload.Containers, container)
		for _, protocol := range []portmap.Protocol{portmap.TCP, portmap.UDP} {
			at := netip.AddrPortFrom(netip.IPv4Unspecified(), uint16(20000+i))
			workload.Ports = append(workload.Ports, model.MappedPort{Protocol: protocol, At: at, To: netip.AddrPortFrom(addr, lab.Port)})
		}
	}
	_, err := s.Hold(s.T.Context(), peer, workload)
	s.Must(errors.Join(err, s.Announce(s.T.Context())))
	return addr
}

func (s *simulation) addPeer() topology.Node {
	i := len(s.peers) + 1 // the real node gets the first subnet
	peer := topology.Node{
		ID: fmt.Sprintf("%032d", i), Name: fmt.Sprint("simulated", i), Subnets: s.SubnetsAt(i), MTU: 1500,
		Release: config.Release, Policy: true, Lists: true,
		Addrs: []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("198.18.%d.%d/24", i/250, 1+i%250))},
	}
	s.peers = append(s.peers, peer)
	s.publish(peer, containersPerPeer)
	return peer
}

func (b *clusterBench) measureScale() {
	b.WritePolicy(benchPolicy(policyRules, 0))
	network := b.mesh(meterPort, lab.PolicyKey, builtinNFTables.keys())
	m, s, n := b.startMeter(), b.simulate(), b.node(site.East)
	for range max(3, b.times(simulatedPeers)) {
		s.addPeer()
	}
	b.row(fmt.Sprintf("One agent with %s peers", grouped(len(s.peers))), "Time (ms)", "Requests", "Answers (kB)")
	// event counts until the agent has had time to fall silent.
	event := func(what string, times int, f func() (milliseconds float64)) {
		var took, requests, kilobytes []float64
		for range b.times(times) {
			m.requests.Store(0)
			m.bytes.Store(0)
			took = append(took, f())
			time.Sleep(10 * b.plan.window)
			requests, kilobytes = append(requests, float64(m.requests.Load())), append(kilobytes, float64(m.bytes.Load())/1000)
		}
		b.row(what, rounded(median(took)), grouped(int(median(requests))), rounded(median(kilobytes)))
	}
	// The ledger has a change before the kernel does, and the digest says when that has followed.
	applied := func(done func() bool) {
		for start := time.Now(); ; time.Sleep(2 * time.Millisecond) {
			if done() {
				if _, err := os.Stat(n.Path(lab.StateDir + "/digest")); err == nil {
					return
				}
			}
			if time.Since(start) > 2*time.Minute {
				b.T.Fatal("the agent has not applied a change")
			}
		}
	}
	mentions := func(path, text string) func() bool {
		return func() bool {
			data, _ := os.ReadFile(n.Path(path))
			return strings.Contains(string(data), text)
		}
	}
	const dir = "/var/lib/nomad-bridge-cni/cluster/networks/" + meshName

	event("Joining", 1, func() float64 {
		return milliseconds(func() {
			n.StartAgent()
			applied(mentions(lab.StateDir+"/networks/"+meshName+".json", meshName))
		})
	})
	if routes := strings.Count(n.Routes(), " via "); routes != len(s.peers) {
		b.T.Errorf("%d routes lead to the subnets of %d peers", routes, len(s.peers))
	}
	started := 0
	event("A container starts on a peer", 20, func() float64 {
		peer := s.peers[started%len(s.peers)]
		started += 37
		file := strings.TrimSpace(n.Sh(fmt.Sprintf("grep -lF %q %s/remote/*", peer.ID, dir)))
		return milliseconds(func() { applied(mentions(file, `"`+s.publish(peer, containersPerPeer+1).String()+`"`)) })
	})
	event("A peer joins", 10, func() float64 {
		return milliseconds(func() { applied(mentions(dir+"/peers.json", s.addPeer().ID)) })
	})
	event("A minute passes", 1, func() float64 { return milliseconds(func() { time.Sleep(590 * b.plan.window) }) })
	process := processOf{b.Host, n.AgentPID()}
	resident, peak := process.megabytes("VmRSS"), process.megabytes("VmHWM")
	event("The agent restarts", 1, func() float64 {
		n.KillAgent()
		n.Sh("rm -r /run/nomad-bridge-agent")
		return milliseconds(func() {
			n.StartAgent()
			applied(mentions("/run/nomad-bridge-agent/"+meshName+".json", `"joined":true`))
		})
	})
	time.Sleep(50 * b.plan.window) // for its first sweep
	var adds []float64
	for range b.times(30) + 1 {
		adds = append(adds, b.timeAdd(n, network))
	}
	if b.plan.timed {
		fmt.Printf("\nThe agent holds %.0f MB at rest, and %.0f MB at most. An ADD takes %.1f ms. The server spends %.2f ms of a core on each agent that follows a change.\n",
			resident, peak, median(adds[1:]), s.serverCost())
	}
}

// serverCost returns the server's processor time for the requests with which an agent follows one change.
func (s *simulation) serverCost() (milliseconds float64) {
	const followers = 2000
	ctx, server := s.T.Context(), processOf{s.Host, s.server.PID()}
	const dir = registry.Root + meshName + "/"
	before := server.processorSeconds()
	for range followers {
		for _, prefix := range []string{"bells/", "bells/", "nodes/01/"} {
			_, err := s.Store.List(ctx, dir+prefix)
			s.Must(err)
		}
		_, err := s.Store.Read(ctx, dir+"nodes/01/10-64-1-0")
		s.Must(err)
	}
	return (server.processorSeconds() - before) * 1000 / followers
}
