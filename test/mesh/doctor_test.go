package mesh

import (
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// probes fails the test unless a probe from a node blames one peer alone, for this reason.
func (f *fixture) probes(from *site.Node, peer, code string, phrases ...string) site.Report {
	f.T.Helper()
	report := from.Doctor("--probe")
	for _, p := range report.Peers {
		if want := map[bool]string{true: code}[p.Node == peer]; p.Finding != want || (p.Result == "answered") != (want == "") {
			f.T.Errorf("the probe of %s is %+v, want the finding %q: %+v", p.Node, p, want, report.Findings)
		}
	}
	var text strings.Builder
	for _, finding := range report.Findings {
		text.WriteString(finding.Cause + finding.Fix + strings.Join(finding.Details, ""))
	}
	contains(f.T, text.String(), append(phrases, `node "`+peer+`"`)...)
	return report
}

// pasteFix runs the fix of the finding that has the code and the phrases.
func (f *fixture) pasteFix(n *site.Node, report site.Report, code string, phrases ...string) {
	f.T.Helper()
	at := slices.IndexFunc(report.Findings, func(found site.Finding) bool {
		return found.Code == code && strings.Contains(found.Cause, phrases[0])
	})
	if at < 0 {
		f.T.Fatalf("doctor on %s has no %s with %q: %+v", n.Name, code, phrases[0], report.Findings)
	}
	contains(f.T, report.Findings[at].Cause, phrases...)
	n.Sh(strings.TrimPrefix(report.Findings[at].Fix, "if that is not meant: "))
}

func TestDoctorTellsFailuresApart(t *testing.T) {
	run(t, lab.IPTablesNFT, func(f *fixture) {
		f.Sh("nft delete table inet no_icmp")
		n := f.trio(clusterKey(site.Range4))

		n.c.Sh("iptables -A INPUT -p udp --dport 4789 -m state --state NEW -j ACCEPT; iptables -A INPUT -p udp -j DROP")
		f.probes(n.a, "c", "peer-silent", "does not know why", "they answer at their own addresses", "--probe` there", "UDP port 4789")
		finding := n.c.Doctor().Find("tunnel-closed")
		if finding == nil {
			t.Fatal("doctor on that node does not name its firewall")
		}
		contains(t, finding.Cause, "iptables chain", "INPUT")
		n.c.Sh(finding.Fix)
		f.Must(site.Connected(n.ca, n.cc))

		n.c.Sh("iptables -A OUTPUT -p udp --dport 4789 -j DROP")
		f.pasteFix(n.c, n.c.Doctor(), "tunnel-closed", "OUTPUT", "as they leave")
		f.Must(site.Connected(n.ca, n.cc))

		n.a.Sh("ip route add default via " + site.East.V4(site.Router) + " table 7; ip rule add pref 100 iif nbc-mesh lookup 7")
		f.pasteFix(n.a, n.a.Doctor(), "route-wrong", "table 7 sends packets for other nodes in 10.64.0.0/12 out of eth0")
		f.Must(site.Connected(n.ca, n.cc))

		f.Sh("ip link set dev c mtu 1400; ip link set dev west mtu 1500") // a switch that drops what is larger
		f.pasteFix(n.a, f.probes(n.a, "c", "peer-mtu", "mtu 1400"), "peer-mtu", "1450 bytes")
		f.Eventually(func() error { return site.Connected(n.ca, n.cc) })

		f.Sh("nft 'add table bridge cloud; add chain bridge cloud forward { type filter hook forward priority 0; }; add rule bridge cloud forward ip saddr 10.64.0.0/12 drop'")
		f.probes(n.a, "b", "peer-silent", "does not know why", `"tunnel": "always"`)
		f.Sh("nft delete table bridge cloud")

		// A node whose agent is stopped never hears of a new one.
		n.c.KillAgent()
		late := f.node("late", site.East, 4)
		late.StartAgent()
		site.Converge(name, n.a, n.b, late)
		f.probes(late, "c", "agent-stopped", "their agents are stopped")
		if finding := n.c.Doctor().Find("agent-stopped"); finding == nil || finding.Severity != "warning" {
			t.Errorf("doctor on the node without an agent: %+v", finding)
		}
		contains(t, n.a.Run(site.Plugin, "list", "--prometheus"), `cluster_peers{network="mesh",path="direct"} 2`, `cluster_joined{network="mesh"} 1`)

		f.Sh("ip link set dev c down")
		f.probes(n.a, "c", "peer-silent", "release")
	})
}
