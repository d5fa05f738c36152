package mesh

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

const openPolicy = `{"version": 1}`

// overlayOf returns all that leads from a node to the others.
func overlayOf(n *site.Node) string {
	lines := strings.Split(n.Sh(`ip route show table all proto 110; ip rule; ip -6 rule; ip neigh show nud permanent
		bridge fdb show | grep ' dst ' || true; nft --stateless list table inet nomad_cni_cluster_mesh 2>&1 || true`), "\n")
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

// flap comes last, because an agent may publish the address that it takes for a moment.
const flap = "ip link set eth0 down; sleep 0.3; ip link set eth0 up; ip addr add 2001:db8:1::1/64 dev eth0 nodad; ip route add default via 192.0.2.254; ip route add default via 2001:db8:1::fe"

var harms = []string{
	"ip link del nbv-mesh",
	"ip link set nbv-mesh down",
	"ip link set nbv-mesh address 02:00:00:00:00:01",
	"ip link del nbc-mesh",
	"ip route flush table all proto 110; ip -6 route flush table all proto 110",
	"ip route del unreachable 10.64.0.0/12",
	"nft flush ruleset",
	"nft flush set inet nomad_cni_cluster_mesh peers_v4",
	"nft list ruleset >/run/saved; nft flush ruleset; nft -f /run/saved",
	flap,
}

func TestHealing(t *testing.T) {
	lab.Parallel(t)
	for _, healer := range []string{"agent", "repair"} {
		t.Run(healer, func(t *testing.T) {
			run(t, lab.NFTables, func(f *fixture) {
				f.WritePolicy(openPolicy)
				n := f.trio(clusterKey(dualStack), lab.PolicyKey)
				f.awaitConnected(n.ca, n.cb, n.cc)
				before, all := overlayOf(n.a), harms
				if healer == "repair" {
					n.a.KillAgent()
					all = append(slices.Clone(harms), "ip route add "+unclaimed(n.nodes()...).String()+" via 192.0.2.7 proto 110 metric 512; "+
						"bridge fdb add 02:6e:00:00:00:99 dev nbv-mesh dst 192.0.2.7 self permanent")
				}
				for _, harm := range all {
					if n.a.Sh(harm); healer == "repair" {
						n.a.Run(site.Plugin, "repair")
					}
					agent.Wait(f.Host, func() error {
						if now := overlayOf(n.a); now != before {
							return fmt.Errorf("after %s: %w", harm, lab.Snapshot(strings.Split(before, "\n")).Diff(strings.Split(now, "\n")))
						}
						return nil
					})
					if harm == flap && healer == "agent" { // the peers may still be following
						agent.Wait(f.Host, func() error { return site.Connected(n.ca, n.cb, n.cc) })
					} else {
						f.awaitConnected(n.ca, n.cb, n.cc)
					}
				}
			})
		})
	}
}

// Neither the agent nor the servers are needed, even after a reboot.
func TestAddNeedsOnlyTheDisk(t *testing.T) {
	run(t, lab.IPTablesNFT, func(f *fixture) {
		n := &trio{fixture: f, network: f.Network(name, clusterKey(dualStack)), a: f.node("a", site.East, 1)}
		first, before := n.a.Container("first"), n.a.Sh("ip link; ip route; iptables-save | grep -v '^#'")
		f.Refused(n.a.Call("ADD", n.network, first), codeRetry, "no subnet yet", "start nomad-bridge-agent")
		equal(t, "the host after a refused ADD", n.a.Sh("ip link; ip route; iptables-save | grep -v '^#'"), before)
		n.a.Del(n.network, first)
		contains(t, n.a.Run(site.Plugin, "init", "--json"), `"waiting"`)
		if finding := n.a.Doctor().Find("agent-stopped"); finding == nil || finding.Severity != "error" {
			t.Errorf("doctor before the first claim: %+v", finding)
		}

		n.b, n.c = f.node("b", site.East, 2), f.node("c", site.West, 3)
		site.Join(name, n.nodes()...)
		cb, cc := n.add(n.b, "cb", "prod/web"), n.add(n.c, "cc", "prod/web")
		f.server.Kill()
		for _, node := range n.nodes() {
			node.KillAgent()
		}
		n.a.Reboot()
		harden(n.a)
		f.awaitConnected(n.add(n.a, "ca", "prod/web"), cb, cc)

		n.a.Sh("nft flush ruleset; ip link del nbv-mesh")
		f.Must(site.Connected(n.add(n.a, "later", "prod/web"), cb, cc))
		n.a.Sh("ip link del nbv-mesh")
		f.Must(site.Connected(n.add(n.a, "last", "prod/web"), cb, cc))

		// A host with no container of its own reaches the others' too.
		n.a.Reboot()
		harden(n.a)
		n.a.StartAgent()
		agent.Wait(f.Host, func() error { return n.a.Reach(cc.IP(), lab.Port, cc.ID) })
		n.a.AwaitProblem(name, "servers", "no answer from Nomad's servers")
		equal(t, "nodes that are listed without the servers", len(n.a.Nodes()[0].Nodes), 3)
		f.server.Start()
		n.a.AwaitNoProblem(name)
	})
}

func TestResetLeavesNothing(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		f.WritePolicy(openPolicy)
		network, a, c := f.Network(name, clusterKey(dualStack), lab.PolicyKey), f.Node("a", site.East, 1), f.node("c", site.West, 3)
		const state = "ip -o link | cut -d: -f2; ip route show table all | grep -v fe80; ip rule; ip -6 rule; nft list tables | grep nomad || true; ls -d /var/lib/nomad-bridge-cni/cluster/networks 2>/dev/null || true"
		before := a.Sh(state)
		site.Join(name, a, c)
		subnets := fmt.Sprint(a.Subnets(name))
		ca := a.Add(network, a.Container("ca").As("prod/web"))
		a.Del(network, ca)
		a.KillAgent()
		contains(t, a.Run(site.Plugin, "reset"), "nomad-bridge-agent release")
		equal(t, "the host after reset", a.Sh(state), before)
		site.Join(name, a)
		equal(t, "the subnets when it joins again", fmt.Sprint(a.Subnets(name)), subnets)
	})
}
