package mesh

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// Nomad's own subnet is the node's, so the operator has to keep them apart.
func TestDropInSubnetMustBeItsOwn(t *testing.T) {
	run(t, lab.IPTablesNFT, func(f *fixture) {
		f.PrivateEtc()
		f.Write("/etc/nomad-bridge-cni/drop-in.json", "{"+clusterKey(builtInRange)+"}", 0o644)
		a, b := f.node("a", site.East, 1), f.node("b", site.East, 2)
		start := func(n *site.Node, subnet string) (flag []string) {
			flag = []string{"--nomad-config", filepath.Join("/run/lab", n.Name+".hcl")}
			f.Write(flag[1], fmt.Sprintf("client {\r\n  bridge_network_subnet = %q\r\n}\r\n", subnet), 0o644)
			n.StartAgent(flag...)
			return flag
		}
		start(a, "10.128.1.0/24")
		site.Converge("nomad", a)
		start(b, "10.128.1.0/24")
		b.AwaitProblem("nomad", "subnet", `belongs to node "a"`, "give this node another")
		for _, subnet := range []string{"172.26.64.0/20", "10.128.2.0/25"} {
			b.KillAgent()
			finding := b.Doctor(start(b, subnet)...).Find("cluster-problem")
			if finding == nil {
				t.Fatalf("doctor takes the subnet %s", subnet)
			}
			contains(t, finding.Cause+finding.Fix, subnet, "10.128.0.0/16", "bridge_network_subnet")
		}
		b.KillAgent()
		start(b, "10.128.2.0/24")
		site.Converge("nomad", a, b)

		// A node that is given another subnet frees the old one.
		b.KillAgent()
		start(b, "10.128.3.0/24")
		f.awaitNoRoute(a, "10.128.2.0/24")
		site.Converge("nomad", a, b)
		b.AwaitNoProblem("nomad")
		equal(t, "its gateways", strings.Count(b.Sh("ip -4 addr show nomad"), "inet "), 1)
	})
}

// Older releases of Nomad have no IPv6 on their bridge, so cnitool makes the calls.
func TestDropInWithTwoRanges(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		f.PrivateEtc()
		f.Write("/etc/nomad-bridge-cni/drop-in.json", "{"+clusterKey(builtInRange+`, {"subnet": "fd80::/48", "nodePrefix": 64}`)+"}", 0o644)
		f.Sh(lab.Binary() + " drop-in install " + dropInDir)
		nodes := []*site.Node{f.node("a", site.East, 1), f.node("b", site.East, 2), f.node("c", site.West, 3)}
		for _, n := range nodes {
			dir, v4, v6 := "/run/lab/nomad-"+n.Name, fmt.Sprintf("10.128.%d.0/24", n.Number), fmt.Sprintf("fd80:0:0:%d::/64", n.Number)
			f.Write(dir+"/client.hcl", fmt.Sprintf("client {\n  bridge_network_subnet = %q\n  bridge_network_subnet_ipv6 = %q\n}\n", v4, v6), 0o644)
			f.Write(dir+"/nomad.conflist", fmt.Sprintf(`{"cniVersion": "0.4.0", "name": "nomad", "plugins": [{"type": "loopback"},
				{"type": "bridge", "bridge": "nomad", "ipMasq": true, "isGateway": true, "forceAddress": true,
					"ipam": {"type": "host-local", "ranges": [[{"subnet": %q}], [{"subnet": %q}]], "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}},
				{"type": "firewall", "backend": "iptables", "iptablesAdminChainName": "NOMAD-ADMIN"},
				{"type": "portmap", "capabilities": {"portMappings": true}, "snat": true}]}`, v4, v6), 0o644)
			n.StartAgent("--nomad-config", dir+"/client.hcl")
		}
		site.Converge("nomad", nodes...)
		var containers []*lab.Container
		for _, n := range nodes {
			c := n.Container("c" + n.Name)
			out := n.Sh(fmt.Sprintf("NETCONFPATH=/run/lab/nomad-%s CNI_PATH=%s:%[3]s %[3]s/cnitool add nomad /run/netns/%[4]s", n.Name, dropInDir, lab.StockDir(), c.ID))
			f.Must(json.Unmarshal([]byte(out), &c.Result))
			equal(t, "the addresses of "+c.ID, len(site.AddrsOf(c)), 2)
			containers = append(containers, c)
		}
		f.Must(site.Connected(containers...))
	})
}

// Without the file, the agent would take Nomad's default for this node's subnet.
func TestBrokenNomadConfigKeepsTheSubnet(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		const client = "/run/lab/client.hcl"
		f.PrivateEtc()
		f.Write("/etc/nomad-bridge-cni/drop-in.json", "{"+clusterKey(builtInRange)+"}", 0o644)
		f.Write(client, `client { bridge_network_subnet = "10.128.1.0/24" }`, 0o644)
		a := f.node("a", site.East, 1)
		a.StartAgent("--nomad-config", client)
		site.Converge("nomad", a)

		a.KillAgent()
		f.Write(client, `client { bridge_network_subnet = "10.128.1.0/24"`, 0o644)
		a.StartAgent("--nomad-config", client)
		finding := a.Doctor("--nomad-config", client).Find("cluster-problem")
		if finding == nil {
			t.Fatal("doctor does not say that the network is out of date")
		}
		contains(t, finding.Cause, "cannot tell Nomad's bridge_network_subnet", client+":1:")

		f.Write("/run/lab/mended.hcl", `client { bridge_network_subnet = "10.128.1.0/24" }`, 0o644)
		claims := a.Nodes("--nomad-config", "/run/lab/mended.hcl")[0].Nodes
		equal(t, "the subnets that the servers know", fmt.Sprint(len(claims), claims[0].Subnets), "1 [10.128.1.0/24]")
	})
}
