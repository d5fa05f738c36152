package mesh

import (
	"fmt"
	"strings"
	"sync"
	"testing"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// A cluster is upgraded node by node. Under a policy each node has to read the other's jobs as
// well as its subnets. The nodes are on one LAN with iptables, and so use plain routes, and on
// two with nftables, and so use the tunnel.
func TestUpgradeFromReleaseNodeByNode(t *testing.T) {
	lab.Parallel(t)
	for firewall, lan := range map[lab.Firewall]site.LAN{lab.IPTablesNFT: site.East, lab.NFTables: site.West} {
		t.Run(string(firewall), func(t *testing.T) {
			run(t, firewall, func(f *fixture) { f.upgradeNodeByNode(lan) })
		})
	}
}

// tenants are the containers of two namespaces on one node.
type tenants struct{ prod, ci *lab.Container }

func (f *fixture) upgradeNodeByNode(secondLAN site.LAN) {
	f.put(policyVariable, map[string]string{"policy": tenantsApart})
	// No datagram may be lost while containers start. Each ADD of the stock bridge plugin flushes the
	// bridge's neighbours, and with them any packet that waits for one.
	network := f.Network(name, clusterKey(dualStack, sharedByVar), ownFileKey, `"builtin": true`)
	first, second := f.node("first", site.East, 1), f.node("second", secondLAN, 2)
	first.InstallRelease()
	second.InstallRelease()
	site.Join(name, first, second)
	subnets := fmt.Sprint(first.Subnets(name), second.Subnets(name))

	// start adds a node's tenants, and waits until its peer knows their jobs.
	start := func(n, peer *site.Node, age string) tenants {
		added := tenants{
			prod: n.Add(network, n.Container(n.Name+"-"+age+"-prod").As("prod/web")),
			ci:   n.Add(network, n.Container(n.Name+"-"+age+"-ci").As("ci/build")),
		}
		f.awaitKnown(added.prod, peer)
		f.awaitKnown(added.ci, peer)
		return added
	}
	oldOnFirst, oldOnSecond := start(first, second, "old"), start(second, first, "old")
	f.awaitConnected(oldOnFirst.prod, oldOnSecond.prod)
	stopThere := oldOnFirst.prod.Stream(oldOnSecond.prod.IP(), oldOnSecond.prod.ID)
	stopBack := oldOnSecond.prod.Stream(oldOnFirst.prod.IP6(), oldOnFirst.prod.ID)
	echo := f.connect(oldOnFirst.prod, oldOnSecond.prod, 6000)

	// Each node learns of the containers that the other's version has published.
	first.Upgrade()
	mixedOnFirst, mixedOnSecond := start(first, second, "mixed"), start(second, first, "mixed")
	f.keepsTenantsApart(mixedOnFirst, mixedOnSecond)
	f.keepsTenantsApart(oldOnFirst, oldOnSecond)
	f.Must(echo())
	for _, n := range []*site.Node{first, second} {
		for _, row := range n.Nodes("--ask")[0].Nodes {
			equal(f.T, "the agent of "+row.Name+", asked from "+n.Name, row.Agent, "answers")
		}
	}

	second.Upgrade()
	f.keepsTenantsApart(oldOnFirst, start(second, first, "new"))
	f.keepsTenantsApart(start(first, second, "new"), oldOnSecond)
	f.Must(echo())
	stopThere()
	stopBack()
	equal(f.T, "the nodes' subnets", fmt.Sprint(first.Subnets(name), second.Subnets(name)), subnets)
	for _, n := range []*site.Node{first, second} {
		n.AwaitNoProblem(name)
		f.Eventually(func() error {
			if out := n.Run(site.Plugin, "repair", "--dry-run"); !strings.Contains(out, "Nothing to mend") {
				return fmt.Errorf("on %s: %s", n.Name, out)
			}
			return nil
		})
	}
}

// keepsTenantsApart fails the test unless, between two nodes and in both directions, a
// container reaches its own namespace and not the other.
func (f *fixture) keepsTenantsApart(a, b tenants) {
	f.T.Helper()
	f.awaitConnected(a.prod, b.prod)
	f.awaitConnected(a.ci, b.ci)
	// Each closed path takes a timeout to show, so they are tried at once.
	var tries sync.WaitGroup
	for from, to := range map[*lab.Container]*lab.Container{a.ci: b.prod, b.ci: a.prod} {
		for _, addr := range site.AddrsOf(to) {
			tries.Go(func() { from.Misses(addr, lab.Port) })
		}
	}
	tries.Wait()
}
