package mesh

import (
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/nomad/api"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// variables returns the path and the index of each, other than those through which agents answer nomad-bridge.
func (f *fixture) variables() string {
	list, _, err := f.server.API.Variables().List(nil)
	f.Must(err)
	var text strings.Builder
	for _, v := range list {
		if !strings.HasPrefix(v.Path, "nomad-bridge-cni/_tool/") {
			fmt.Fprintln(&text, v.Path, v.ModifyIndex)
		}
	}
	return text.String()
}

func (f *fixture) put(path string, items map[string]string) {
	f.T.Helper()
	_, _, err := f.server.API.Variables().Update(&api.Variable{Path: path, Items: items}, nil)
	f.Must(err)
}

func (f *fixture) purge(path string) {
	f.T.Helper()
	_, err := f.server.API.Variables().Delete(path, nil)
	f.Must(err)
}

func TestFaultyNodeChangesNothing(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		f.WritePolicy(openPolicy)
		a, bad := f.node("a", site.East, 1), f.node("bad", site.East, 2)
		a.Configure(f.Network(name, clusterKey(site.Range4)))
		site.Join(name, a)
		a.AwaitNoProblem(name)
		lacking := func(right string) string {
			policy := strings.Replace(agent.DocumentedPolicy(f.Host, "cluster.md"), `"`+right+`"`, `"destroy"`, 1)
			f.Write("/run/lab/no-"+right, f.server.TokenWith("no-"+right, policy), 0o600)
			return fmt.Sprintf(`"nomad": {"address": "http://192.0.2.254:4646", "tokenFile": "/run/lab/no-%s"}`, right)
		}
		const state = "ip -o link; ip route show table all | grep -v fe80; nft list ruleset"
		for _, c := range []struct {
			key, setUp, kind string
			phrases          []string
		}{
			{clusterKey(`{"subnet": "192.0.0.0/16", "nodePrefix": 24}`), "", "host", []string{"overlaps", "192.0.2.2/24", "cluster.ranges"}},
			{clusterKey(site.Range4), "ip route add 10.70.0.0/16 via 192.0.2.254", "host", []string{"overlaps the host's route to 10.70.0.0/16 on eth0"}},
			{clusterKey(site.Range4, `"interface": "wg0"`), "ip route del 10.70.0.0/16", "host", []string{"no link wg0", "cluster.interface"}},
			{clusterKey(`{"subnet": "10.64.0.0/12", "nodePrefix": 23}`), "", "settings", []string{"cluster.ranges", "/23", "/24"}},
			{clusterKey(site.Range4, `"tunnel": "always"`), "", "settings", []string{"cluster.tunnel is always here and auto in the cluster"}},
			{clusterKey(site.Range4, inNamespace("defaults", tokenFile)), "", "access", []string{"cluster.nomad.tokenFile", `"read"`}},
			{clusterKey(site.Range4, lacking("read")), "", "access", []string{"cluster.nomad.tokenFile", `"read"`}},
			{clusterKey(site.Range4, lacking("write")), "", "access", []string{"cluster.nomad.tokenFile", `"write"`}},
			{clusterKey(site.Range4, `"nomad": {"address": "http://192.0.2.254:4646"}`), "", "access", []string{"cluster.nomad.tokenFile"}},
			{clusterKey(site.Range4, `"nomad": {"tokenFile": "/run/lab/none"}`), "", "access", []string{"cluster.nomad.tokenFile", "no such file"}},
		} {
			network := f.Network(name, c.key)
			bad.Configure(network)
			bad.Sh(c.setUp + "\nrm -rf /run/nomad-bridge-agent")
			variables, host := f.variables(), bad.Sh(state)
			bad.StartAgent()
			bad.AwaitProblem(name, c.kind, c.phrases...)
			if finding := bad.Doctor().Find("cluster-problem"); finding == nil || finding.Severity != "error" {
				t.Errorf("doctor with %s: %+v", c.key, finding)
			}
			f.refuses(bad, []string{site.Agent, "nodes"}, c.phrases...)
			bad.KillAgent()
			equal(t, "the variables after "+c.key, f.variables(), variables)
			equal(t, "the host after "+c.key, bad.Sh(state), host)
		}
	})
}

func TestFaultyVariableChangesNothing(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.trio(clusterKey(site.Range4))
		const dir = "nomad-bridge-cni/mesh/"
		subnet := n.c.Subnets(name)[0]
		shard := fmt.Sprintf("%02d", subnet.Addr().As4()[2]%32)
		own := dir + "nodes/" + shard + "/" + strings.ReplaceAll(subnet.Addr().String(), ".", "-")
		claim := func(subnet, addr string) map[string]string {
			return map[string]string{"version": "1", "data": fmt.Sprintf(`{"id": "x", "name": "evil\u001b[2J", "subnets": [%q], "addrs": [%q], "mtu": 1500}`, subnet, addr)}
		}
		before, stop := overlayOf(n.a), n.ca.Stream(n.cc.IP(), n.cc.ID)
		for i, c := range []struct {
			path    string
			items   map[string]string
			phrases []string
		}{
			{own, map[string]string{"version": "1", "data": "{"}, []string{"is damaged", "nomad var purge " + own}},
			{own, map[string]string{"password": "hunter2"}, []string{"is not one of ours"}},
			{own, map[string]string{"version": "2", "data": "{}"}, []string{"later format 2", "upgrade"}},
			{own, claim("192.0.2.0/24", "198.51.100.9/24"), []string{"is ignored", "192.0.2.0/24", "10.64.0.0/12"}},
			{own, claim("0.0.0.0/0", "198.51.100.9/24"), []string{"is ignored", "0.0.0.0/0"}},
			{own, claim(subnet.String(), "127.0.0.1/8"), []string{"is ignored", "127.0.0.1"}},
			{dir + "nodes/" + shard + "/10-64-64-1", claim(n.b.Subnets(name)[0].String(), "198.51.100.9/24"), []string{"whose variable is another"}},
			{dir + "nodes/" + shard + "/notes", map[string]string{"a": "b"}, []string{"notes is not one of ours"}},
		} {
			f.put(c.path, c.items)
			f.put(dir+"bells/"+shard, map[string]string{"nonce": fmt.Sprint(i)})
			n.a.AwaitProblem(name, "variable", c.phrases...)
			equal(t, "the routes", overlayOf(n.a), before)
			out, _ := n.a.TryRun(site.Agent, "nodes")
			if contains(t, out, c.phrases...); strings.ContainsRune(out+n.a.AgentLog(), 0x1b) || strings.Contains(out, "hunter2") {
				t.Errorf("a variable's text has come through: %q", out)
			}
			f.purge(c.path)
			n.a.AwaitNoProblem(name)
			n.c.AwaitNoProblem(name)
		}

		// The servers lose everything. Each node writes its own part again.
		list, _, err := f.server.API.Variables().List(nil)
		f.Must(err)
		for _, v := range list {
			f.purge(v.Path)
		}
		agent.Wait(f.Host, func() error {
			if listing := n.b.Nodes()[0]; len(listing.Problems) > 0 || strings.Count(f.variables(), "/nodes/") != 3 {
				return fmt.Errorf("%+v, with the variables:\n%s", listing, f.variables())
			}
			return nil
		})
		stop()
		equal(t, "the routes", overlayOf(n.a), before)
	})
}
