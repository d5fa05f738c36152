package integration

import (
	"testing"

	"nomad-bridge-cni/test/lab"
)

func TestAgentFollowsThePolicy(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.WritePolicy(dbPolicy("api"))
		n := h.Network("apps", lab.PolicyKey, `"builtin": true`)
		db, api := n.Add(h.Container("db").As("prod/db")), n.Add(h.Container("api").As("prod/api"))
		h.StartAgent("--interval", "1s").AwaitMetric("agent_sweeps_total", 1)
		api.Reaches(db.IP(), lab.Port, "db")
		closed := func() error { return api.Miss(db.IP(), lab.Port) }
		h.WritePolicy(dbPolicy("other"))
		h.Eventually(closed)
		flush(h)
		h.Eventually(closed)
	})
}
