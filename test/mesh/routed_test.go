package mesh

import (
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

func TestNodesDifferInRouted(t *testing.T) {
	const policy = `{"version": 1, "rules": [{"select": {"namespace": "prod"}, "ingress": [{"from": [{"namespace": "prod"}, {"host": true}]}]}]}`
	run(t, lab.NFTables, func(f *fixture) {
		f.WritePolicy(policy)
		keys := []string{clusterKey(dualStack), `"builtin": true`, lab.PolicyKey}
		routed := f.Network(name, append(keys, `"routed": true`)...)
		a, b, c := f.node("a", site.East, 1), f.node("b", site.East, 2), f.node("c", site.West, 3)
		a.Configure(routed)
		c.Configure(routed)
		bridged := f.Network(name, keys...)
		b.Configure(bridged)
		site.Join(name, a, b, c)
		noFindings := func() {
			for _, node := range []*site.Node{a, b, c} {
				// The nodes run no Nomad client, so its allocations cannot be compared with the policy.
				if report := node.Doctor("--probe"); len(report.Findings) != 1 || report.Find("policy-unchecked") == nil {
					t.Errorf("doctor on %s: %+v", node.Name, report)
				}
			}
		}

		// A routed node that has no container reaches those of the others.
		cb := b.Add(bridged, b.Container("cb", 8080).As("prod/web"))
		for _, addr := range site.AddrsOf(cb) {
			f.Eventually(func() error { return a.ReachAsItself(addr, lab.Port, cb.ID) })
			f.Eventually(func() error { return c.ReachAsItself(addr, lab.Port, cb.ID) })
		}
		ca := a.Add(routed, a.Container("ca", 8080).As("prod/web"))
		cc := c.Add(routed, c.Container("cc", 8080).As("prod/web"))
		other := a.Add(routed, a.Container("other").As("ci/build"))
		f.awaitConnected(ca, cb, cc)
		f.Must(ca.ReachAsItself(c.V4(), 8080, cc.ID))
		ca.Reaches(a.V4(), 8080, ca.ID)
		for _, server := range []*lab.Container{ca, cb, cc} {
			other.Misses(server.IP(), lab.Port)
		}
		other.Misses(c.V4(), 8080)
		a.Del(routed, other)
		noFindings()

		// Node b follows, once it is empty.
		routed = f.Network(name, append(keys, `"routed": true`)...)
		b.Configure(routed)
		b.ReloadAgent()
		meanwhile := b.Add(routed, b.Container("meanwhile").As("prod/web"))
		f.awaitConnected(ca, cb, meanwhile)
		b.Del(routed, cb)
		b.Del(routed, meanwhile)
		next := b.Add(routed, b.Container("next", 8080).As("prod/web"))
		equal(t, "node b still has its bridge", strings.Contains(b.Sh("ip link"), "nbc-"), false)
		f.awaitConnected(ca, next, cc)
		noFindings()
	})
}
