package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

const emptyPolicy = `{"version": 1}`

// seenFlows returns the lines of `flows`, without their times.
func seenFlows(h *lab.Host, args ...string) string {
	h.T.Helper()
	var printed struct {
		Flows []struct {
			From, To, Port string
			Connections    int
		}
	}
	h.Must(json.Unmarshal([]byte(operate(h, append([]string{"flows", "--json"}, args...)...)), &printed))
	var lines strings.Builder
	for _, f := range printed.Flows {
		fmt.Fprintln(&lines, f.From, f.To, f.Port, f.Connections)
	}
	return lines.String()
}

// dropsOf returns the lines of `policy drops`, without their addresses and times.
func dropsOf(h *lab.Host) string {
	h.T.Helper()
	var printed struct {
		Drops []struct {
			From, To, Port, Mode, Reason string
			Packets                      int
		}
	}
	h.Must(json.Unmarshal([]byte(operate(h, "policy", "drops", "--json")), &printed))
	var lines strings.Builder
	for _, d := range printed.Drops {
		fmt.Fprintln(&lines, d.From, d.To, d.Port, d.Packets, d.Mode, d.Reason)
	}
	return lines.String()
}

func connect(h *lab.Host, times int, from *lab.Netns, protocol lab.Protocol, host string, port int) {
	h.T.Helper()
	for range times {
		_, err := from.Ask(protocol, host, port)
		h.Must(err)
	}
}

// The way of docs/guides/least-privilege.md, on one node and with no agent.
func TestFromAnEmptyPolicyToLeastPrivilege(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.Serve(8500)
		const subnets = `"subnets": ["10.9.0.0/24", "fd00:9::/64"]`
		n := h.Network("apps", subnets, `"builtin": true`)
		web := n.Add(h.Container("web", 8080).As("prod/web"))
		api := n.Add(h.Container("api").As("prod/api"))
		db := h.Container("db").As("prod/db")
		db.Serve(5432)
		n.Add(db)
		tryOperate(h, "flows").exits(2, "no policy is in force")
		tryOperate(h, "policy", "suggest").exits(2, "no policy is in force")
		contains(h, operate(h, "policy", "drops"), "No policy is in force")
		lacks(h, h.Rules()+h.Sh("ls /run/nomad-bridge-cni /var/lib/nomad-bridge-cni"), "seen_", "traffic")

		// A pool's connection is older than the policy.
		pooled, err := api.Dial(lab.UDP, db.IP(), 5432, time.Second)
		h.Must(err)
		defer pooled.Close()
		h.WritePolicy(emptyPolicy)
		h.Network("apps", subnets, lab.PolicyKey, `"builtin": true`)
		operate(h, "policy", "apply")
		for range 3 {
			_, err = lab.Exchange(pooled, 3*time.Second)
			h.Must(err)
		}
		h.Sh(`nft flush set inet $(nft list tables inet | grep -o '` + policyTables + `.*') seen_inside_v4`)

		connect(h, 3, h.LAN, lab.TCP, lab.HostV4, 8080)
		connect(h, 2, web.Netns, lab.TCP, api.IP(), lab.Port)
		connect(h, 2, web.Netns, lab.TCP, api.IP6(), lab.Port)
		connect(h, 5, api.Netns, lab.TCP, db.IP(), 5432)
		connect(h, 1, api.Netns, lab.TCP, lab.FarV4, lab.Port)
		connect(h, 1, api.Netns, lab.TCP, "10.9.0.1", 8500)
		connect(h, 1, h.Netns, lab.TCP, db.IP(), lab.Port)
		connect(h, 1, web.Netns, lab.TCP, lab.HostV4, 8080) // That is itself.
		seen := lab.LANV4 + " prod/web/main 80/tcp 3\nhost prod/db/main 80/tcp 1\n" +
			"prod/api/main " + lab.FarV4 + " 80/tcp 1\nprod/api/main host 8500/tcp 1\n" +
			"prod/api/main prod/db/main 5432/tcp 5\nprod/api/main prod/db/main 5432/udp 1\nprod/web/main prod/api/main 80/tcp 4\n"
		readOnly(h, func() { equal(h, "the flows", seenFlows(h), seen) })
		equal(h, "another namespace's", seenFlows(h, "dev"), "")
		contains(h, squeezed(operate(h, "flows")), "FROM TO PORT CONNECTIONS LAST\n", "prod/web/main prod/api/main 80/tcp 4 ")
		contains(h, operate(h, "flows", "--format", "mermaid"), "flowchart LR\n", `n0 -->|"80/tcp: 3"| n1`)
		contains(h, operate(h, "flows", "--format", "dot"), "digraph flows {", `n0 -> n1 [label="80/tcp: 3"];`)
		tryOperate(h, "flows", "--format", "png").exits(2, "table, mermaid or dot")
		tryOperate(h, "policy", "suggest", "prdo").exits(2, `namespace "prdo"`)

		// A saved ruleset loads with the counts in it, and is as it should be.
		h.Sh("nft list table inet $(nft list tables inet | grep -o '" + policyTables + ".*') >/run/lab/saved.nft; " +
			"{ head -1 /run/lab/saved.nft | sed 's/^/delete /; s/{//'; cat /run/lab/saved.nft; } | nft -f -")
		lacks(h, operate(h, "repair", "--dry-run"), "policy")

		h.Write("/run/lab/draft.json", h.ShippedPolicy("database"), 0o644)
		_, broken, _ := strings.Cut(squeezed(operate(h, "policy", "apply", "--dry-run", "--file", "/run/lab/draft.json")), "would deny")
		contains(h, broken, " 1 flow that jobs have used", "prod/api/main prod/db/main 5432/udp 1 ")

		suggested := operate(h, "policy", "suggest")
		h.WritePolicy(suggested)
		lacks(h, operate(h, "policy", "apply", "--dry-run"), "would deny")
		operate(h, "policy", "apply")
		equal(h, "the flows after the edit", seenFlows(h), seen)
		equal(h, "the next suggestion", operate(h, "policy", "suggest"), suggested)
		_, err = lab.Exchange(pooled, 3*time.Second)
		h.Must(err)

		late := n.Add(h.Container("late").As("dev/late"))
		(&paths{h: h}).onlyTCP(h.LAN, lab.HostV4, 8080, "web").onlyTCP(web.Netns, api.IP(), lab.Port, "api").
			open(api.Netns, db.IP(), 5432, "db").onlyTCP(api.Netns, lab.FarV4, lab.Port, "far").
			closed(h.Far, lab.HostV4, 8080).closed(web.Netns, db.IP(), 5432).closed(api.Netns, db.IP(), lab.Port).
			closed(web.Netns, lab.FarV4, lab.Port).closed(web.Netns, "10.9.0.1", 8500).closed(db.Netns, api.IP6(), lab.Port).
			closed(late.Netns, api.IP(), lab.Port).closed(late.Netns, lab.FarV4, lab.Port).try()
		after := seenFlows(h)
		contains(h, after, "prod/api/main prod/db/main 5432/tcp 6\n")
		equal(h, "the number of flows, of which no denied one is", strings.Count(after, "\n"), strings.Count(seen, "\n"))

		// One team's rules are tried, while the others' hold.
		applyPolicy(h, emptyPolicy)
		applyPolicy(h, operate(h, "policy", "suggest", "dev"))
		applyPolicy(h, operate(h, "policy", "suggest", "prod", "--audit"))
		(&paths{h: h}).open(db.Netns, lab.FarV4, lab.Port, "far").closed(late.Netns, lab.FarV4, lab.Port).try()
		contains(h, dropsOf(h), "prod/db/main "+lab.FarV4+` 80/udp 1 audit egress: not listed by rule "prod closed by default"`)
	})
}

func TestFlowsAndDropsKeepTheirJobsAndRules(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		rules := func(name, mode string) string {
			return `{"version": 1, "rules": [
				{"name": "` + name + `", "select": {"namespace": "prod", "job": "db"}, "ingress": [{"ports": [80]}]},
				{"name": "trial", "mode": "` + mode + `", "select": {"namespace": "dev"}, "egress": [{"ports": ["80/tcp", 81]}]}]}`
		}
		h.WritePolicy(rules("first", "audit"))
		// There is room for two containers, so each client gets the same address.
		n := h.Conflist(`{"cniVersion": "1.0.0", "name": "apps", "plugins": [{"type": "nomad-bridge-cni", "builtin": true, ` + lab.PolicyKey + `, ` + lab.DebugKeys + `,
			"delegates": [{"type": "bridge", "bridge": "br9", "isGateway": true,
			"ipam": {"type": "host-local", "ranges": [[{"subnet": "10.9.0.0/24", "rangeStart": "10.9.0.2", "rangeEnd": "10.9.0.3"}]]}}]}]}`)
		db := h.Container("db").As("prod/db")
		db.Serve(81)
		n.Add(db)
		send := func(from *lab.Container, port, datagrams int) {
			conn, err := from.Dial(lab.UDP, db.IP(), port, time.Second)
			h.Must(err)
			for range datagrams {
				_, _ = conn.Write([]byte("?")) // A port that is closed fails every other one.
			}
			h.Must(conn.Close())
		}

		// A rule in audit mode drops nothing, and opens nothing that another rule closes.
		one := n.Add(h.Container("one").As("dev/one"))
		connect(h, 2, one.Netns, lab.UDP, db.IP(), lab.Port)
		connect(h, 3, one.Netns, lab.TCP, db.IP(), lab.Port)
		send(one, 81, 4)
		const audited = `dev/one/main prod/db/main 80/udp 2 audit egress: not listed by rule "trial" (line 3)` + "\n"
		const refused = `dev/one/main prod/db/main 81/udp 4 enforce ingress: not listed by rule "first" (line 2)` + "\n"
		contains(h, dropsOf(h), audited, refused)
		contains(h, operate(h, "policy", "explain", "dev/one", "prod/db", "80/udp"), "allowed: ", `audit:   passes, and is counted: egress: not listed by rule "trial"`)
		lacks(h, operate(h, "policy", "explain", "dev/one", "prod/db", "80/tcp"), "audit")
		contains(h, squeezed(operate(h, "policy", "apply", "--dry-run")), "audits dev/one/main prod/db/main 80/udp\n")

		n.Del(one)
		const ones = "dev/one/main prod/db/main 80/tcp 3\ndev/one/main prod/db/main 80/udp 2\n"
		equal(h, "the flows of a job that has stopped", seenFlows(h), ones)
		two := h.Container("two").As("dev/two/dispatch-17-0a")
		h.TakesFastPath("the ADD that collects", func() { n.Add(two) })
		equal(h, "the second client's address", two.IP(), "10.9.0.3")
		connect(h, 1, two.Netns, lab.TCP, db.IP(), lab.Port)
		send(two, 81, 1)
		equal(h, "the flows after a handover", seenFlows(h), ones+"dev/two/main prod/db/main 80/tcp 1\n")

		applyPolicy(h, rules("second", "enforce"))
		send(two, 81, 2)
		send(two, lab.Port, 1)
		const launch = "dev/two/dispatch-17-0a/main prod/db/main "
		contains(h, dropsOf(h), audited, refused, launch+`81/udp 1 enforce ingress: not listed by rule "first"`,
			launch+`81/udp 2 enforce ingress: not listed by rule "second"`, launch+`80/udp 1 enforce egress: not listed by rule "trial"`)

		// The agent collects when it stops, and loses none of the connections that are made meanwhile.
		agent := h.StartAgent()
		stopped := make(chan struct{})
		go func() {
			defer close(stopped)
			agent.Terminate()
		}()
		made := 1
		for running := true; running && made < 5000; made++ {
			select {
			case <-stopped:
				running = false
			default:
			}
			connect(h, 1, two.Netns, lab.TCP, db.IP(), lab.Port)
		}
		<-stopped
		all := ones + fmt.Sprintln("dev/two/main prod/db/main 80/tcp", made)
		equal(h, "the flows after the agent", seenFlows(h), all)
		h.StartAgent().Terminate()
		h.Sh("nft flush ruleset")
		operate(h, "repair")
		equal(h, "the flows after a flush", seenFlows(h), all)

		n.Del(two)
		n.Del(db)
		operate(h, "reset")
		lacks(h, h.Sh("ls /run/nomad-bridge-cni /var/lib/nomad-bridge-cni"), "traffic", "departures")
	})
}

func TestAFloodOfFlowsIsBounded(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		h.WritePolicy(emptyPolicy)
		n := h.Network("apps", lab.PolicyKey, `"builtin": true`)
		api, db := n.Add(h.Container("api").As("prod/api")), n.Add(h.Container("db").As("prod/db"))
		scanner := n.Add(h.Container("scanner").As("dev/scanner"))
		connect(h, 1, scanner.Netns, lab.TCP, lab.FarV4, lab.Port)
		h.Must(scanner.Do(func() error {
			socket, err := net.ListenUDP("udp4", nil)
			for port := 1000; port < 7000 && err == nil; port++ {
				_, err = socket.WriteToUDP(nil, &net.UDPAddr{IP: net.ParseIP(lab.FarV4), Port: port})
			}
			return errors.Join(err, socket.Close())
		}))
		connect(h, 1, api.Netns, lab.TCP, db.IP(), lab.Port)
		for range 2 {
			equal(h, "another tenant's flows", seenFlows(h, "prod"), "prod/api/main prod/db/main 80/tcp 1\n")
			equal(h, "the scanner's flows", strings.Count(seenFlows(h, "dev"), "\n"), 4096+1024)
			tryOperate(h, "flows", "prod").exits(0, "some flows are missing")
			applyPolicy(h, emptyPolicy+"\n")
		}
		lacks(h, h.Sh("nft list ruleset"), "udp . 1000")
	})
}

func TestFlowsNameTheirDomains(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		h.WriteResolvConf("nameserver " + lab.FarV4 + "\n")
		h.Far.ServeDNS(lab.FarV4+":53", "pay.example.com. 60 IN A "+lab.FarV4, "other.example.com. 60 IN A "+lab.LANV4)
		h.WritePolicy(emptyPolicy)
		n := h.Network("apps", lab.PolicyKey, `"services": {"upstreams": ["`+lab.FarV4+`"]}`, `"builtin": true`)
		h.StartAgent()
		pay := func(c *lab.Container) {
			addrs, err := c.Resolve("pay.example.com.")
			h.Must(err)
			equal(h, "the addresses", fmt.Sprint(addrs), "["+lab.FarV4+"]")
			connect(h, 1, c.Netns, lab.TCP, lab.FarV4, lab.Port)
		}

		// The name outlasts the container that has looked it up.
		first := n.Add(h.Container("first").As("prod/api"))
		pay(first)
		n.Del(first)
		contains(h, seenFlows(h), "prod/api/main pay.example.com 80/tcp 1\n", "prod/api/main resolver 53/udp ")
		suggested := operate(h, "policy", "suggest")
		contains(h, suggested, `{"to": [{"domain": "pay.example.com"}], "ports": ["80/tcp"]}`)
		lacks(h, suggested, "host", "cidr")

		applyPolicy(h, suggested)
		second := n.Add(h.Container("second").As("prod/api"))
		pay(second)
		addrs, _ := second.Resolve("other.example.com.")
		equal(h, "the addresses of another name", len(addrs), 0)
		applyPolicy(h, emptyPolicy)
		drops := dropsOf(h)
		contains(h, drops, "prod/api/main other.example.com lookup 0 enforce egress: ", `rule "prod/api"`)
		equal(h, "the number of drops", strings.Count(drops, "other.example.com "), 1)
		contains(h, seenFlows(h), "prod/api/main pay.example.com 80/tcp 2\n")
	})
}
