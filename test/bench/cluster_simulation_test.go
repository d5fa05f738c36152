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
	"sync"
	"sync/atomic"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/member"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/feature/policy"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/pkg/portmap"
	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

const meterPort = 4700

// startServers returns three servers on machines of their own, the leader first. All simulated nodes
// come from one address, so the servers do not limit a client's connections.
func (b *clusterBench) startServers() (servers []*agent.Agent) {
	const unlimited = "limits {\n http_max_conns_per_client = 0\n rpc_max_conns_per_client = 0\n}\n"
	addrs := []string{site.East.V4(101), site.East.V4(102), site.East.V4(103)}
	for i := range addrs {
		n := b.Node(fmt.Sprint("server", i+1), site.East, 101+i)
		servers = append(servers, agent.StartServer(b.Host, agent.Config{Name: n.Name, Machine: n.Machine, Address: n.V4(), Peers: addrs, HCL: unlimited}))
	}
	agent.Ready(servers...)
	leader, err := servers[0].API.Status().Leader()
	b.Must(err)
	for i, server := range servers {
		if server.Address == netip.MustParseAddrPort(leader).Addr().String() {
			servers[0], servers[i] = servers[i], servers[0]
		}
	}
	return servers
}

func httpAddress(server *agent.Agent) string {
	return "http://" + net.JoinHostPort(server.Address, "4646")
}

// meter stands between the agent and a server, and counts the answers.
type meter struct{ requests, forLeader, bytes atomic.Int64 }

func (m *meter) reset() {
	m.requests.Store(0)
	m.forLeader.Store(0)
	m.bytes.Store(0)
}

func (b *clusterBench) startMeter(server *agent.Agent) *meter {
	m := &meter{}
	target, err := url.Parse(httpAddress(server))
	b.Must(err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport, proxy.ErrorHandler = &http.Transport{MaxIdleConnsPerHost: 16}, func(http.ResponseWriter, *http.Request, error) {}
	proxy.ModifyResponse = func(r *http.Response) error {
		body, err := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		m.requests.Add(1)
		m.bytes.Add(int64(len(body)))
		if !r.Request.URL.Query().Has("stale") {
			m.forLeader.Add(1)
		}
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
	servers []*agent.Agent
	network *config.Network
	peers   []*simulatedPeer
}

// simulatedPeer has a connection and a directory of its own, so that the peers compete as real ones do.
type simulatedPeer struct {
	topology.Node
	directory  *registry.Directory
	containers int
}

// simulate founds the cluster that the conflist describes.
func (b *clusterBench) simulate(servers []*agent.Agent) *simulation {
	files, err := conflist.Load(config.Schema{policy.Feature{}, cluster.Feature{}}, []string{lab.ConfDir})
	b.Must(err)
	s := &simulation{clusterBench: b, servers: servers, network: files[0].Network}
	_, err = s.connect(servers[0]).Found(b.T.Context())
	b.Must(err)
	return s
}

func (s *simulation) connect(server *agent.Agent) registry.Registry {
	client, err := nomad.New(nomad.Config{Address: httpAddress(server)})
	s.Must(err)
	return member.Registry(client, s.network)
}

// addPeer has a new peer claim a subnet, and list so many containers.
func (s *simulation) addPeer(containers int) *simulatedPeer {
	i := len(s.peers) + 1
	r := s.connect(s.servers[i%len(s.servers)])
	peer := &simulatedPeer{directory: registry.Open(r, nil), containers: containers - 1}
	peer.Node = topology.Node{
		ID: fmt.Sprintf("%032d", i), Name: fmt.Sprint("simulated", i), MTU: 1500, Release: config.Release, Policy: true, Lists: true,
		Addrs: []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("198.18.%d.%d/24", i/250, 1+i%250))},
	}
	markers, _, err := r.Channel().AwaitMarkers(s.T.Context(), 0)
	s.Must(err)
	peer.directory.HearMarkers(markers)
	peer.Node, err = peer.directory.Hold(s.T.Context(), peer.Node, topology.Workload{})
	s.Must(err)
	s.peers = append(s.peers, peer)
	_, err = s.startContainer(peer)
	s.Must(err)
	return peer
}

// confirmAll has every peer answer the latest request for a confirmation, all at once.
func (s *simulation) confirmAll() {
	ctx := s.T.Context()
	first := s.peers[0].directory
	var request uint64
	s.Eventually(func() error {
		markers, _, err := first.Channel().AwaitMarkers(ctx, 0)
		first.HearMarkers(markers)
		if request = first.LastRequest(); request == 0 {
			return errors.Join(errors.New("no node has asked for a confirmation"), err)
		}
		return nil
	})
	var writers sync.WaitGroup
	for _, peer := range s.peers {
		writers.Go(func() {
			if err := peer.directory.Confirm(ctx, peer.Subnets[0], request); err != nil {
				s.T.Error(err)
			}
		})
	}
	writers.Wait()
}

// releasePeer has the newest peer leave.
func (s *simulation) releasePeer() *simulatedPeer {
	peer := s.peers[len(s.peers)-1]
	s.peers = s.peers[:len(s.peers)-1]
	s.Must(peer.directory.Release(s.T.Context(), peer.Node))
	return peer
}

// startContainer gives a peer one more, and returns its address.
func (s *simulation) startContainer(peer *simulatedPeer) (netip.Addr, error) {
	peer.containers++
	return s.publish(peer)
}

// stopContainer takes a peer's newest away, and returns its address.
func (s *simulation) stopContainer(peer *simulatedPeer) netip.Addr {
	peer.containers--
	last, err := s.publish(peer)
	s.Must(err)
	return last.Next()
}

// publish writes a peer's containers, and returns the address of the last. Each is of another job, and has a mapped port.
func (s *simulation) publish(peer *simulatedPeer) (addr netip.Addr, err error) {
	var workload topology.Workload
	addr = model.GatewayOf(peer.Subnets[0])
	for i := range peer.containers {
		addr = addr.Next()
		namespace, job := benchJob(int(topology.SubnetNumber(peer.Subnets[0])) + i)
		container := model.Container{Addrs: []netip.Addr{addr}, Job: model.Job{Namespace: namespace, ID: job, Group: "main"}}
		workload.Containers = append(workload.Containers, container)
		for _, protocol := range []portmap.Protocol{portmap.TCP, portmap.UDP} {
			at := netip.AddrPortFrom(netip.IPv4Unspecified(), uint16(20000+i))
			workload.Ports = append(workload.Ports, model.MappedPort{Protocol: protocol, At: at, To: netip.AddrPortFrom(addr, lab.Port)})
		}
	}
	_, err = peer.directory.Hold(s.T.Context(), peer.Node, workload)
	return addr, errors.Join(err, peer.directory.Announce(s.T.Context()))
}
