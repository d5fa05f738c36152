package mesh

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// rebuildServer replaces the server with an empty one, and gives the nodes a new token.
func (f *fixture) rebuildServer() {
	f.T.Helper()
	f.server.Kill()
	f.Must(os.RemoveAll(f.server.Dir + "/data"))
	f.server.Start()
	authorize(f.Host, f.server)
}

// awaitInStore waits until the servers have a variable for each of so many nodes.
func (f *fixture) awaitInStore(nodes int) {
	f.T.Helper()
	f.Eventually(func() error {
		if variables := f.variables(); strings.Count(variables, "/nodes/") != nodes {
			return fmt.Errorf("the servers have:\n%s", variables)
		}
		return nil
	})
}

// The range has room for four nodes. The servers forget three of them, one of whose agents is stopped.
func TestNoSubnetIsHeldTwiceWhenTheServersForget(t *testing.T) {
	for how, forget := range map[string]func(f *fixture){
		"restored": func(f *fixture) { f.snapshot("restore") },
		"rebuilt":  (*fixture).rebuildServer,
	} {
		t.Run(how, func(t *testing.T) {
			run(t, lab.NFTables, func(f *fixture) {
				f.WritePolicy(tenantsApart)
				network := f.Network(name, clusterKey(`{"subnet": "10.64.0.0/22", "nodePrefix": 24}`), lab.PolicyKey)
				a, late := f.node("a", site.East, 1), f.node("late", site.West, 9)
				site.Join(name, a)
				f.snapshot("save")
				b, c, silent := f.node("b", site.East, 2), f.node("c", site.West, 3), f.node("silent", site.West, 4)
				site.Join(name, b, c, silent)
				var containers []*lab.Container
				for _, n := range []*site.Node{a, b, c, silent} {
					containers = append(containers, n.Add(network, n.Container("on-"+n.Name).As("prod/web")))
				}
				f.awaitConnected(containers...)
				echo, stop := f.connect(containers[1], containers[3], 6000), containers[2].Stream(containers[3].IP(), containers[3].ID)
				silent.KillAgent()

				forget(f)
				if how == "rebuilt" { // Until the new token has got round, nobody can know that the cluster exists.
					f.awaitInStore(4)
				}
				late.StartAgent()
				late.AwaitProblem(name, "subnet", "all 4 subnets")
				f.awaitInStore(4)
				stop()
				f.Must(echo())

				// What the others have written back is enough for a node that has never heard of the silent one.
				c.Del(network, containers[2])
				c.KillAgent()
				c.Run(site.Agent, "release", "c")
				late.AwaitNoProblem(name)
				f.awaitConnected(containers[0], late.Add(network, late.Container("on-late").As("prod/web")))
				contains(t, late.Run(site.Plugin, "policy", "explain", containers[3].IP(), "prod/web", "80/tcp"), "allowed: prod/web")
			})
		})
	}
}

// The range has room for two nodes. A third reaches the rebuilt server before they do.
func TestRunningNodesKeepTheirSubnetsWhenTheServersForgetThem(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		network := f.Network(name, clusterKey(`{"subnet": "10.64.0.0/23", "nodePrefix": 24}`))
		a, b, late := f.node("a", site.East, 1), f.node("b", site.West, 2), f.node("late", site.West, 9)
		site.Join(name, a, b)
		ca, cb := a.Add(network, a.Container("ca")), b.Add(network, b.Container("cb"))
		f.awaitConnected(ca, cb)
		echo, stop := f.connect(ca, cb, 6000), ca.Stream(cb.IP(), cb.ID)

		for _, n := range []*site.Node{a, b} {
			n.Sh("ip rule add priority 10 ipproto tcp dport 4646 prohibit")
		}
		f.rebuildServer()
		site.Join(name, late)
		for _, n := range []*site.Node{a, b} {
			n.Sh("ip rule del priority 10")
		}
		late.AwaitProblem(name, "subnet", "all 2 subnets")
		a.AwaitNoProblem(name)
		b.AwaitNoProblem(name)
		stop()
		f.Must(echo())
	})
}

func TestReplacementAtADeadNodesAddress(t *testing.T) {
	run(t, lab.IPTablesNFT, func(f *fixture) {
		n := f.underPolicy(tenantsApart)
		dead := n.c.Subnets(name)[0]
		n.c.KillAgent()
		f.Sh("ip link set c nomaster")

		heir := f.node("heir", site.West, 3)
		f.Sh("ip neigh flush all")
		heir.StartAgent()
		f.awaitNoRoute(n.a, dead.String())
		heir.AwaitNoProblem(name)
		ch := n.add(heir, "ch", "prod/web", 8080)
		f.awaitConnected(n.ca, ch)
		f.Must(n.ca.ReachAsItself(heir.V4(), 8080, ch.ID))

		// The other machine was not dead after all. It reaches the servers through a router of its own.
		f.Sh(`ip link set c up; ip addr add 203.0.113.1/24 dev c`)
		n.c.Sh("ip addr add 203.0.113.2/24 dev eth0; ip route add " + site.East.V4(site.Router) + " via 203.0.113.1 src 203.0.113.2")
		n.c.StartAgent()
		for _, node := range []*site.Node{n.c, heir} {
			node.AwaitProblem(name, "path", "both nodes have run with that address", "cluster.interface")
		}
		agent.Wait(f.Host, func() error { return site.Connected(n.ca, ch) })
	})
}
