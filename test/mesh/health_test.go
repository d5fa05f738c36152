package mesh

import (
	"fmt"
	"strings"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

func TestHealthNeedsASubnetAndAccess(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		f.Network(name, clusterKey(site.Range4))
		a, policy := f.node("a", site.East, 1), agent.DocumentedPolicy(f.Host, "cluster.md")
		address := a.V4() + ":9100"
		awaitHealth := func(status int, phrase string) {
			t.Helper()
			agent.Wait(f.Host, func() error {
				got, body, err := f.Get(address, "/healthz")
				if err == nil && (got != status || !strings.Contains(body, phrase)) {
					return fmt.Errorf("/healthz answers %d %s, want %d %s", got, body, status, phrase)
				}
				return err
			})
		}
		a.Sh("ip route add 10.70.0.0/16 via " + site.East.V4(site.Router))
		a.StartAgent("--listen", address)
		awaitHealth(503, "cluster network mesh: this node has no subnet: range 10.64.0.0/12 overlaps")
		a.Sh("ip route del 10.70.0.0/16")
		site.Converge(name, a)
		awaitHealth(200, "")

		f.server.SetPolicy(aclPolicy, strings.Replace(policy, `"read"`, `"list"`, 1))
		a.ReloadAgent()
		awaitHealth(503, "cluster.nomad.tokenFile")
		f.server.SetPolicy(aclPolicy, policy)
		awaitHealth(200, "")

		f.server.Kill()
		a.AwaitProblem(name, "servers")
		awaitHealth(200, "")
	})
}
