package mesh

import (
	"bytes"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

const settingsPath = "nomad-bridge-cni/mesh/settings"

// reconfigure edits the conflist on some nodes, and reloads their agents.
func reconfigure(network *lab.Network, nodes ...*site.Node) {
	for _, n := range nodes {
		n.Configure(network)
		n.ReloadAgent()
	}
}

// awaitSettings waits until the settings' variable has a phrase.
func (f *fixture) awaitSettings(phrase string) {
	f.T.Helper()
	agent.Wait(f.Host, func() error {
		v, _, err := f.server.API.Variables().Read(settingsPath, nil)
		if err == nil && !strings.Contains(v.Items["data"], phrase) {
			return fmt.Errorf("the settings lack %s: %s", phrase, v.Items["data"])
		}
		return err
	})
}

// awaitNewPort waits until the nodes' tunnels have the port that these tests change to.
func (f *fixture) awaitNewPort(nodes ...*site.Node) {
	const port = "4790"
	f.T.Helper()
	agent.Wait(f.Host, func() error {
		for _, n := range nodes {
			if links := n.Sh("ip -d link show type vxlan"); !strings.Contains(links, "dstport "+port) {
				return fmt.Errorf("%s has no tunnel on port %s:\n%s", n.Name, port, links)
			}
		}
		return nil
	})
}

// The documented way to widen a full range and to change the port, one node at a time.
func TestSettingsCanBeChanged(t *testing.T) {
	run(t, lab.IPTablesNFT, func(f *fixture) {
		old := f.Network(name, clusterKey(`{"subnet": "10.64.0.0/23", "nodePrefix": 24}`))
		a, b, late := f.node("a", site.East, 1), f.node("b", site.West, 2), f.node("late", site.West, 3)
		a.Configure(old)
		b.Configure(old)
		site.Join(name, a, b)
		ca, cb := a.Add(old, a.Container("ca")), b.Add(old, b.Container("cb"))
		saved, err := f.server.API.Operator().Snapshot(nil)
		f.Must(err)
		snapshot, err := io.ReadAll(saved)
		f.Must(err)

		wide := f.Network(name, clusterKey(site.Range4, `"port": 4790`))
		late.StartAgent()
		late.AwaitProblem(name, "settings", "cannot join", "cluster.port is 4790 here and 4789 in the cluster")
		reconfigure(wide, a)
		a.AwaitProblem(name, "settings", "cluster.ranges is [10.64.0.0/12 by /24] here", `waits for "b";`, "release")
		b.AwaitProblem(name, "settings", `cluster.port is 4790 on node "a"`, `waits for "b";`)
		f.refuses(a, []string{site.Agent, "nodes"}, `waits for "b"`)
		f.Must(site.Connected(cb, a.Add(wide, a.Container("early"))))

		// The node whose turn to write comes first may be down, and follows when it returns.
		a.KillAgent()
		reconfigure(wide, b)
		f.awaitNewPort(b)
		a.StartAgent()
		site.Converge(name, a, b, late)
		f.awaitNewPort(a, late)
		// Nomad's copy of the conflist is still the old one.
		f.awaitConnected(ca, cb, late.Add(wide, late.Container("new")), b.Add(old, b.Container("unrestarted")))

		_, err = f.server.API.Operator().SnapshotRestore(bytes.NewReader(snapshot), nil)
		f.Must(err)
		reconfigure(old, a) // It asks for the settings that the servers have gone back to.
		a.AwaitProblem(name, "settings", "can only be widened")
		f.awaitSettings(`"port":4790`)

		reconfigure(wide, a)
		for _, n := range []*site.Node{a, b, late} {
			n.AwaitNoProblem(name)
		}
		f.Must(site.Connected(ca, cb))
	})
}

func TestSettingsOutlastTheirVariable(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.trio(clusterKey(site.Range4))
		stop := n.ca.Stream(n.cc.IP(), n.cc.ID)

		// The servers lose everything, and a new node with a mistake is the first to reach them.
		list, _, err := f.server.API.Variables().List(nil)
		f.Must(err)
		f.put(settingsPath, map[string]string{"version": "1", "data": `{"ranges": [` + site.Range4 + `], "tunnel": "never", "vni": 1, "port": 1}`})
		for _, v := range list {
			if v.Path != settingsPath {
				f.purge(v.Path)
			}
		}
		f.awaitSettings(`"port":4789`)

		for data, phrase := range map[string]string{
			`{"ranges": [], "revision": 9}`: "is damaged",
			`{"ranges": [{"subnet": "10.128.0.0/16", "nodePrefix": 24}], "tunnel": "auto", "revision": 9}`: "leave no place",
			`{"ranges": [` + site.Range4 + `], "tunnel": "pigeon", "revision": 9}`:                         "upgrade this node",
		} {
			f.put(settingsPath, map[string]string{"version": "1", "data": data})
			n.a.ReloadAgent()
			agent.Wait(f.Host, func() error {
				if problems, _ := n.a.Problems(name); !strings.Contains(fmt.Sprint(problems), phrase) {
					return fmt.Errorf("after %s, a reports %q", data, problems)
				}
				return nil
			})
		}
		f.purge(settingsPath)
		f.awaitSettings(`"port":4789`)
		n.a.AwaitNoProblem(name)
		stop()
	})
}

func TestChangeAwaitsANodeOfTheLastRelease(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		first := f.Network(name, clusterKey(site.Range4))
		a, b, old := f.node("a", site.East, 1), f.node("b", site.West, 2), f.node("old", site.West, 3)
		old.InstallRelease()
		site.Join(name, a, b, old)
		changed := f.Network(name, clusterKey(site.Range4, `"port": 4790`))
		reconfigure(changed, a, b, old)
		a.AwaitProblem(name, "settings", `waits for "old" (upgrade it first);`)

		subnets := fmt.Sprint(old.Subnets(name))
		old.KillAgent()
		a.Run(site.Agent, "release", "old")
		f.awaitNewPort(a, b)

		// That release reads the changed variable, and this one follows it even with the old conflist.
		old.StartAgent()
		site.Converge(name, a, b, old)
		f.awaitNewPort(old)
		old.Configure(first)
		old.Upgrade()
		old.AwaitProblem(name, "settings", "cluster.port is 4789 here and 4790 in the cluster")
		equal(t, "its subnets", fmt.Sprint(old.Subnets(name)), subnets)
		f.awaitConnected(a.Add(changed, a.Container("ca")), old.Add(first, old.Container("co")))
	})
}

// Subnets of another size would overlap those in use.
func TestRangesInUseCanOnlyBeWidened(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		f.Network(name, clusterKey(site.Range4))
		a, b := f.node("a", site.East, 1), f.node("b", site.West, 2)
		site.Join(name, a, b)
		recut := f.Network(name, clusterKey(`{"subnet": "10.64.0.0/12", "nodePrefix": 23}`))
		reconfigure(recut, a, b)
		for _, n := range []*site.Node{a, b} {
			n.AwaitProblem(name, "settings", "can only be widened", "release every node")
		}
		c := a.Add(recut, a.Container("meanwhile"))
		equal(t, "the mask of a container", c.Result.IPs[0].Address.Mask.String(), "ffffff00")
		a.Del(recut, c)

		a.KillAgent()
		b.KillAgent()
		a.Run(site.Agent, "release", "a")
		a.Run(site.Agent, "release", "b")
		a.StartAgent()
		b.StartAgent()
		f.awaitSettings(`"nodePrefix":23`)
		site.Converge(name, a, b)
		for _, n := range []*site.Node{a, b} {
			n.AwaitNoProblem(name)
			equal(t, "the size of the subnet of "+n.Name, n.Subnets(name)[0].Bits(), 23)
		}
	})
}

func inNamespace(namespace, tokenFile string) string {
	return fmt.Sprintf(`"nomad": {"address": "http://%s:4646", "namespace": %q, "tokenFile": %q}`, site.East.V4(site.Router), namespace, tokenFile)
}

func TestMistypedNamespaceFoundsNoCluster(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		const mayLook = `capabilities = ["list-jobs"]`
		// use gives a node the namespace "infra", and the documented policy for a pattern of namespaces.
		use := func(n *site.Node, pattern, more string) {
			policy := strings.Replace(agent.DocumentedPolicy(f.Host, "cluster.md"), `"default" {`, fmt.Sprintf("%q {\n%s", pattern, more), 1)
			f.Write("/run/lab/token-"+n.Name, f.server.TokenWith(n.Name, policy), 0o600)
			n.Configure(f.Network(name, clusterKey(site.Range4, inNamespace("infra", "/run/lab/token-"+n.Name))))
		}
		a, old := f.node("a", site.East, 1), f.node("old", site.East, 2)
		for _, c := range []struct{ pattern, more, phrase string }{
			{"*", "", mayLook}, {"*", mayLook, "does not exist"}, {"infra", "", mayLook}, {"infra", mayLook, "does not exist"},
		} {
			use(a, c.pattern, c.more)
			a.Sh("rm -rf /run/nomad-bridge-agent")
			a.StartAgent()
			a.AwaitProblem(name, "access", `"infra"`, "cluster.nomad.namespace", c.phrase)
			a.KillAgent()
		}
		written, _, err := f.server.API.Variables().List(&api.QueryOptions{Namespace: "*"})
		f.Must(err)
		equal(t, "the number of variables", len(written), 0)

		// A cluster that the last release has founded there keeps running, with the policy of that time too.
		use(old, "infra", "")
		old.InstallRelease()
		site.Join(name, old)
		old.Upgrade()
		a.StartAgent()
		site.Converge(name, a, old)
		a.AwaitProblem(name, "settings", `"infra", which Nomad does not have`)
		old.AwaitNoProblem(name)

		_, err = f.server.API.Namespaces().Register(&api.Namespace{Name: "infra"}, nil)
		f.Must(err)
		a.Configure(f.Network("second", clusterKey(builtInRange, inNamespace("infra", "/run/lab/token-a"))))
		a.ReloadAgent()
		site.Converge("second", a)
		a.AwaitNoProblem(name)
	})
}
