package integration

import (
	"fmt"
	"os"
	"strings"
	"syscall"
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

// The ledger forgets an idle network whose bridge is gone, while Nomad still has an older conflist.
func TestAnOldConflistGetsTodaysPolicy(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		const otherFile = "/run/lab/other.json"
		network := func(keys ...string) *lab.Network {
			return h.Network("apps", append(keys, `"builtin": true`, delegates(bridge("apps0", "10.7.0.0/24")))...)
		}
		h.WritePolicy(dbPolicy("api"))
		h.Write(otherFile, dbPolicy("web"), 0o644)
		keyless, first := network(), network(lab.PolicyKey)
		operate(h, "policy", "apply")
		network(`"policyFile": "` + otherFile + `"`)
		operate(h, "policy", "apply")

		for _, old := range []*lab.Network{first, keyless} {
			h.Sh("ip link del apps0")
			operate(h, "repair")
			lacks(h, h.Rules(), policyTables)
			id := fmt.Sprint(old == first)
			db, api, web := h.Container("db"+id).As("prod/db"), h.Container("api"+id).As("prod/api"), h.Container("web"+id).As("prod/web")
			old.Add(db)
			old.Add(api).Misses(db.IP(), lab.Port)
			old.Add(web).Reaches(db.IP(), lab.Port, db.ID)
			old.Del(db, api, web)
		}
	})
}

// Each edit of the conflist gives another lab.Network. An older one is a Nomad that has not been restarted.
func TestAReloadSwitchesThePolicy(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		const builtin, otherFile = `"builtin": true`, "/run/lab/other.json"
		plain := h.Network("apps", builtin)
		db, api, web := plain.Add(h.Container("db").As("prod/db")), plain.Add(h.Container("api").As("prod/api")), plain.Add(h.Container("web").As("prod/web"))
		late := h.Container("late").As("prod/late")
		admits := func(in, out *lab.Container) {
			h.T.Helper()
			h.Eventually(func() error { return out.Miss(db.IP(), lab.Port) })
			in.Reaches(db.IP(), lab.Port, "db")
		}

		// One network's file is faulty, and another's bridge cannot be put under a policy.
		own := func(name, subnet string, keys ...string) *lab.Network {
			return h.Network(name, append(keys, builtin, delegates(bridge(name+"0", subnet)))...)
		}
		own("a-wired", "10.7.0.0/24").Add(h.Container("wired").As("dev/wired"))
		h.Sh("ip link add wire0 type veth peer name wire1; ip link set wire0 master a-wired0")
		agent := h.StartAgent()
		logs := func(text string, times int) {
			h.T.Helper()
			h.Eventually(func() error {
				if got := strings.Count(agent.Log(), text); got != times {
					return fmt.Errorf("the log has %q %d times, want %d", text, got, times)
				}
				return nil
			})
		}
		reload := func() { h.Must(agent.Signal(syscall.SIGHUP)) }
		own("a-wired", "10.7.0.0/24", lab.PolicyKey)
		own("a-faulty", "10.8.0.0/24", `"policyFile": "/run/lab/missing.json"`)

		// The policy's file comes only after the reload.
		first := h.Network("apps", builtin, lab.PolicyKey)
		reload()
		h.WritePolicy(inAuditMode(dbPolicy("api")))
		logs("applied a policy", 1)
		web.Reaches(db.IP(), lab.Port, "db")
		h.WritePolicy(dbPolicy("api"))
		reload()
		admits(api, web)
		first.Del(first.Add(late))
		plain.Del(plain.Add(late))
		admits(api, web)

		h.Write(otherFile, dbPolicy("web"), 0o644)
		second := h.Network("apps", builtin, `"policyFile": "`+otherFile+`"`)
		reload()
		admits(web, api)
		first.Del(first.Add(late))
		admits(web, api)

		h.Network("apps", builtin)
		reload()
		logs("ended a policy", 1)
		h.Network("apps", builtin, `"timeout": "50s"`)
		first.Del(first.Add(late))
		second.Check(db)
		lacks(h, h.Rules(), policyTables)
		api.Reaches(db.IP(), lab.Port, "db")

		// The key is put back, and only Nomad is restarted.
		h.Network("apps", builtin, lab.PolicyKey).Add(late)
		admits(api, web)
		logs("which leads to no container", 1)

		// A restart of the agent counts as a reload, and the drop-in's settings as a conflist.
		agent.Kill()
		installDropIn(h)
		nomad := h.Conflist(nomadBridge)
		h.Must(os.Remove(nomad.File))
		job := nomad.Add(h.Container("job").As("prod/db"))
		client := nomad.Add(h.Container("client").As("prod/web"))
		dropInSettings(h, lab.PolicyKey)
		agent = h.StartAgent()
		h.Eventually(func() error { return client.Miss(job.IP(), lab.Port) })

		// A settings file that has been emptied ends nothing. The other network's edit shows when the reload is over.
		h.Write("/etc/nomad-bridge-cni/drop-in.json", "", 0o644)
		h.Network("apps", builtin)
		reload()
		logs("ended a policy", 2)
		dropInSettings(h)
		nomad.Add(h.Container("later").As("prod/web"))
		h.Must(client.Miss(job.IP(), lab.Port))
		reload()
		logs("ended a policy", 3)
		client.Reaches(job.IP(), lab.Port, "job")
	})
}
