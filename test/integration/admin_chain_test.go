package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

func adminRulesLost(h *lab.Host, count string) {
	h.T.Helper()
	contains(h, operate(h, "list", "--prometheus"), `admin_rules_lost{chain="CNI-ADMIN"} `+count+"\n")
}

func TestAdminRulesComeBackAfterAFlush(t *testing.T) {
	eachWayIn(t, func(h *lab.Host, network func() *lab.Network) {
		n := network()
		c := n.Add(h.Container("web", 8080))
		admin := "CNI-ADMIN"
		if n.List.Name == "nomad" {
			admin = "NOMAD-ADMIN"
		}
		inBothFamilies(h, `$ipt -N mine; $ipt -A mine -s $far -m comment --comment "it's banned" -j REJECT; $ipt -A `+admin+` -j mine
			$ipt -A `+admin+` -d $far -j DROP; $ipt -A `+admin+` -d $far -o other0 -j ACCEPT`)
		n.Check(c)
		before := h.Sh("iptables -S " + admin + "; iptables -S mine")
		for i, flush := range []string{"nft flush ruleset", "iptables -F; ip6tables -F"} {
			h.Sh(flush)
			n.Add(h.Container(fmt.Sprint("next", i)))
			onlyFarIsBanned(h, c)
			equal(h, "the operator's rules", h.Sh("iptables -S "+admin+"; iptables -S mine"), before)
		}
		healthy(h)
	})
}

func TestNoBannedClientGetsInWhileAFlushIsMended(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("apps", builtin)
		c := n.Add(h.Container("web", 8080))
		h.Sh("iptables -A CNI-ADMIN -s " + lab.FarV4 + " -j DROP")
		n.Check(c)
		h.Sh("nft flush ruleset")

		// Every write of iptables rules stops, for the test to try the port just before it.
		h.Sh("rm /run/lab/bin/iptables /run/lab/bin/iptables-restore; mkfifo /run/lab/go")
		h.Write("/run/lab/bin/iptables", "#!/bin/sh\nexec xtables-nft-multi iptables \"$@\"\n", 0o755)
		h.Write("/run/lab/bin/iptables-nft-restore",
			"#!/bin/sh\ntouch /run/lab/waits; read -r _ </run/lab/go\nexec xtables-nft-multi iptables-restore \"$@\"\n", 0o755)
		done, stops := make(chan error, 1), 0
		go func() { done <- n.TryCheck(c) }()
		for range 10 {
			h.Eventually(func() error {
				if len(done) > 0 {
					return nil
				}
				return os.Remove("/run/lab/waits")
			})
			h.Far.Misses(lab.HostV4, 8080)
			if len(done) > 0 {
				break
			}
			stops++
			h.Sh("echo >/run/lab/go")
		}
		h.Must(<-done)
		equal(h, "writes", stops, 2)
		answers(h, 8080, c)
	})
}

func TestOnlyAFlushBringsAdminRulesBack(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		const (
			drop   = `-A CNI-ADMIN -d 203.0.113.1/32 -p tcp -m tcp --dport 25 -m comment --comment "no mail" -j DROP`
			accept = "-A CNI-ADMIN -d 203.0.113.0/24 -j ACCEPT"
			added  = "-A CNI-ADMIN -d 203.0.113.4/32 -j DROP"
		)
		holds := func(rules ...string) {
			h.T.Helper()
			equal(h, "the admin chain", h.Sh("iptables -S CNI-ADMIN"), "-N CNI-ADMIN\n"+strings.Join(rules, "\n")+"\n")
		}
		n := h.Network("apps")
		web := n.Add(h.Container("web", 8080))
		h.Sh("iptables " + drop + "; iptables " + accept + "; iptables -A CNI-ADMIN -s 203.0.113.3 -j DROP")
		n.Add(h.Container("second"))
		h.Sh("iptables -D CNI-ADMIN 3; rm " + lab.StateDir + "/digest") // on purpose
		n.Check(web)
		holds(drop, accept)

		h.Sh("iptables -F; iptables -X")
		readOnly(h, func() {
			adminRulesLost(h, "2")
			contains(h, operate(h, "repair", "--dry-run"), "A flush has taken 2 rules")
			contains(h, operate(h, "repair", "--dry-run", "--json"), `"lostAdminRules"`, "203.0.113.0/24")
		})
		cure(h, examine(h).has("error", "admin-rules-lost", "CNI-ADMIN"))
		holds(drop, accept)

		// A large ruleset is read chain by chain. The operator is the first to write after this flush.
		h.ForeignRules(2000)
		n.Check(web)
		h.Sh("iptables -F CNI-ADMIN; iptables -F CNI-FORWARD; iptables " + added + "; iptables " + accept)
		n.Add(h.Container("third"))
		holds(added, drop, accept)
		adminRulesLost(h, "0")
	})
}

func TestContainersStayClosedWhileAnAdminRuleCannotBePutBack(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("apps")
		web, other := n.Add(h.Container("web", 8080)), n.Add(h.Container("other"))
		h.Sh(`ipset create banned hash:ip; iptables -A CNI-ADMIN -m set --match-set banned src -j DROP
			iptables -A CNI-ADMIN -s ` + lab.FarV4 + " -j DROP")
		n.Check(web)
		h.Sh("nft flush ruleset")
		h.Eventually(func() error { _, err := h.Try("ipset destroy banned"); return err })

		h.Refused(n.TryAdd(h.Container("next")), codeHost, "--match-set banned", "repair --acknowledge")
		all(h, miss(h.LAN, lab.HostV4, 8080), miss(web.Netns, lab.LANV4, lab.Port), reach(h.Netns, localhost, 8080, "web"))
		n.Check(web)
		n.Del(other)
		adminRulesLost(h, "1")
		examine(h).only("error", "admin-rules-lost", "banned", "--acknowledge")
		tryOperate(h, "repair").exits(1)
		tryOperate(h, "repair", "--dry-run", "--acknowledge").exits(2)

		contains(h, operate(h, "repair", "--acknowledge"), "Acknowledged the loss of 1 rule:", "banned")
		all(h, reach(h.LAN, lab.HostV4, 8080, "web"), miss(h.Far, lab.HostV4, 8080))
		healthy(h)
	})
}

func TestNomadsOwnAdminRuleIsNotMissed(t *testing.T) {
	onOneBackend(t, lab.IPTablesNFT, func(h *lab.Host) {
		installDropIn(h)
		h.Conflist(nomadBridge).Add(h.Container("web"))
		nomadAccepts(h, "iptables", "172.26.64.0/20")
		operate(h, "repair")
		h.Sh("iptables -F")
		lacks(h, operate(h, "repair"), "your rules")
		equal(h, "Nomad's chain", h.Sh("iptables -S NOMAD-ADMIN"), "-N NOMAD-ADMIN\n")
	})
}
