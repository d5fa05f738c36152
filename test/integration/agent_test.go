package integration

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

// backOffLine is in the agent's log when it gives way to another program. One test expects it, and
// so shows that the other would see it.
const backOffLine = "keeps undoing a repair; backing off"

// inOrder fails if repair has anything to do.
func inOrder(h *lab.Host) error {
	if out := tryOperate(h, "repair", "--dry-run"); out.status != 0 || out.stdout != "Nothing to mend.\n" {
		return fmt.Errorf("exit status %d:\n%s%s", out.status, out.stdout, out.stderr)
	}
	return nil
}

// startQuietAgent starts one whose first sweep is over and whose second is far off, so that
// only an event can lead to a repair.
func startQuietAgent(h *lab.Host) *lab.Agent {
	a := h.StartAgent("--interval", "1h")
	a.AwaitMetric("agent_sweeps_total", 1)
	return a
}

func TestAgentHeals(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		h.LAN.Sh("ip route add 172.26.80.0/20 via " + lab.HostV4)
		a := startQuietAgent(h)
		apps := h.Network("apps", dualStack, `"ingress": "published"`)
		lan := h.Network("lan", `"hostAccess": {}`, delegates(`{"type": "macvlan", "master": "uplink0", `+lanIPAM4+`}`, portmap))
		older, web, db := apps.Add(h.Container("older", 8080)), apps.Add(h.Container("web", 8080)), lan.Add(h.Container("db", 5432))
		veth := web.Result.Interfaces[1].Name
		whole := h.Snapshot()

		for _, damage := range []string{
			"", // a flush
			"ip link del nomad-cni0",
			"ip route del " + db.IP(),
			"ip addr del 172.26.80.1/20 dev nomad-cni0",
			"echo 0 >/proc/sys/net/ipv4/ip_forward",
			"ip route del 172.26.80.0/20; ip route del fd00:80::/64",
			"ip link set " + veth + " nomaster",
			"ip link set nomad-cni0 down; ip link set nomad-cni0 up", // which takes its IPv6 address
		} {
			if damage == "" && h.Firewall == lab.IPTablesLegacy {
				damage = "iptables -w -t nat -F; iptables -w -F; iptables -w -t mangle -F"
			} else if damage == "" {
				damage = "nft flush ruleset"
			}
			h.Sh(damage)
			h.Eventually(func() error {
				if err := whole.Diff(h.Snapshot()); err != nil {
					return fmt.Errorf("after %s, %w", damage, err)
				}
				return nil
			})
		}
		answers(h, 8080, web)
		answers(h, 5432, db)
		h.Reaches(web.IP6(), lab.Port, "web")
		contains(h, a.Log(), "nomad-cni0 is missing")
		lacks(h, a.Log(), backOffLine)
		a.AwaitMetric(`job_transmit_packets_total{network="lan"`, 3)

		// Neither its own changes wake it, nor a program that keeps to its own table.
		h.Eventually(func() error { return inOrder(h) })
		h.LAN.Misses(web.IP(), lab.Port)
		compared := a.Metric("agent_comparisons_total")
		h.Sh("nft add table inet other; nft delete table inet other; ip link add other0 type veth; ip link del other0")
		h.LAN.Misses(lab.HostV4, lab.Port)
		equal(h, "comparisons on a host that is in order", a.Metric("agent_comparisons_total"), compared)

		// A dead container's port goes back to its older owner, and the sweep collects it.
		web.Die()
		h.Eventually(func() error { return h.Reach(lab.HostV4, 8080, older.Name) })
		h.Must(a.Signal(syscall.SIGHUP))
		a.AwaitMetric("reclaims_total", 1)
		lacks(h, operate(h, "list"), "web")
	})
}

func TestAgentSurvives(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		apps := h.Network("apps", `"builtin": true`)
		web := apps.Add(h.Container("web", 8080))
		whole := h.Snapshot()
		a := startQuietAgent(h)
		endsWith(h, h.AgentCmd("run"), 3, "another agent runs")

		// Calls account for their own changes, and do not wait for an agent that is stopped.
		passer := h.Container("passer", 8081)
		for range 5 {
			apps.Del(apps.Add(passer))
		}
		equal(h, "repairs beside calls", a.Metric("repairs_total"), 0)
		equal(h, "ADDs", a.Metric(`calls_total{command="ADD"}`), 5)
		a.Pause()
		apps.Del(apps.Add(passer))

		// More events than its queue holds push out that of the damage.
		h.Write("/run/lab/flood", strings.Repeat("link set lo txqueuelen 1\nlink set lo txqueuelen 2\n", 3000), 0o600)
		h.Sh("ip -batch /run/lab/flood; ip link set " + web.Result.Interfaces[1].Name + " nomaster")
		h.Must(a.Signal(syscall.SIGCONT))
		h.Unchanged(whole)
		a.AwaitMetric("agent_lost_events_total", 1)

		// A kill in the middle of a repair leaves nothing that the next agent cannot finish.
		for delay := range 4 {
			h.Sh("ip link del nomad-cni0; nft flush ruleset")
			time.Sleep(time.Duration(delay) * 6 * time.Millisecond)
			a.Kill()
			a = h.StartAgent("--interval", "1h")
			h.Must(inOrder(h)) // as soon as it is ready
		}
		answers(h, 8080, web)

		// What it cannot mend makes it unhealthy, and keeps it from nothing else.
		a.AwaitMetric("agent_sweeps_total", 1)
		a.Pause()
		h.Sh("ip link del nomad-cni0; ip link add nomad-cni0 type veth")
		h.Must(a.Signal(syscall.SIGCONT))
		healthIs := func(want int, phrase string) {
			h.Eventually(func() error {
				if status, body := a.Get("/healthz"); status != want || !strings.Contains(body, phrase) {
					return fmt.Errorf("/healthz answers %d %s, want %d %s", status, body, want, phrase)
				}
				return nil
			})
		}
		healthIs(http.StatusServiceUnavailable, "the name belongs to a veth link")
		h.Sh("ip link del nomad-cni0")
		healthIs(http.StatusOK, "ok")
		answers(h, 8080, web)

		// A program that keeps undoing its work gets its way for a while.
		h.Eventually(func() error {
			if h.Sysctl("net/ipv4/ip_forward", "0"); !strings.Contains(a.Log(), backOffLine) {
				return errors.New("the agent does not back off")
			}
			return nil
		})
		contains(h, a.Log(), "ip_forward")
		a.AwaitMetric("agent_backoff_seconds", 1)
		h.Eventually(func() error { return inOrder(h) })

		a.Kill()
		h.Must(os.Setenv("WATCHDOG_USEC", "60000"))
		a = h.StartAgent()
		a.Await("WATCHDOG=1")
		equal(h, "exit status after SIGTERM", a.Terminate(), 0)
		answers(h, 8080, web)

		// Forwarding that an empty host leaves to Docker is nothing to mend.
		apps.Del(web)
		h.Sh("touch /run/docker.sock; echo 0 >/proc/sys/net/ipv4/ip_forward")
		a = startQuietAgent(h)
		compared := a.Metric("agent_comparisons_total")
		h.Sh("ip link add other0 type veth; ip link del other0")
		time.Sleep(300 * time.Millisecond) // longer than it waits before a repair
		equal(h, "comparisons on an empty host", a.Metric("agent_comparisons_total"), compared)
	})
}

func TestAgentUsage(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		readOnly(h, func() {
			endsWith(h, h.AgentCmd(), 0, "nomad-bridge-agent v1.") // as Nomad runs all that is in cni_path
			for args, phrase := range map[string]string{
				"--listen 9646":                      "--listen",
				"run --interval 0s":                  "--interval",
				"run --config-dir /missing":          "--config-dir",
				"run --nomad-address 127.0.0.1:4646": "--nomad-address: want a scheme",
				"run --nomad-token-file /run/token":  "--nomad-address",
				"run --log-level loud":               "--log-level",
				"run --lisen :1":                     "unknown flag",
				"run --nomad-address http://127.0.0.1:4646 --nomad-token-file /run/token": "--nomad-token-file: no such file",
			} {
				endsWith(h, h.AgentCmd(strings.Fields(args)...), 2, phrase)
			}
			h.Serve(9646)
			endsWith(h, h.AgentCmd("--listen", lab.AgentAddress), 1, "--listen", "in use")
		})
	})
}

// endsWith runs a program that must end at once with this status, and say each phrase.
func endsWith(h *lab.Host, cmd *exec.Cmd, status int, phrases ...string) {
	h.T.Helper()
	out, _ := cmd.CombinedOutput()
	operated{h, string(out), "", cmd.ProcessState.ExitCode()}.exits(status, phrases...)
}
