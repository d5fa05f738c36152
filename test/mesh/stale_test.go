package mesh

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// These tests stop a node's agent, so that the node lags behind the others.

// heirOf returns a container that asks for the address of one that has gone.
func heirOf(n *site.Node, gone *lab.Container, id, job string) *lab.Container {
	heir := n.Container(id).As(job)
	heir.Args = append(heir.Args, [2]string{"IP", gone.IP()})
	return heir
}

func TestLaggingNodeOpensNothing(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.underPolicy(onlyAPI)
		db, api := n.add(n.a, "db", "prod/db", 5432), n.add(n.c, "api", "prod/api")
		n.add(n.a, "open", "prod/web", 5433)
		f.awaitKnown(api, n.a)
		f.Must(api.ReachAsItself(n.a.V4(), 5432, db.ID))
		n.a.KillAgent()

		// a still takes the address for api's, and the heir's own node refuses.
		n.c.Del(n.network, api)
		heir := n.c.Add(n.network, heirOf(n.c, api, "heir", "ci/build"))
		heir.Misses(db.IP(), lab.Port)
		heir.Misses(n.a.V4(), 5432)
		heir.Reaches(n.a.V4(), 5433, "open")
		contains(t, n.c.Run(site.Plugin, "policy", "explain", heir.IP(), n.a.V4(), "5432/tcp"), "denied: ci/build/main to prod/db/main, 80/tcp")

		// a has not heard of this container, or of its port.
		unknown := n.add(n.c, "unknown", "prod/web", 8081)
		unknown.Misses(n.ca.IP(), lab.Port)
		n.ca.Misses(unknown.IP(), lab.Port)
		n.ca.Misses(n.c.V4(), 8081)
		n.a.Reaches(n.c.V4(), 8081, unknown.ID)
		contains(t, n.a.Run(site.Plugin, "policy", "explain", unknown.IP(), n.ca.IP(), "80/tcp"), "denied", "published no container")
		contains(t, n.a.Run(site.Plugin, "policy", "drops"), unknown.IP())

		n.a.StartAgent()
		f.awaitConnected(n.ca, unknown, heir)
		f.Must(n.ca.ReachAsItself(n.c.V4(), 8081, unknown.ID))
		heir.Misses(db.IP(), lab.Port)
	})
}

func TestABrokenTunnelRefusesNoContainer(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.underPolicy(tenantsApart)
		// Another program's tunnel takes the place of ours, which a needs only for c.
		n.a.StopAgent()
		n.a.Sh(`ours=$(ip -d link show nbv-mesh); ip link del nbv-mesh
			ip link add theirs type $(echo "$ours" | grep -o 'vxlan id [0-9]*') $(echo "$ours" | grep -o 'dstport [0-9]*')`)
		n.a.StartAgent()
		n.a.AwaitProblem(name, "host", "nbv-mesh")

		friend, outsider := n.add(n.a, "friend", "prod/web"), n.add(n.a, "outsider", "ci/build")
		f.awaitConnected(friend, n.cb)
		outsider.Misses(n.cb.IP(), lab.Port)
	})
}

func TestAddWaitsForTheAgent(t *testing.T) {
	run(t, lab.IPTablesNFT, func(f *fixture) {
		n := f.underPolicy(tenantsApart)
		outsider := n.add(n.c, "outsider", "ci/build")
		f.awaitKnown(outsider, n.a)

		n.a.KillAgent()
		late := n.a.Container("late").As("prod/web")
		f.Refused(n.a.Call("ADD", n.network, late), codeRetry, "nomad-bridge-agent does not run", "systemctl")
		equal(t, "the refused container has an interface", strings.Contains(late.Sh("ip link"), "eth0"), false)

		// An agent that starts during the wait is in time.
		added := make(chan error)
		go func() { added <- n.a.Call("ADD", n.network, late) }()
		f.Eventually(func() error { _, err := late.Try("ip link show eth0"); return err })
		n.a.StartAgent()
		f.Must(<-added)
		f.awaitConnected(late, n.cc)

		// After a power cut, with no server to ask, a container that the others know may come back.
		f.server.Kill()
		n.a.Reboot()
		harden(n.a)
		again := n.a.Add(n.network, heirOf(n.a, n.ca, "ca", "prod/web"))
		f.awaitConnected(again, n.cc)
		outsider.Misses(again.IP(), lab.Port)
		f.Refused(n.a.Call("ADD", n.network, heirOf(n.a, late, "late", "ci/build")), codeRetry)
	})
}

func TestRestoredSnapshotBringsNothingBack(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.underPolicy(openPolicy)
		db, api := n.add(n.a, "db", "prod/db"), n.add(n.c, "api", "prod/api")
		f.snapshot("save")

		f.setPolicy(onlyAPI, n.nodes()...)
		n.c.Del(n.network, api)
		heir, second := n.c.Add(n.network, heirOf(n.c, api, "heir", "ci/build")), n.add(n.c, "second", "prod/api")
		f.awaitKnown(second, n.a)
		n.c.KillAgent() // so that it cannot write its list back
		f.snapshot("restore")

		// This ADD has a read every node, and an agent that starts reads the policy's variable.
		n.a.StopAgent()
		n.a.StartAgent()
		n.add(n.a, "probe", "prod/web")
		n.a.AwaitProblem(name, "policy", "older than the policy in force", "nomad-bridge policy push")
		contains(t, n.a.Run(site.Plugin, "policy", "explain", heir.IP(), db.IP(), "80/tcp"), "denied: ci/build")
		heir.Misses(db.IP(), lab.Port)
		second.Reaches(db.IP(), lab.Port, db.ID)

		f.put(policyVariable, map[string]string{"policy": onlyAPI})
		n.a.AwaitNoProblem(name)
	})
}

func (f *fixture) snapshot(verb string) {
	f.T.Helper()
	if out, err := f.server.Command("operator", "snapshot", verb, "/run/lab/saved.snap").CombinedOutput(); err != nil {
		f.T.Fatalf("snapshot %s: %v: %s", verb, err, out)
	}
	agent.Ready(f.server)
}

func TestLostFilesAreWrittenAnew(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.underPolicy(tenantsApart)
		const dir = "/var/lib/nomad-bridge-cni/cluster/"
		f.server.Kill()
		for node, damage := range map[*site.Node]string{
			n.a: "rm -r " + dir + "networks/mesh/remote /run/nomad-bridge-agent",
			n.b: "echo rubbish >" + dir + "networks/mesh/peers.json; rm /var/lib/policy.json",
			n.c: "rm -r " + dir,
		} {
			node.Sh(damage)
			node.Run(site.Plugin, "repair")
		}
		f.awaitConnected(n.ca, n.cb, n.cc)
		f.server.Start()
		agent.Ready(f.server)
		for i, node := range n.nodes() {
			node.AwaitNoProblem(name)
			f.awaitConnected(n.ca, n.add(node, fmt.Sprint("new", i), "prod/web"))
			f.Eventually(func() error {
				_, err := node.Try("cd " + dir + "networks/mesh; ls introduced.json policy-variable.json /var/lib/policy.json")
				return err
			})
		}
		equal(t, "c's ID", strings.TrimSpace(n.c.Sh("cat "+dir+"node-id")), n.c.Nodes("c")[0].Nodes[0].ID)
	})
}

// A node that has lost its peers must not take them for machines outside.
func TestNodeWithoutItsPeersOpensNothing(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.underPolicy(`{"version": 1, "rules": [{"select": {"namespace": "ci"}, "egress": [{"to": [{"cidr": "0.0.0.0/0"}]}]}]}`)
		router := site.East.V4(site.Router)
		far := n.add(n.c, "far", "prod/far")
		builds := map[*site.Node]*lab.Container{n.a: n.add(n.a, "on-a", "ci/build"), n.b: n.add(n.b, "on-b", "ci/build")}
		for node, damage := range map[*site.Node]string{n.a: "rm peers.json", n.b: ": >membership.json"} {
			builds[node].Reaches(router, lab.Port, f.Name)
			node.KillAgent()
			node.Sh("cd /var/lib/nomad-bridge-cni/cluster/networks/mesh; " + damage)
			node.Run(site.Plugin, "repair")
			builds[node].Misses(n.c.V4(), 8080)
			builds[node].Misses(n.c.V4(), lab.Port)
			builds[node].Misses(router, lab.Port)
			for _, client := range []string{builds[node].IP(), "ci/build", "ci/later"} {
				contains(t, node.Run(site.Plugin, "policy", "explain", client, router, "80/tcp"), "denied", "lost its list")
			}
			contains(t, node.Run(site.Plugin, "policy", "explain", "prod/web", "prod/far", "80/tcp"), "denied", "does not run on this node")
			contains(t, node.Run(site.Plugin, "policy", "explain", "prod/far", "prod/web", "80/tcp"), "denied", "does not run on this node")
			contains(t, node.Run(site.Plugin, "policy", "explain", "prod/web", "prod/web", "80/tcp"), "allowed")

			node.StartAgent()
			f.Eventually(func() error { return builds[node].Reach(router, lab.Port, f.Name) })
		}

		f.awaitConnected(n.ca, far)
		n.a.KillAgent()
		n.a.Sh("rm -r " + meshDir + "/remote")
		n.a.Run(site.Plugin, "repair")
		n.ca.Misses(far.IP(), lab.Port)
		contains(t, n.a.Run(site.Plugin, "policy", "explain", "--json", "prod/web", "prod/far", "80/tcp"), "no list of the containers")
	})
}

// A node that has not heard of an address lets its containers reach it as if it were outside.
func TestLaggingNodesContainersDoNotPassForItsHost(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.underPolicy(tenantsApart)
		build := n.add(n.a, "build", "ci/build")
		n.a.KillAgent()

		late := f.node("late", site.West, 9)
		late.StartAgent()
		late.AwaitNoProblem(name)
		web := n.add(late, "web", "prod/web", 8080)
		build.Misses(late.V4(), 8080)
		contains(t, late.Run(site.Plugin, "policy", "explain", n.a.V4(), late.V4(), "8080/tcp"), "denied", "has not confirmed")
		f.Eventually(func() error { return n.b.Reach(late.V4(), 8080, web.ID) })
		f.Reaches(late.V4(), 8080, web.ID)

		floating := site.West.V4(99)
		n.c.Sh("ip addr add " + floating + "/32 dev eth0")
		f.Eventually(func() error { return n.b.Reach(floating, 8080, n.cc.ID) })
		f.Eventually(func() error { return build.Miss(floating, 8080) })

		n.a.StartAgent()
		for _, addr := range []string{late.V4(), floating} {
			f.Eventually(func() error { _, err := n.a.Glance(lab.TCP, addr, 8080); return err })
			build.Misses(addr, 8080)
		}
	})
}

// Only a node's own agent can tell the others of an address that it gains.
func TestAddressGainedWithoutTheAgentOpensNothing(t *testing.T) {
	run(t, lab.IPTablesNFT, func(f *fixture) {
		f.WritePolicy(tenantsApart)
		n := f.trio(clusterKey(dualStack), lab.PolicyKey)
		build, ownBuild := n.add(n.c, "build", "ci/build"), n.add(n.a, "own-build", "ci/build")
		f.awaitKnown(build, n.a)
		n.a.KillAgent()
		gained := []string{site.East.V4(99), site.East.V6(99)}
		n.a.Sh(fmt.Sprintf("ip addr add %s/32 dev eth0; ip addr add %s/128 dev eth0 nodad", gained[0], gained[1]))
		for _, addr := range gained {
			f.Reaches(addr, 8080, n.ca.ID)
			build.Misses(addr, 8080)
		}
		n.c.Reaches(n.a.V4(), 8080, n.ca.ID)
		contains(t, n.a.Run(site.Plugin, "policy", "explain", n.c.V4(), gained[0], "8080/tcp"), "denied", "have not been told")

		// The node has not heard of this port, and masquerades with the only address that the kernel still prefers.
		late := n.add(n.c, "late", "prod/web", 8081)
		n.a.Sh(fmt.Sprintf("ip addr change %s/64 dev eth0 nodad preferred_lft 0", n.a.V6()))
		n.a.Reaches(n.c.V6(), 8081, late.ID)
		ownBuild.Misses(n.c.V6(), 8081)
		n.a.Sh(fmt.Sprintf("ip addr change %s/64 dev eth0 nodad preferred_lft forever", n.a.V6()))

		n.a.StartAgent()
		for _, addr := range gained {
			f.awaitPort(n.c.Netns, addr, 8080, n.ca.ID)
			f.Eventually(func() error { return n.cc.ReachAsItself(addr, 8080, n.ca.ID) })
			build.Misses(addr, 8080)
		}
	})
}

func TestFloatingAddressOutlivesItsHolder(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.underPolicy(tenantsApart)
		floating := site.East.V4(99)
		n.a.Sh("ip addr add " + floating + "/32 dev eth0")
		f.Eventually(func() error { return n.cc.ReachAsItself(floating, 8080, n.ca.ID) })

		n.a.KillAgent()
		n.a.Sh("ip link set eth0 down")
		n.b.Sh("ip addr add " + floating + "/32 dev eth0")
		f.Eventually(func() error {
			if _, err := n.cc.Glance(lab.TCP, floating, 8080); err != nil {
				return err
			}
			return n.cc.ReachAsItself(floating, 8080, n.cb.ID)
		})
	})
}

// The server's node ends it alone, although the policy still admits the containers behind that host.
func TestLaggingHostLosesItsForbiddenConnection(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.underPolicy(openPolicy)
		server := n.c.Container("server")
		server.Mappings = []lab.Mapping{{HostPort: 6000, ContainerPort: 6000, Protocol: "tcp"}}
		n.c.Add(n.network, server.As("prod/web"))
		f.awaitKnown(server, n.a)
		f.awaitPort(n.a.Netns, n.c.V4(), 8080, n.cc.ID)
		ofHost, ofContainer := f.connectAt(n.a.Netns, server, n.c.V4(), 6000), f.connectAt(n.ca.Netns, server, n.c.V4(), 6000)
		f.Must(ofHost())

		n.a.KillAgent()
		const onlyJobs = `{"version": 1, "rules": [{"select": {"namespace": "prod"}, "ingress": [{"from": [{"namespace": "prod"}]}]}]}`
		f.put(policyVariable, map[string]string{"policy": onlyJobs})
		agent.Wait(f.Host, func() error {
			if ofHost() == nil {
				return errors.New("the host's connection still works")
			}
			return nil
		})
		f.Must(ofContainer())
	})
}
