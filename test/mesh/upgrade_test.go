package mesh

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// A cluster is upgraded node by node. Under a policy each node has to read the other's jobs as
// well as its subnets. Nodes on one LAN use plain routes, and nodes on two use the tunnel.
func TestUpgradeFromReleaseNodeByNode(t *testing.T) {
	lab.Parallel(t)
	for _, variant := range []struct {
		firewall  lab.Firewall
		builtin   bool
		secondLAN site.LAN
	}{
		{lab.IPTablesNFT, true, site.East}, {lab.NFTables, true, site.West},
		{lab.IPTablesNFT, false, site.West}, {lab.NFTables, false, site.East},
	} {
		t.Run(fmt.Sprintf("%s,builtin=%t", variant.firewall, variant.builtin), func(t *testing.T) {
			run(t, variant.firewall, func(f *fixture) { f.upgradeNodeByNode(variant.builtin, variant.secondLAN) })
		})
	}
}

const tenantsApartWithADomain = `{"version": 1, "isolateNamespaces": true,
	"rules": [{"select": {"namespace": "shop"}, "egress": [{"to": [{"domain": "example.com"}]}]}]}`

// tenants are the containers of two namespaces on one node. Each maps a host port.
type tenants struct {
	node     *site.Node
	prod, ci *lab.Container
}

func (f *fixture) upgradeNodeByNode(builtin bool, secondLAN site.LAN) {
	f.put(policyVariable, map[string]string{"policy": tenantsApart})
	network := f.Network(name, clusterKey(dualStack, sharedByVar), ownFileKey, fmt.Sprint(`"builtin": `, builtin))
	first, second := f.node("first", site.East, 1), f.node("second", secondLAN, 2)
	first.InstallRelease()
	second.InstallRelease()
	site.Join(name, first, second)
	subnets := fmt.Sprint(first.Subnets(name), second.Subnets(name))

	// start adds a node's tenants, and waits until its peer knows their jobs.
	hostPort := 9000
	start := func(n, peer *site.Node, age string) tenants {
		hostPort += 2
		added := tenants{
			node: n,
			prod: n.Add(network, n.Container(n.Name+"-"+age+"-prod", hostPort).As("prod/web")),
			ci:   n.Add(network, n.Container(n.Name+"-"+age+"-ci", hostPort+1).As("ci/build")),
		}
		f.awaitKnown(added.prod, peer)
		f.awaitKnown(added.ci, peer)
		return added
	}
	oldOnFirst, oldOnSecond := start(first, second, "old"), start(second, first, "old")
	f.awaitConnected(oldOnFirst.prod, oldOnSecond.prod)
	// The release fills the rule's table only for the peers beyond a router.
	if secondLAN != first.LAN {
		equal(f.T, "the traces of the release's routing", len(tracesOfMarkedRouting(first)), 4)
	}
	stopStreams := func() {}
	// Each ADD of the stock bridge plugin flushes the bridge's neighbours, and with them any
	// datagram that waits for one. The builtin driver may lose none.
	if builtin {
		stopThere := oldOnFirst.prod.Stream(oldOnSecond.prod.IP(), oldOnSecond.prod.ID)
		stopBack := oldOnSecond.prod.Stream(oldOnFirst.prod.IP6(), oldOnFirst.prod.ID)
		stopStreams = func() { stopThere(); stopBack() }
	}
	echoThere, echoBack := f.connect(oldOnFirst.prod, oldOnSecond.prod, 6000), f.connect(oldOnSecond.ci, oldOnFirst.ci, 6000)

	// Each node learns of the containers that the other's version has published.
	first.Upgrade()
	mixedOnFirst, mixedOnSecond := start(first, second, "mixed"), start(second, first, "mixed")
	f.keepsTenantsApart(mixedOnFirst, mixedOnSecond)
	// The release knows no domains. It keeps its last good policy, and says so.
	f.setPolicy(tenantsApartWithADomain, first)
	second.AwaitProblem(name, "policy", `"domain"`, "last good policy")
	f.keepsTenantsApart(oldOnFirst, oldOnSecond)
	f.setPolicy(tenantsApart, first)
	f.Must(errors.Join(echoThere(), echoBack()))
	for _, n := range []*site.Node{first, second} {
		for _, row := range n.Nodes("--ask")[0].Nodes {
			equal(f.T, "the agent of "+row.Name+", asked from "+n.Name, row.Agent, "answers")
		}
	}

	second.Upgrade()
	f.keepsTenantsApart(oldOnFirst, start(second, first, "new"))
	f.keepsTenantsApart(start(first, second, "new"), oldOnSecond)
	f.Must(errors.Join(echoThere(), echoBack()))
	stopStreams()
	equal(f.T, "the nodes' subnets", fmt.Sprint(first.Subnets(name), second.Subnets(name)), subnets)
	for _, n := range []*site.Node{first, second} {
		n.AwaitNoProblem(name)
		f.Eventually(func() error {
			if out := n.Run(site.Plugin, "repair", "--dry-run"); !strings.Contains(out, "Nothing to mend") {
				return fmt.Errorf("on %s: %s", n.Name, out)
			}
			return nil
		})
		if left := tracesOfMarkedRouting(n); len(left) > 0 {
			f.T.Errorf("%s still has %s", n.Name, strings.Join(left, ", "))
		}
	}
}

// tracesOfMarkedRouting names what a node has of the way in which release 1.1.0 sent containers
// to its peers' mapped ports.
func tracesOfMarkedRouting(n *site.Node) (found []string) {
	for _, trace := range []struct{ what, command, text string }{
		{"the IPv4 routing rule", "ip -4 rule", "32000:"},
		{"the IPv6 routing rule", "ip -6 rule", "32000:"},
		{"the rule's routing table", "ip route show table all proto 110", " table "},
		{"the packet mark", "nft list table inet nomad_cni_cluster_" + name, "0x00001000"},
	} {
		if strings.Contains(n.Sh(trace.command), trace.text) {
			found = append(found, trace.what)
		}
	}
	return found
}

// keepsTenantsApart fails the test unless, between two nodes and in both directions, a container
// reaches its own namespace and not the other, both directly and through a mapped port.
func (f *fixture) keepsTenantsApart(a, b tenants) {
	f.T.Helper()
	f.awaitConnected(a.prod, b.prod)
	f.awaitConnected(a.ci, b.ci)
	// Each closed path takes a timeout to show, so they are tried at once.
	var tries sync.WaitGroup
	defer tries.Wait()
	for from, to := range map[tenants]tenants{a: b, b: a} {
		mappedPort := to.prod.Mappings[0].HostPort
		for _, addr := range []string{to.node.V4(), to.node.V6()} {
			f.Eventually(func() error { return from.prod.ReachAsItself(addr, mappedPort, to.prod.ID) })
			tries.Go(func() { from.ci.Misses(addr, mappedPort) })
		}
		for _, addr := range site.AddrsOf(to.prod) {
			tries.Go(func() { from.ci.Misses(addr, lab.Port) })
		}
	}
}
