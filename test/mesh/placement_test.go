package mesh

import (
	"net"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// sees returns whom a server takes the client for.
func (f *fixture) sees(client *lab.Netns, host string, port int) string {
	f.T.Helper()
	answer, err := client.Ask(lab.TCP, host, port)
	f.Must(err)
	return answer.Client.String()
}

func connectFromPort(port int, server string) error {
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{Port: port}, Timeout: 5 * time.Second}
	conn, err := dialer.Dial("tcp", server)
	if err != nil {
		return err
	}
	return conn.Close()
}

func TestNodesAndTheirPorts(t *testing.T) {
	const policy = `{"version": 1, "rules": [
		{"select": {"namespace": "prod", "job": "api"}, "egress": [{"to": [{"namespace": "prod", "job": "db"}]}]},
		{"select": {"namespace": "prod", "job": "db"}, "ingress": [{"from": [{"namespace": "prod"}, {"host": true}]}]},
		{"select": {"namespace": "ci"}, "egress": [{"to": [{"cidr": "0.0.0.0/0"}]}]},
		{"select": {"namespace": "ops"}, "egress": [{"to": [{"host": true}]}]}]}`
	run(t, lab.IPTablesNFT, func(f *fixture) {
		n := f.underPolicy(policy)
		// A VPN's routing rule, a floating address, and a host whose sockets get high ports.
		floating := site.West.V4(99)
		n.c.Sh("ip addr add " + floating + "/32 dev eth0")
		n.a.Sh("ip route add " + n.c.V4() + " via " + site.East.V4(site.Router) + " table 52; ip rule add pref 5270 lookup 52")
		db := n.add(n.c, "db", "prod/db", 5432)
		api, build, ops := n.add(n.a, "api", "prod/api"), n.add(n.a, "build", "ci/build"), n.add(n.a, "ops", "ops/shell")
		f.awaitKnown(ops, n.c)
		f.Eventually(func() error { return api.ReachAsItself(floating, 5432, db.ID) })

		for _, addr := range []string{n.c.V4(), floating, n.c.Gateways(name)[0]} {
			f.Must(api.ReachAsItself(addr, 5432, db.ID))
			api.Misses(addr, 8080)
			build.Misses(addr, 8080)
			build.Misses(addr, lab.Port)
			ops.Misses(addr, 8080)
			ops.Reaches(addr, lab.Port, n.c.Name)
			n.a.Reaches(addr, 5432, db.ID)
		}
		build.Reaches(site.West.V4(site.Router), lab.Port, f.Name)
		f.Misses(n.c.V4(), 5432)
		equal(t, "the client of a node's own service", f.sees(ops.Netns, n.c.V4(), lab.Port), n.a.V4())
		f.Must(n.a.Do(func() error { return connectFromPort(62000, n.c.V4()+":5432") }))
		equal(t, "our routing rules", n.a.Sh("ip rule | grep 'proto 110' | cut -f2"), "from all to 10.64.0.0/12 lookup main proto 110\n")
	})
}

// The nodes get the key one at a time, and lose it one at a time, while their jobs talk.
func TestSwitchingThePolicyCutsNothingThatItAllows(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		const builtin = `"builtin": true`
		n := f.trio(clusterKey(site.Range4), builtin)
		other := n.add(n.c, "other", "ci/build")
		f.awaitConnected(n.ca, n.cc, other)
		equal(t, "a cluster with no policy lists its jobs", strings.Contains(f.variables(), "prod"), false)
		for _, node := range n.nodes() {
			node.Configure(n.network)
			node.StopAgent()
			node.StartAgent()
		}

		server := n.a.Container("server")
		server.Mappings = []lab.Mapping{{HostPort: 6000, ContainerPort: 6000, Protocol: "tcp"}}
		n.a.Add(n.network, server.As("prod/web"))
		allowed := []func() error{f.connect(n.cc, n.ca, 6001), f.connectAt(n.cc.Netns, server, n.a.V4(), 6000)}
		forbidden := []func() error{f.connect(other, n.ca, 6001), f.connectAt(other.Netns, server, n.a.V4(), 6000)}
		streams := []func(){n.cc.Stream(n.ca.IP(), n.ca.ID), n.ca.Stream(n.cc.IP(), n.cc.ID)}

		switchTo := func(node *site.Node, underPolicy bool, keys ...string) {
			node.Configure(f.Network(name, append(keys, builtin)...))
			node.ReloadAgent()
			f.awaitPolicyTable(node, underPolicy)
			f.Must(n.cc.Reach(n.a.V4(), 8080, n.ca.ID))
			f.Must(n.ca.Reach(n.c.V4(), 8080, n.cc.ID))
			for _, echo := range allowed {
				f.Must(echo())
			}
		}
		f.put(policyVariable, map[string]string{"policy": tenantsApart})
		for i, node := range n.nodes() {
			switchTo(node, true, clusterKey(site.Range4, sharedByVar), ownFileKey)
			other.Misses(n.ca.IP(), lab.Port)
			other.Misses(n.a.V4(), 8080)
			if i == 0 {
				n.a.AwaitProblem(name, "policy", "is under no policy", "reload")
				// A host that is under no policy yet is not taken for one of its containers.
				f.Must(n.c.Do(func() error { return connectFromPort(62000, n.a.V4()+":8080") }))
			}
		}
		for _, echo := range forbidden {
			equal(t, "a forbidden connection works", echo() == nil, false)
		}
		n.a.AwaitNoProblem(name)

		for _, node := range n.nodes() {
			switchTo(node, false, clusterKey(site.Range4))
		}
		other.Reaches(n.ca.IP(), lab.Port, n.ca.ID)
		other.Reaches(n.a.V4(), 8080, n.ca.ID)
		for _, stop := range streams {
			stop()
		}
	})
}

// awaitPolicyTable waits until a node has, or lacks, a policy's table, and its review is over.
func (f *fixture) awaitPolicyTable(n *site.Node, wanted bool) {
	f.T.Helper()
	script := "flock " + lab.HostLock + " nft list tables | grep -q nomad_cni_policy"
	if !wanted {
		script = "! " + script
	}
	agent.Wait(f.Host, func() error {
		_, err := n.Try(script + ` && [ -z "$(ls ` + lab.StateDir + `/tasks 2>/dev/null)" ]`)
		return err
	})
}
