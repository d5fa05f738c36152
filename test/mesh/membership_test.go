package mesh

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

func (f *fixture) awaitNoRoute(n *site.Node, to string) {
	f.T.Helper()
	agent.Wait(f.Host, func() error {
		if overlay := overlayOf(n); strings.Contains(overlay, to) {
			return fmt.Errorf("%s still has %s:\n%s", n.Name, to, overlay)
		}
		return nil
	})
}

func TestFullRangeAndRelease(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		network := f.Network(name, clusterKey(`{"subnet": "10.64.0.0/23", "nodePrefix": 24}`))
		a, old, late := f.node("a", site.East, 1), f.node("old", site.West, 2), f.node("late", site.West, 3)
		site.Join(name, a, old)
		ca, stale := a.Add(network, a.Container("ca")), old.Add(network, old.Container("stale"))
		subnet := old.Subnets(name)[0]

		late.StartAgent()
		late.AwaitProblem(name, "subnet", "all 2 subnets", "release")
		waiting := late.Container("waiting")
		f.Refused(late.Call("ADD", network, waiting), codeRetry, "no subnet yet")
		f.refuses(a, []string{site.Agent, "release", "nobody"}, `no node is named "nobody"`)
		f.refuses(a, []string{site.Agent, "release", "old"}, "answers", "stop the agent")
		old.KillAgent()
		f.refuses(old, []string{site.Agent, "release", "old"}, "containers of this node still use")
		for _, row := range a.Nodes("--ask")[0].Nodes {
			equal(t, "the agent of "+row.Name, row.Agent, map[string]string{"a": "answers", "old": "silent"}[row.Name])
		}
		f.Must(site.Connected(ca, stale))

		contains(t, a.Run(site.Agent, "release", subnet.String()), `"old"`)
		f.awaitNoRoute(a, old.V4())
		site.Converge(name, a, late)
		equal(t, "the subnet of the node that waited", late.Subnets(name)[0], subnet)
		late.Add(network, waiting)
		f.Must(site.Connected(ca, waiting))
		equal(t, "the released node gets in", f.arrives(stale.Netns, "", ca), false)

		// It comes back, and must let go.
		old.StartAgent()
		old.AwaitProblem(name, "subnet", `belongs to node "late"`, "stop this node's containers")
		f.Refused(old.Call("ADD", network, old.Container("refused")), codeRetry, "no subnet yet")
		equal(t, "the released node's tunnels", old.Sh("ip link show type vxlan"), "")
		f.Must(site.Connected(ca, waiting))

		// A node that has been drained leaves by itself.
		a.Del(network, ca)
		a.KillAgent()
		a.Run(site.Agent, "release", "a")
		equal(t, "what is left on the node that has left", a.Sh("ip route show table all proto 110; ip link show type vxlan; nft list tables | grep cluster || true"), "")
		old.Del(network, stale)
		old.ReloadAgent()
		site.Converge(name, old, late)
		f.Must(site.Connected(old.Add(network, old.Container("fresh")), waiting))
	})
}

func TestCopiedMachineIsRefused(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.trio(clusterKey(site.Range4))
		twin := f.node("twin", site.East, 9)
		f.Sh("cp -a " + n.c.Path("/var/lib/nomad-bridge-cni") + " " + twin.Path("/var/lib/"))
		stop := n.ca.Stream(n.cc.IP(), n.cc.ID)
		twin.StartAgent()
		twin.AwaitProblem(name, "clone", `node "c"`, "delete /var/lib/nomad-bridge-cni/cluster")
		f.Refused(twin.Call("ADD", n.network, twin.Container("refused")), codeRetry)

		twin.KillAgent()
		twin.Sh("rm -r /var/lib/nomad-bridge-cni/cluster")
		twin.StartAgent()
		site.Converge(name, append(n.nodes(), twin)...)
		stop()
		f.Must(site.Connected(n.ca, n.cc, n.add(twin, "ct", "prod/web")))
	})
}

// A roll call for the node's old address would hold up its peers for seconds.
func TestMovedNodeIsNoCopyAfterAFailedWrite(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n, policy := f.trio(clusterKey(site.Range4)), agent.DocumentedPolicy(f.Host, "cluster.md")
		lastCall := regexp.MustCompile(`bells/call \d+`)
		before := lastCall.FindString(f.variables())
		f.server.SetPolicy(aclPolicy, strings.Replace(policy, `"write"`, `"list"`, 1))
		n.b.Move(site.West, 2)
		n.b.AwaitProblem(name, "access", `"write"`)
		f.server.SetPolicy(aclPolicy, policy)
		n.b.AwaitNoProblem(name)
		f.awaitConnected(n.ca, n.cb, n.cc)
		equal(t, "the last roll call", lastCall.FindString(f.variables()), before)
	})
}

func TestLostFilesAreMadeAnew(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.trio(clusterKey(site.Range4))
		const dir = "/var/lib/nomad-bridge-cni/cluster/"
		subnets := fmt.Sprint(n.a.Subnets(name))
		for _, harm := range []string{
			"echo '{' >networks/mesh/membership.json", ": >networks/mesh/peers.json", "echo 1 >networks/mesh/seen.json", "rm node-id", "rm -r networks",
		} {
			n.a.KillAgent()
			n.a.Sh("cd " + dir + "; " + harm)
			_, _ = n.a.TryRun(site.Plugin, "repair") // which can only close the network to the others
			f.Must(os.RemoveAll(n.a.Path("/run/nomad-bridge-agent")))
			n.a.StartAgent()
			n.a.AwaitNoProblem(name)
			f.awaitConnected(n.ca, n.cb, n.cc)
			equal(t, "the subnets after "+harm, fmt.Sprint(n.a.Subnets(name)), subnets)
			equal(t, "the nodes after "+harm, len(n.b.Nodes()[0].Nodes), 3)
		}
	})
}

func TestTwoNetworks(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		const second = "a.second-network"
		other := f.Network(second, clusterKey(`{"subnet": "10.128.0.0/16", "nodePrefix": 26}`))
		n := f.trio(clusterKey(site.Range4))
		site.Converge(second, n.nodes()...)
		oa, oc := n.a.Add(other, n.a.Container("oa")), n.c.Add(other, n.c.Container("oc"))
		f.Must(site.Connected(oa, oc))
		f.Must(site.Connected(n.ca, n.cc))
		oa.Misses(n.cc.IP(), lab.Port)
		equal(t, "networks that are listed", len(n.a.Nodes()), 2)
		equal(t, "networks that are listed by name", len(n.a.Nodes("--network", second)), 1)
	})
}

func TestAddThatWaitsWhileTheSubnetGoesIsRefused(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		network, a := f.Network(name, clusterKey(site.Range4)), f.node("a", site.East, 1)
		site.Join(name, a)
		a.Del(network, a.Add(network, a.Container("first")))
		a.KillAgent()
		release := f.HoldLock(a.Path(lab.HostLock))
		late, outcome := a.Container("late"), make(chan error)
		go func() { outcome <- a.Call("ADD", network, late) }()
		f.AwaitLockWaiter()
		a.Sh("rm -r /var/lib/nomad-bridge-cni/cluster/networks/mesh")
		release()
		f.Refused(<-outcome, codeRetry, "subnet has just changed")
	})
}
