package mesh

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

func TestFlowsAcrossNodes(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		f.put(policyVariable, map[string]string{"policy": `{"version": 1}`})
		network := f.Network(name, clusterKey(site.Range4, sharedByVar), ownFileKey, `"builtin": true`)
		a, b := f.node("a", site.East, 1), f.node("b", site.West, 2)
		site.Join(name, a, b)
		tool := site.Tool{Host: f.Host, Machine: a.Machine, Env: []string{
			fmt.Sprintf("NOMAD_ADDR=http://%s:4646", site.East.V4(site.Router)), "NOMAD_TOKEN=" + f.server.Token,
		}}
		db := a.Add(network, a.Container("db", 8080).As("prod/db"))
		near := a.Add(network, a.Container("near").As("prod/api"))
		far := b.Add(network, b.Container("far").As("prod/api"))
		f.awaitKnown(db, b)
		f.awaitKnown(far, a)
		connect := func(times int, from *lab.Netns, host string, port int) {
			t.Helper()
			for range times {
				_, err := from.Ask(lab.TCP, host, port)
				f.Must(err)
			}
		}
		connect(1, near.Netns, db.IP(), lab.Port)
		connect(2, far.Netns, db.IP(), lab.Port)
		connect(4, far.Netns, a.V4(), 8080)
		connect(1, far.Netns, a.V4(), lab.Port)
		connect(3, b.Netns, a.V4(), 8080)

		// A connection that is open, and that neither node has counted, is seen all the same.
		pooled, err := far.Dial(lab.UDP, near.IP(), lab.Port, time.Second)
		f.Must(err)
		f.awaitKnown(near, b)
		_, err = lab.Exchange(pooled, 3*time.Second)
		f.Must(errors.Join(err, pooled.Close()))
		for _, n := range []*site.Node{a, b} {
			n.Sh(fmt.Sprintf(`nft delete element inet $(nft list tables inet | grep -o 'nomad_cni_policy.*') seen_inside_v4 '{ %s . %s . udp . 80 }' || :`,
				far.IP(), near.IP()))
		}
		contains(t, tool.Exits(0, "flows").String(), "prod/api/main prod/api/main 80/udp 1 ")

		// The address passes to another job, which the server's node must not confuse with the first.
		b.Del(network, far)
		heir := b.Add(network, heirOf(b, far, "heir", "ci/build"))
		agent.Wait(f.Host, func() error {
			_, err := a.Try("flock " + lab.HostLock + " grep -qr build /var/lib/nomad-bridge-cni/cluster/networks/mesh/remote")
			return err
		})
		connect(5, heir.Netns, db.IP(), lab.Port)

		const (
			fromHost  = "another node's host prod/db/main 80/tcp 3 "
			fromBuild = "ci/build/main prod/db/main 80/tcp 5 "
			fromAPI   = "prod/api/main prod/db/main 80/tcp 7 "
			toHost    = "prod/api/main another node's host 80/tcp 1 "
		)
		expect := func(where, table string, rows ...string) {
			t.Helper()
			contains(t, site.ToolRun{Stdout: table}.String(), rows...)
			equal(t, "the number of flows "+where, strings.Count(table, "/tcp"), len(rows))
		}
		expect("on a", a.Run(site.Plugin, "flows"), fromHost, fromBuild, fromAPI)
		expect("on b", b.Run(site.Plugin, "flows"), fromBuild, "prod/api/main prod/db/main 80/tcp 6 ", toHost)
		expect("in the cluster", tool.Exits(0, "flows", "--network", name).Stdout, fromHost, fromBuild, fromAPI, toHost)

		// The build should not have got in. The preview says that it did, and later drops keep the rule of their time.
		f.Write(draftFile, strings.Replace(onlyAPI, `"select"`, `"name": "first", "select"`, 1), 0o644)
		_, broken, _ := strings.Cut(tool.Exits(0, "policy", "push", "--yes", draftFile).String(), "would deny 2 flows")
		contains(t, broken, fromHost, fromBuild)
		heir.Misses(db.IP(), lab.Port)
		f.Write(draftFile, tool.Exits(0, "policy", "suggest").Stdout, 0o644)
		tool.Exits(0, "policy", "push", "--yes", draftFile)
		contains(t, tool.Exits(0, "policy", "drops").String(),
			"\nb ci/build/main at "+heir.IP()+" prod/db/main at "+db.IP()+" 80/udp 1 ", `enforce ingress: not listed by rule "first"`)
		connect(1, heir.Netns, db.IP(), lab.Port)
		connect(1, b.Netns, a.V4(), 8080)
		connect(1, near.Netns, b.V4(), lab.Port)
		heir.Misses(near.IP(), lab.Port)
	})
}
