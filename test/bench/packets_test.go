package bench

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// apiToDB is the policy of the networks that have one. The clients are of the job api, and the servers of db.
const apiToDB = `{"version": 1, "isolateNamespaces": true, "rules": [
	{"select": {"namespace": "prod", "job": "db"}, "ingress": [{"from": [{"namespace": "prod", "job": "api"}], "ports": ["80/tcp"]}]},
	{"select": {"namespace": "prod", "job": "api"}, "egress": [{"to": [{"namespace": "prod", "job": "db"}], "ports": ["80/tcp"]}]}]}`

// packetNetwork is one way to join the containers of two nodes on one LAN.
type packetNetwork struct {
	title string
	// keys are members of our entry. A network without any is made of stock plugins, and routed by hand.
	keys   []string
	tunnel bool
	// unfiltered turns br_netfilter off, as on a host where nothing has loaded it.
	unfiltered bool
	// least are the targets on one node and on two, as ratios to the network by hand.
	least [2]float64
}

func packetNetworks() []packetNetwork {
	fast := builtinNFTables.keys()
	return []packetNetwork{
		{title: "by hand"},
		{title: "routed, policy", keys: []string{routed.keys(), lab.PolicyKey}, least: [2]float64{0.90, 0.95}},
		{title: "routed", keys: []string{routed.keys()}, least: [2]float64{1.00, 1.05}},
		{title: "bridge, policy", keys: []string{fast, lab.PolicyKey}, least: [2]float64{0.82, 0.78}},
		{title: "bridge", keys: []string{fast}, least: [2]float64{0.93, 0.93}},
		{title: "bridge, iptables", keys: []string{iptables.keys()}},
		{title: "bridge, no br_netfilter", keys: []string{fast}, unfiltered: true},
		{title: "by hand, VXLAN", tunnel: true},
		{title: "bridge, VXLAN", keys: []string{fast}, tunnel: true},
	}
}

// packetSite is a packetNetwork that runs.
type packetSite struct {
	packetNetwork
	name     string
	nodes    [2]*site.Node
	networks [2]*lab.Network
	// paths lead from a client on the first node to a server on each.
	paths [2]*packetPath
	// samples holds for each path and each packetLoad one rate a round.
	samples [2][len(packetLoads)][]float64
}

// TestPacketCost measures what a packet costs the processor. All networks are alive at once, and take turns.
func TestPacketCost(t *testing.T) {
	p, err := planFromFlags(flag.CommandLine)
	if err != nil {
		t.Fatal(err)
	}
	if !agent.Isolate(t) {
		return
	}
	b := &clusterBench{Site: site.New(lab.NewHost(t, lab.NFTables)), plan: p}
	server := agent.StartServer(b.Host, agent.Config{Address: site.East.V4(site.Router)})
	agent.Ready(server)
	b.WritePolicy(apiToDB)

	networks := packetNetworks()
	if !p.timed {
		networks = networks[:2]
	}
	var sites []*packetSite
	for i, network := range networks {
		sites = append(sites, b.startPacketSite(network, fmt.Sprint("net", i)))
	}
	for _, s := range sites {
		b.connectPacketSite(s)
	}
	b.takeTurns(sites)
	if p.timed {
		fmt.Printf("\n%s\n%s\n", table(packetTable(sites, 0)), table(packetTable(sites, 1)))
	}
}

func (b *clusterBench) startPacketSite(network packetNetwork, name string) *packetSite {
	s := &packetSite{packetNetwork: network, name: name}
	for i := range s.nodes {
		b.nodes++
		s.nodes[i] = b.Node(fmt.Sprint("node", b.nodes), site.East, b.nodes)
		s.nodes[i].Sysctl("net/ipv4/ip_forward", "1")
		s.nodes[i].Sysctl("net/bridge/bridge-nf-call-iptables", map[bool]string{false: "1", true: "0"}[s.unfiltered])
	}
	for i, n := range s.nodes {
		if s.keys == nil {
			routeByHand(n, s.nodes[1-i], s.tunnel)
			continue
		}
		const format = `"cluster": {"ranges": [%s], "tunnel": %q, "nomad": {"address": "http://%s:4646"}}`
		cluster := fmt.Sprintf(format, site.Range4, map[bool]string{false: "auto", true: "always"}[s.tunnel], site.East.V4(site.Router))
		s.networks[i] = b.Network(name, append(s.keys, cluster)...)
		n.Configure(s.networks[i])
		n.StartAgent()
	}
	return s
}

// routeByHand gives a machine the rules and the route that flannel would. Each machine's subnet has its number.
func routeByHand(n, peer *site.Node, tunnel bool) {
	n.Sh(`iptables -N FWD; iptables -A FORWARD -j FWD
		iptables -A FWD -s 10.200.0.0/16 -j ACCEPT; iptables -A FWD -d 10.200.0.0/16 -j ACCEPT
		iptables -t nat -A POSTROUTING -s 10.200.0.0/16 ! -d 10.200.0.0/16 -j MASQUERADE`)
	if !tunnel {
		n.Sh(fmt.Sprintf("ip route add 10.200.%d.0/24 via %s", peer.Number, peer.V4()))
		return
	}
	n.Sh(fmt.Sprintf(`ip link add vx0 address 02:00:00:00:00:%02[1]x up type vxlan id 1 dstport 4789 local %[2]s dev eth0 nolearning
		ip neigh add 10.200.%[3]d.0 lladdr 02:00:00:00:00:%02[3]x dev vx0; bridge fdb add 02:00:00:00:00:%02[3]x dev vx0 dst %[4]s
		ip route add 10.200.%[3]d.0/24 via 10.200.%[3]d.0 dev vx0 onlink`, n.Number, n.V4(), peer.Number, peer.V4()))
}

// attachByHand runs the stock bridge and portmap plugins, as flannel has a runtime do, and returns the address.
func (b *clusterBench) attachByHand(n *site.Node, c *lab.Container) string {
	const script = `export CNI_COMMAND=ADD CNI_CONTAINERID=%[1]s CNI_NETNS=/run/netns/%[1]s CNI_IFNAME=eth0 CNI_PATH=%[2]s
		result=$(echo '{"cniVersion": "1.0.0", "name": "hand", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true, "mtu": 1450,
			"ipam": {"type": "host-local", "subnet": "10.200.%[3]d.0/24"}}' | %[2]s/bridge)
		echo '{"cniVersion": "1.0.0", "name": "hand", "prevResult": '"$result"',
			"runtimeConfig": {"portMappings": [{"hostPort": %[4]d, "containerPort": 80, "protocol": "tcp"}]}}' | %[2]s/portmap >/dev/null`
	n.Sh(fmt.Sprintf(script, c.ID, lab.StockDir(), n.Number, c.Mappings[0].HostPort))
	return c.Sh(`ip -4 -o addr show eth0 | awk '{ sub("/.*", "", $4); printf "%s", $4 }'`)
}

// connectPacketSite starts the containers, and then ends the agents, which handle no packet.
func (b *clusterBench) connectPacketSite(s *packetSite) {
	if s.keys != nil {
		site.Converge(s.name, s.nodes[:]...)
	}
	attach := func(node int, job string) (*lab.Container, string) {
		b.containers++
		c := s.nodes[node].Container(fmt.Sprint("task", b.containers), 8000+b.containers).As(job)
		c.StopServing()
		if s.keys == nil {
			return c, b.attachByHand(s.nodes[node], c)
		}
		return c, s.nodes[node].Add(s.networks[node], c).IP()
	}
	client, _ := attach(0, "prod/api")
	client.Sysctl("net/ipv4/tcp_slow_start_after_idle", "0")
	for node := range s.nodes {
		server, addr := attach(node, "prod/db")
		s.paths[node] = newPacketPath(b.Host, client.Netns, server.Netns, addr)
	}
	for _, n := range s.nodes {
		if s.keys != nil {
			n.KillAgent()
		}
		n.Sysctl("net/netfilter/nf_conntrack_tcp_timeout_close", "1")
	}
}

// takeTurns gives each path a short slice of each round, in a random order, so that all see the same machine.
func (b *clusterBench) takeTurns(sites []*packetSite) {
	const slice = 10 * time.Millisecond
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	order := rand.New(rand.NewPCG(1, 2))
	for kind, load := range packetLoads {
		for range b.times(100) {
			for _, turn := range order.Perm(2 * len(sites)) {
				s, path := sites[turn/2], turn%2
				rate, err := load.measure(s.paths[path], slice)
				if err != nil {
					b.T.Fatalf("%s, %s: %v", s.title, load.title, err)
				}
				s.samples[path][kind] = append(s.samples[path][kind], rate)
			}
		}
	}
}

// packetTable has each network's figures on one path, with the median of its ratios to the one by hand in the same round.
func packetTable(sites []*packetSite, path int) [][]string {
	header := []string{[]string{"One node", "Two nodes"}[path]}
	for _, load := range packetLoads {
		header = append(header, load.title)
	}
	lines := [][]string{append(header, "Target")}
	var byHand *packetSite
	for _, s := range sites {
		if s.keys == nil {
			byHand = s
		}
		line, verdict := []string{s.title}, "met"
		for kind, load := range packetLoads {
			var ratios []float64
			for round, rate := range s.samples[path][kind] {
				ratios = append(ratios, rate/byHand.samples[path][kind][round])
			}
			if median(ratios) < s.least[path] {
				verdict = "**missed**"
			}
			line = append(line, fmt.Sprintf("%s (%.2f)", rounded(load.inUnit(median(s.samples[path][kind]))), median(ratios)))
		}
		target := absent
		if s.least[path] > 0 {
			target = fmt.Sprintf("%.2f, %s", s.least[path], verdict)
		}
		lines = append(lines, append(line, target))
	}
	return lines
}
