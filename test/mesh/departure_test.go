package mesh

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// nodeRight returns what the documentation adds to the policy, so that forgotten nodes are released.
func (f *fixture) nodeRight() string {
	text, err := os.ReadFile(filepath.Join(lab.Root(), "docs", "cluster.md"))
	f.Must(err)
	block := regexp.MustCompile("(?s)```hcl\n(node .*?)```").FindSubmatch(text)
	if block == nil {
		f.T.Fatal("docs/cluster.md gives no right to read nodes")
	}
	return string(block[1])
}

// awaitClient waits until a node has heard that a peer is one of Nomad's clients, in a network.
func (f *fixture) awaitClient(n *site.Node, network, id string) {
	f.T.Helper()
	agent.Wait(f.Host, func() error {
		peers, err := os.ReadFile(n.Path("/var/lib/nomad-bridge-cni/cluster/networks/" + network + "/peers.json"))
		if err == nil && !strings.Contains(string(peers), id) {
			return fmt.Errorf("%s knows of no client %s: %s", n.Name, id, peers)
		}
		return err
	})
}

// One network is full, and a node waits to join it. In the other nobody waits.
func TestForgottenNodeIsReleased(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		const roomy = "roomy"
		full := f.Network(name, clusterKey(`{"subnet": "10.64.0.0/23", "nodePrefix": 24}`))
		f.Network(roomy, clusterKey(builtInRange))
		proxy, gone, late := f.node("proxy", site.East, 1), f.node("gone", site.East, 2), f.node("late", site.West, 3)
		late.Configure(full)
		client := agent.StartClient(f.Host, agent.Config{Name: gone.Name, Machine: gone.Machine, Address: gone.V4(), HCL: agent.ACLOn}, f.server)
		site.Join(name, proxy, gone)
		agent.Ready(client)

		// Without the right there is only a hint, where the range is full.
		late.StartAgent()
		late.AwaitProblem(name, "subnet", "all 2 subnets", strings.TrimSpace(f.nodeRight()))
		gone.AwaitNoProblem(name)
		equal(t, "a warning in the log of a client's agent", strings.Contains(gone.AgentLog(), "WARN"), false)
		late.KillAgent()

		f.server.SetPolicy(aclPolicy, agent.DocumentedPolicy(f.Host, "cluster.md")+f.nodeRight())
		gone.ReloadAgent()
		f.awaitClient(proxy, name, client.NodeID())
		f.awaitClient(proxy, roomy, client.NodeID())
		subnet, roomySubnet := gone.Subnets(name)[0], gone.Subnets(roomy)[0]

		// Both agents are silent now, and only one machine has ever been a client.
		client.Kill()
		gone.KillAgent()
		proxy.KillAgent()
		_, _, err := f.server.API.Nodes().Purge(client.NodeID(), nil)
		f.Must(err)
		late.StartAgent()
		agent.Wait(f.Host, func() error {
			if late.Subnets(name) == nil {
				return fmt.Errorf("%s has no subnet", late.Name)
			}
			return nil
		})
		equal(t, "the subnet of the node that waited", late.Subnets(name)[0], subnet)
		equal(t, "the nodes that are left", len(late.Nodes()[0].Nodes), 2)

		proxy.StartAgent()
		f.awaitNoRoute(proxy, roomySubnet.String())
		contains(t, proxy.AgentLog(), "released a node that Nomad has forgotten")
	})
}

func TestUnansweredRollCallRefusesNoContainer(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		f.WritePolicy(`{"version": 1, "isolateNamespaces": true}`)
		network := f.Network(name, clusterKey(site.Range4), lab.PolicyKey)
		a, b := f.node("a", site.East, 1), f.node("b", site.East, 2)
		site.Join(name, a)

		// A node that joins calls those that are there.
		f.server.SetPolicy(aclPolicy, `namespace "default" {
			variables {
				path "nomad-bridge-cni/*" { capabilities = ["read", "write"] }
				path "nomad-bridge-cni/mesh/answers/*" { capabilities = ["read"] }
			}
		}`)
		b.StartAgent()
		a.AwaitProblem(name, "access")
		onA := a.Add(network, a.Container("ca").As("prod/web"))
		b.AwaitNoProblem(name)
		f.awaitConnected(onA, b.Add(network, b.Container("cb").As("prod/web")))
	})
}
