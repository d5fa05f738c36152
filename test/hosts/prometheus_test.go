package hosts

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

const prometheusAddress = "127.0.0.1:9090"

// query returns promtool's listing of a query's result, which is empty for no series.
func (h *host) query(expr string) (string, error) {
	return h.try(prometheusProgram("promtool"), "query", "instant", "http://"+prometheusAddress, expr)
}

func prometheusProgram(name string) string {
	return filepath.Join(lab.Root(), "build/prometheus/usr/bin", name)
}

// dashboardQueries returns them with values in place of Grafana's variables.
func (h *host) dashboardQueries() (queries []string) {
	text, err := os.ReadFile(filepath.Join(lab.Root(), "monitoring/dashboard.json"))
	h.Must(err)
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	h.Must(json.Unmarshal(text, &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, strings.NewReplacer("$instance", ".*", "$__rate_interval", "5m").Replace(target.Expr))
		}
	}
	if len(queries) < len(dashboard.Panels) || len(queries) == 0 {
		h.T.Fatalf("the dashboard has %d queries for %d panels", len(queries), len(dashboard.Panels))
	}
	return queries
}

func TestPrometheus(t *testing.T) {
	on(t, []lab.Firewall{lab.NFTables}, func(h *host) {
		alerts, promtool := filepath.Join(lab.Root(), "monitoring/alerts.yml"), prometheusProgram("promtool")
		contains(h, h.run(promtool, "check", "rules", "--lint-fatal", alerts), "13 rules found")
		h.run(promtool, "test", "rules", "testdata/alerts_test.yml")

		apps := h.Network("apps", `"subnets": ["10.5.0.0/29"]`, lab.PolicyKey)
		h.WritePolicy(`{"version": 1}`)
		h.Network("mesh", `"cluster": {"ranges": [{"subnet": "10.64.0.0/12", "nodePrefix": 24}]}`) // whose Nomad does not run
		h.Write(lab.ConfDir+"/broken.conflist", "{", 0o644)
		a := h.StartAgent()
		h.Write("/run/lab/prometheus.yml", fmt.Sprintf(`{global: {scrape_interval: 200ms, evaluation_interval: 200ms}, rule_files: [%q],
 scrape_configs: [{job_name: cni, static_configs: [{targets: [%q]}]}]}`, alerts, lab.AgentAddress), 0o644)
		h.Start(h.Command(prometheusProgram("prometheus"), "--config.file", "/run/lab/prometheus.yml",
			"--storage.tsdb.path", "/run/lab/tsdb", "--web.listen-address", prometheusAddress))
		finds := func(expr string) {
			h.T.Helper()
			h.await(func() error {
				if out, err := h.query(expr); strings.TrimSpace(out) == "" || err != nil {
					return errors.Join(fmt.Errorf("no series for %s", expr), err)
				}
				return nil
			})
		}
		finds("up == 1")

		one, two := apps.Add(h.Container("one", 8080).As("prod/shop")), apps.Add(h.Container("two", 8080).As("prod/shop"))
		apps.Add(h.Container("odd").As("prod/a\x1b[2J\"b\xff"))
		for range 3 {
			h.Refused(errorOf(apps.Call("ADD", two).Setenv("CNI_NETNS", "/missing").Run()), 4)
		}
		h.Sh("nft flush ruleset")
		a.AwaitMetric(`repairs_total{by="agent"}`, 1)

		// A job's counters are the sums of its containers', and keep what one that leaves has sent.
		received, sent := a.Metric(`job_receive_bytes_total{network="apps",nomad_job="shop"`), a.Metric(`job_transmit_bytes_total{network="apps",nomad_job="shop"`)
		for _, c := range []*lab.Container{one, two} {
			conn, err := h.Dial(lab.UDP, c.IP(), lab.Port, 0)
			h.Must(err)
			for range 20 {
				_, err = conn.Write(make([]byte, 1400))
				h.Must(err)
			}
			conn.Close()
		}
		a.AwaitMetric(`job_receive_bytes_total{network="apps",nomad_job="shop"`, received+56000)
		apps.Del(two)
		received = a.Metric(`job_receive_bytes_total{network="apps",nomad_job="shop"`) - received
		if sent = a.Metric(`job_transmit_bytes_total{network="apps",nomad_job="shop"`) - sent; received < 56000 || received > 70000 || sent > received/2 {
			h.T.Errorf("after 56,000 bytes of datagrams to it, the job has received %v and sent %v", received, sent)
		}

		for _, expr := range append(h.dashboardQueries(),
			`nomad_bridge_cni_calls_total{command="ADD"} == 6`,
			`nomad_bridge_cni_call_failures_total{command="ADD",code="4"} == 3`,
			`nomad_bridge_cni_call_duration_seconds_count{command="DEL"} == 1`,
			`nomad_bridge_cni_port_takeovers_total == 1`,
			`nomad_bridge_cni_findings{code="conflist-invalid",severity="error"} == 1`,
			`nomad_bridge_cni_job_attachments{nomad_job=~"a.x1b.2J.b."} == 1`,
			`nomad_bridge_cni_cluster_problems{network="mesh",kind="servers"} == 1`,
			`nomad_bridge_cni_policy_denied_packets_total`,
			`ALERTS{alertname="NomadBridgeCallsFailing",alertstate="firing"}`,
		) {
			finds(expr)
		}

		// The page has all that the alerts name, and all that the command prints.
		_, page := a.Get("/metrics")
		rules, err := os.ReadFile(alerts)
		h.Must(err)
		contains(h, page, regexp.MustCompile(`nomad_bridge_cni_\w+`).FindAllString(string(rules)+h.operate("list", "--prometheus"), -1)...)
		lint := h.Command(promtool, "check", "metrics")
		lint.Stdin = strings.NewReader(page)
		if out, err := lint.CombinedOutput(); err != nil || strings.Contains(page, "\x1b") {
			h.T.Errorf("promtool objects, or the page has an ESC: %v: %s", err, out)
		}
	})
}

func errorOf(_ []byte, err error) error { return err }
