package bench

import (
	"errors"
	"flag"
	"fmt"
	"os/exec"
	"slices"
	"testing"
	"time"

	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

const (
	meshName     = "mesh"
	tenantsApart = `{"version": 1, "isolateNamespaces": true}`
)

// clusterBench is a site whose router runs a Nomad server.
type clusterBench struct {
	*site.Site
	plan  plan
	lines [][]string
	// server is nil in the part that has three.
	server *agent.Agent
	// nodes counts the machines, and containers their containers.
	nodes, containers int
}

func TestClusterCost(t *testing.T) {
	p, err := planFromFlags(flag.CommandLine)
	if err != nil {
		t.Fatal(err)
	}
	for _, part := range []struct {
		name string
		run  func(*clusterBench)
	}{
		{"add", (*clusterBench).measureAdds},
		{"convergence", (*clusterBench).measureConvergence}, {"scale", (*clusterBench).measureScale},
	} {
		// The outer subtest waits for the parallel one inside it.
		t.Run(part.name, func(t *testing.T) {
			t.Run("site", func(t *testing.T) {
				if !agent.Isolate(t) {
					return
				}
				b := &clusterBench{Site: site.New(lab.NewHost(t, lab.NFTables)), plan: p}
				if part.name != "scale" { // That has three servers of its own.
					b.server = agent.StartServer(b.Host, agent.Config{Address: site.East.V4(site.Router)})
					agent.Ready(b.server)
				}
				if part.run(b); p.timed {
					fmt.Printf("\n%s\n", table(b.lines))
				}
			})
		})
	}
}

// times returns how many samples to take.
func (b *clusterBench) times(n int) int {
	if b.plan.timed {
		return n
	}
	return 1
}

func (b *clusterBench) row(cells ...string) { b.lines = append(b.lines, cells) }

// mesh writes the conflist of a network whose agents call the server at a port of the router.
func (b *clusterBench) mesh(port int, keys ...string) *lab.Network {
	return b.Network(meshName, append(keys, fmt.Sprintf(`"cluster": {"ranges": [%s], "nomad": {"address": "http://%s:%d"}}`, site.Range4, site.East.V4(site.Router), port))...)
}

func (b *clusterBench) node(lan site.LAN) *site.Node {
	b.nodes++
	n := b.Node(fmt.Sprint("node", b.nodes), lan, b.nodes)
	n.Serve(lab.Port)
	return n
}

// trio returns a machine, one on its LAN, and one beyond the router.
func (b *clusterBench) trio() []*site.Node {
	return []*site.Node{b.node(site.East), b.node(site.East), b.node(site.West)}
}

func (b *clusterBench) container(n *site.Node, hostPorts ...int) *lab.Container {
	b.containers++
	return n.Container(fmt.Sprint("task", b.containers), hostPorts...).As("prod/web")
}

func milliseconds(f func()) float64 {
	start := time.Now()
	f()
	return time.Since(start).Seconds() * 1000
}

// timeAdd returns the time of an ADD with two ports, less that to enter the node's namespaces.
func (b *clusterBench) timeAdd(n *site.Node, network *lab.Network) float64 {
	c := b.container(n, 8080, 8081)
	time.Sleep(b.plan.window) // for the kernel and the agents to finish with the last one
	run := func(cmd *exec.Cmd) float64 { return milliseconds(func() { b.Must(cmd.Run()) }) }
	entering := run(n.Command("true")) - run(b.Command("true"))
	took := milliseconds(func() { n.Add(network, c) })
	n.Del(network, c)
	return took - entering
}

// measureAdds takes turns on two machines. Both run the agent, and one has two peers.
func (b *clusterBench) measureAdds() {
	b.row("ADD (ms)", "Local network", "Cluster network", "Ratio")
	member, lone := b.node(site.East), b.node(site.East)
	peers := []*site.Node{member, b.node(site.East), b.node(site.West)}
	for i, who := range []contender{builtinNFTables, nftables, builtinIPTables, iptables}[:b.times(4)] {
		mesh, local := b.mesh(4646, who.keys()), b.Network("local", who.keys())
		for _, n := range peers {
			n.Configure(mesh)
		}
		if lone.Configure(local); i == 0 {
			site.Join(meshName, peers...)
			lone.StartAgent()
		}
		var samples [2][]float64
		for j := range b.times(60) + 1 {
			// The first call with another conflist compares everything.
			if without, with := b.timeAdd(lone, local), b.timeAdd(member, mesh); j > 0 {
				samples[0], samples[1] = append(samples[0], without), append(samples[1], with)
			}
		}
		without, with := median(samples[0]), median(samples[1])
		b.row(who.title(), rounded(without), rounded(with), fmt.Sprintf("%.2f", with/without))
	}
}

// untilAnswered returns the milliseconds from start until each of the clients has had an answer.
func (b *clusterBench) untilAnswered(start time.Time, addr func() []string, clients ...*lab.Netns) float64 {
	const wait = 5 * time.Millisecond
	ask := func(client *lab.Netns) error {
		addrs := addr()
		if len(addrs) == 0 {
			return errors.New("there is no address to ask")
		}
		conn, err := client.Dial(lab.UDP, addrs[0], lab.Port, wait)
		if err != nil {
			return err
		}
		defer conn.Close()
		_, err = lab.Exchange(conn, 2*wait)
		return err
	}
	for _, client := range clients {
		for err := ask(client); err != nil; err = ask(client) {
			if time.Sleep(wait); time.Since(start) > time.Minute {
				b.T.Fatalf("%s got no answer: %v", client.Name, err)
			}
		}
	}
	return time.Since(start).Seconds() * 1000
}

// measureConvergence has a policy under which an address that is not known is refused.
func (b *clusterBench) measureConvergence() {
	b.WritePolicy(tenantsApart)
	network := b.mesh(4646, lab.PolicyKey, builtinNFTables.keys())
	nodes := b.trio()
	site.Join(meshName, nodes...)
	var tasks []*lab.Netns
	for _, n := range nodes {
		tasks = append(tasks, n.Add(network, b.container(n)).Netns)
	}
	server := nodes[0].Add(network, b.container(nodes[0]))
	var joins, admissions, adds []float64
	for range b.times(30) {
		c := b.container(nodes[2])
		time.Sleep(3 * b.plan.window)
		adds = append(adds, milliseconds(func() { nodes[2].Add(network, c) }))
		admissions = append(admissions, b.untilAnswered(time.Now(), func() []string { return site.AddrsOf(server) }, c.Netns))
	}
	b.snapshot("save")
	for i := range b.times(10) {
		n := b.node([]site.LAN{site.West, site.East}[i%2])
		time.Sleep(3 * b.plan.window)
		start := time.Now()
		n.StartAgent()
		joins = append(joins, b.untilAnswered(start, func() []string { return n.Gateways(meshName) }, tasks...))
		tasks = append(tasks, n.Add(network, b.container(n)).Netns)
	}
	var restores []float64
	for range b.times(5) {
		restores = append(restores, b.timeRestore(len(tasks)))
	}
	b.row("Until (ms)", "Median", "Slowest")
	b.row("Every node is back in the store, from a restore", rounded(median(restores)), rounded(slices.Max(restores)))
	b.row("A new node answers every other, from its agent's start", rounded(median(joins)), rounded(slices.Max(joins)))
	b.row("An ADD under the policy returns, with the time to enter the node", rounded(median(adds)), rounded(slices.Max(adds)))
	b.row("Another node's policy admits a container, from the end of its ADD", rounded(median(admissions)), rounded(slices.Max(admissions)))
}

func (b *clusterBench) snapshot(verb string) {
	out, err := b.server.Command("operator", "snapshot", verb, "/run/lab/saved.snap").CombinedOutput()
	if err != nil {
		b.T.Fatalf("snapshot %s: %v: %s", verb, err, out)
	}
}

// timeRestore returns the milliseconds from a restore until the server has so many nodes again.
func (b *clusterBench) timeRestore(nodes int) float64 {
	time.Sleep(20 * b.plan.window)
	b.snapshot("restore")
	return milliseconds(func() {
		agent.Wait(b.Host, func() error {
			listed, _, err := b.server.API.Variables().PrefixList(registry.Dir(meshName)+"nodes/", nil)
			if err == nil && len(listed) != nodes {
				return fmt.Errorf("the server has %d of %d nodes", len(listed), nodes)
			}
			return err
		})
	})
}
