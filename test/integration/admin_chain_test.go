package integration

import (
	"testing"

	"nomad-bridge-cni/test/lab"
)

func TestLostAdminRulesAreReportedUntilBackOrAcknowledged(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		const (
			drop   = `-d 203.0.113.1/32 -p tcp -m tcp --dport 25 -m comment --comment "no mail" -j DROP`
			reject = "-d 203.0.113.2/32 -j DROP"
		)
		lost := func(n string) {
			h.T.Helper()
			contains(h, operate(h, "list", "--prometheus"), `admin_rules_lost{chain="CNI-ADMIN"} `+n+"\n")
		}
		n := h.Network("apps")
		web := n.Add(h.Container("web", 8080))
		h.Sh("iptables -A CNI-ADMIN " + drop + "; iptables -A CNI-ADMIN " + reject + "; iptables -A CNI-ADMIN -s 203.0.113.3 -j DROP")
		n.Add(h.Container("second"))
		h.Sh("iptables -D CNI-ADMIN 3") // on purpose
		n.Check(web)
		lost("0")

		h.Sh("iptables -F; iptables -X")
		readOnly(h, func() {
			lost("2")
			contains(h, operate(h, "repair", "--dry-run"), "A flush has taken 2 rules")
		})
		n.Add(h.Container("third")) // which mends all of ours
		contains(h, operate(h, "repair"), "Nothing to mend.", "iptables -A CNI-ADMIN "+drop, reject)
		contains(h, operate(h, "repair", "--json"), `"lostAdminRules"`, reject)
		cure(h, examine(h).only("error", "admin-rules-lost", "CNI-ADMIN", "--acknowledge"))
		contains(h, h.Sh("iptables -S CNI-ADMIN"), drop+"\n-A CNI-ADMIN "+reject)

		// A large ruleset is read chain by chain.
		h.ForeignRules(2000)
		n.Check(web)
		h.Sh("iptables -F CNI-ADMIN; iptables -F CNI-FORWARD; iptables -A CNI-ADMIN " + drop)
		n.Add(h.Container("fourth"))
		lost("1")
		tryOperate(h, "repair", "--dry-run", "--acknowledge").exits(2)
		contains(h, operate(h, "repair", "--acknowledge"), "Acknowledged the loss of 1 rule:", reject)
		equal(h, "repair", operate(h, "repair"), "Nothing to mend.\n")
		lost("0")
	})
}

func TestNomadsOwnAdminRuleIsNotMissed(t *testing.T) {
	onOneBackend(t, lab.IPTablesNFT, func(h *lab.Host) {
		installDropIn(h)
		h.Conflist(nomadBridge).Add(h.Container("web"))
		h.Sh("iptables -A NOMAD-ADMIN -o nomad -d 172.26.64.0/20 -j ACCEPT")
		operate(h, "repair")
		h.Sh("iptables -F")
		lacks(h, operate(h, "repair"), "flush has taken")
	})
}
