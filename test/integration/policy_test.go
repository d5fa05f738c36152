package integration

import (
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
)

// paths are connections to try at once, since each closed one takes a timeout to show.
type paths struct {
	h *lab.Host
	probes
}

func (p *paths) open(from *lab.Netns, host string, port int, server string) *paths {
	p.expect(true, "the path", from, host, port, server)
	return p
}

func (p *paths) closed(from *lab.Netns, host string, port int) *paths {
	p.expect(false, "the path", from, host, port, "")
	return p
}

// onlyTCP expects UDP to the same port to be dropped.
func (p *paths) onlyTCP(from *lab.Netns, host string, port int, server string) *paths {
	for _, protocol := range []lab.Protocol{lab.TCP, lab.UDP} {
		p.add("the path", oracle.Check{From: from, Host: host, Protocol: protocol, Port: port, Server: server, Open: protocol == lab.TCP}.Run)
	}
	return p
}

func (p *paths) try() {
	p.h.T.Helper()
	together(p.h, len(p.probes), func(i int) error { return p.probes[i].run() })
	if p.probes = nil; p.h.T.Failed() {
		p.h.T.FailNow()
	}
}

func applyPolicy(h *lab.Host, text string) {
	h.T.Helper()
	h.WritePolicy(text)
	operate(h, "policy", "apply")
}

func inAuditMode(text string) string {
	return strings.Replace(text, `"version": 1,`, `"version": 1, "mode": "audit",`, 1)
}

// deniedPackets returns what the metrics say of a job.
func deniedPackets(h *lab.Host, job, direction string) string {
	h.T.Helper()
	series := regexp.MustCompile(`policy_denied_packets_total\{.*nomad_job="` + job + `".*direction="` + direction + `"\} (\d+)`)
	found := series.FindStringSubmatch(operate(h, "list", "--prometheus"))
	if found == nil {
		h.T.Fatalf("no count of %s for %s", direction, job)
	}
	return found[1]
}

// The three files of docs/policy.md, and the commands as that page uses them.
func TestPolicyExamples(t *testing.T) {
	onOneBackend(t, lab.IPTablesNFT, func(h *lab.Host) {
		h.Connect()
		h.Sh("iptables -P FORWARD DROP; ip addr add 192.168.7.1/24 dev uplink0; ip -n lan addr add 192.168.7.2/24 dev eth0")
		h.WritePolicy(inAuditMode(h.ShippedPolicy("database")))
		n := h.Network("apps", `"builtin": true`) // as the runtime has read it
		h.Network("apps", lab.PolicyKey, `"builtin": true`)
		operate(h, "policy", "apply")
		start := func(name, job string, port int) *lab.Container {
			c := h.Container(name).As(job)
			c.Serve(port)
			c.Mappings = []lab.Mapping{{HostPort: 20000 + port, ContainerPort: port, Protocol: "tcp"}}
			return n.Add(c)
		}
		db, api, proxy, build := start("db", "prod/db", 5432), start("api", "prod/api", 81), start("proxy", "platform/proxy", 3128), start("build", "ci-7/make", 82)
		p := &paths{h: h}

		// Audit mode drops nothing, and shows what it would.
		_, err := build.Ask(lab.UDP, db.IP(), 5432)
		h.Must(err)
		equal(h, "db's ingress", deniedPackets(h, "db", "ingress"), "1")
		equal(h, "db's egress", deniedPackets(h, "db", "egress"), "0")
		db.Reaches(lab.FarV4, lab.Port, "far")
		contains(h, squeezed(operate(h, "policy", "drops")), "ci-7/make/main at "+build.IP()+" prod/db/main at "+db.IP()+" 5432/udp 1 ",
			` audit ingress: not listed by rule "database" (line 4)`, "prod/db/main at "+db.IP()+" "+lab.FarV4+" 80/tcp")

		h.WritePolicy(h.ShippedPolicy("database"))
		examine(h).only("warning", "policy-pending", lab.PolicyFile)
		readOnly(h, func() {
			preview := squeezed(operate(h, "policy", "apply", "--dry-run"))
			contains(h, preview, "loses ci-7/make/main prod/db/main any port\n", "loses prod/api/main prod/db/main any port but 5432/tcp\n",
				"loses prod/db/main outside any port\n", "loses prod/db/main host any port\n", "loses outside prod/db/main any port\n")
			lacks(h, preview, "gains", "prod/api/main outside")
		})
		contains(h, squeezed(operate(h, "policy", "apply")), lab.PolicyFile+" apps 1 4 enforce")
		equal(h, "db's ingress after a change of policy", deniedPackets(h, "db", "ingress"), "1")
		p.onlyTCP(api.Netns, db.IP(), 5432, "db").onlyTCP(api.Netns, lab.HostV4, 25432, "db").closed(api.Netns, db.IP(), lab.Port).
			closed(build.Netns, db.IP(), 5432).closed(build.Netns, lab.HostV4, 25432).closed(h.LAN, lab.HostV4, 25432).
			closed(db.Netns, api.IP(), lab.Port).closed(db.Netns, lab.FarV4, lab.Port).
			open(h.Netns, db.IP(), lab.Port, "db").onlyTCP(h.Netns, localhost, 25432, "db").open(build.Netns, api.IP(), lab.Port, "api").try()

		contains(h, operate(h, "policy", "explain", "prod/api", "prod/db", "5432"),
			"allowed: prod/api/main to prod/db/main, 5432/tcp", `ingress: listed by rule "database" (line 6)`, "denied: prod/api/main to prod/db/main, 5432/udp")
		contains(h, operate(h, "policy", "explain", lab.LANV4, "host", "25432/tcp"), "denied: "+lab.LANV4+" to prod/db/main, 5432/tcp")
		contains(h, operate(h, "policy", "explain", "db", "prod/later", "icmp"), `egress:  not listed by rule "database" (line 4)`)
		tryOperate(h, "policy", "explain", "nobody", "host", "80").exits(2, "NAMESPACE/JOB")
		tryOperate(h, "policy", "explain", "host", "db", "1-9").exits(2, "not one port")
		mermaid := operate(h, "policy", "graph")
		node := func(name string) string { return regexp.MustCompile(`n\d+\["` + name).FindString(mermaid)[:2] }
		contains(h, mermaid, "flowchart LR\n", node("prod/api")+` -->|"5432/tcp"| `+node("prod/db")+"\n")
		equal(h, "paths to db", strings.Count(mermaid, "| "+node("prod/db")+"\n"), 1)
		contains(h, operate(h, "policy", "graph", "--format", "dot"), "digraph policy {", node("prod/api")+" -> "+node("prod/db")+` [label="5432/tcp"];`)

		// What is meant to be dropped is no fault.
		healthy(h)
		report := operate(h, "doctor", "--nomad-config", "/run/nomad.d", "--port", "25432", "--probe")
		contains(h, report, `under rule "database" (line 4) it is closed to all but: namespace "prod", job "api"; the host`, "closed: the policy's egress", "0 errors and 1 warning")

		h.Write("/run/lab/draft.json", h.ShippedPolicy("tenants"), 0o644)
		contains(h, squeezed(operate(h, "policy", "apply", "--dry-run", "--file", "/run/lab/draft.json")),
			"loses ci-7/make/main prod/api/main any port\n", "gains prod/db/main outside any port\n", "loses prod/api/main platform/proxy/main any port but 3128/tcp\n")
		applyPolicy(h, h.ShippedPolicy("tenants"))
		p.open(api.Netns, db.IP(), lab.Port, "db").closed(build.Netns, db.IP(), lab.Port).closed(build.Netns, lab.HostV4, 25432).
			onlyTCP(h.LAN, lab.HostV4, 25432, "db").onlyTCP(build.Netns, proxy.IP(), 3128, "proxy").closed(api.Netns, proxy.IP(), lab.Port).
			closed(proxy.Netns, api.IP(), lab.Port).open(proxy.Netns, lab.FarV4, lab.Port, "far").try()

		for _, server := range []*lab.Netns{h.Netns, h.LAN, h.Far, api.Netns} {
			server.Serve(443)
			server.Serve(53)
		}
		applyPolicy(h, h.ShippedPolicy("egress"))
		p.onlyTCP(build.Netns, lab.FarV4, 443, "far").closed(build.Netns, lab.FarV4, 53).closed(build.Netns, "192.168.7.2", 443).open(api.Netns, "192.168.7.2", 443, "lan").
			open(build.Netns, lab.HostV4, 53, "host").closed(build.Netns, lab.HostV4, 443).closed(build.Netns, api.IP(), 443).open(api.Netns, build.IP(), lab.Port, "build").try()

		equal(h, "policy check", operate(h, "policy", "check", lab.PolicyFile), lab.PolicyFile+" is valid: 1 rule, in enforce mode.\n")
		n.Del(build)
		contains(h, operate(h, "policy", "check", lab.PolicyFile), lab.PolicyFile+`:4:5: warning: nothing running on this node matches namespace "ci-*"`)
	})
}

// dbPolicy lets some jobs reach prod/db, which may connect anywhere.
func dbPolicy(jobs ...string) string {
	for i, job := range jobs {
		jobs[i] = `{"namespace": "prod", "job": "` + job + `"}`
	}
	return `{"version": 1, "rules": [{"select": {"namespace": "prod", "job": "db"}, "ingress": [{"from": [` + strings.Join(jobs, ", ") + `]}]}]}`
}

// link returns both ends of a connection to a new port of the server.
func link(h *lab.Host, protocol lab.Protocol, client, server *lab.Container, port int) (near, far net.Conn) {
	h.T.Helper()
	var listener net.Listener
	if protocol == lab.TCP {
		listener = listenTCP(h, server, fmt.Sprint(":", port))
		defer listener.Close()
	}
	near, err := client.Dial(protocol, server.IP(), port, 5*time.Second)
	h.Must(err)
	if protocol == lab.TCP {
		far, err = listener.Accept()
	} else {
		err = server.Do(func() (err error) {
			far, err = net.DialUDP("udp", &net.UDPAddr{Port: port}, near.LocalAddr().(*net.UDPAddr))
			return err
		})
	}
	h.Must(err)
	if !passes(near, far, true) || !passes(far, near, true) {
		h.T.Fatalf("%s from %s to %s does not work", protocol, client.ID, server.ID)
	}
	return near, far
}

// passes sends one byte. It waits longer for one that is expected.
func passes(from, to net.Conn, expected bool) bool {
	_ = to.SetReadDeadline(time.Now().Add(map[bool]time.Duration{true: 5 * time.Second, false: 150 * time.Millisecond}[expected]))
	_, _ = from.Write([]byte{1})
	_, err := io.ReadFull(to, make([]byte, 1))
	return err == nil
}

func TestPolicyChangesUnderTraffic(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		lab.UnderInit()
		h.WritePolicy(dbPolicy("api", "old"))
		// Each backend gets another driver. The pool has room for three.
		n := h.Network("apps", lab.PolicyKey, fmt.Sprintf(`"builtin": %t`, h.Firewall == lab.NFTables), lab.DebugKeys,
			delegates(`{"type": "bridge", "isGateway": true, "hairpinMode": true, "ipam": {"type": "host-local", "subnet": "10.1.0.0/24", "rangeEnd": "10.1.0.4"}}`, portmap))
		db, api, old := h.Container("db", 8080).As("prod/db"), h.Container("api", 8081).As("prod/api"), h.Container("old").As("prod/old")
		h.ComparesEverything("the first ADD", func() { n.Add(db) })
		clean := h.Snapshot()
		h.TakesFastPath("containers of new jobs", func() {
			n.Del(n.Add(api), n.Add(old))
			h.Unchanged(clean)
			n.Add(api)
			n.Add(old)
		})
		db.Reaches("10.1.0.1", 8080, "db") // itself

		keptTCP, keptTCPEnd := link(h, lab.TCP, api, db, 7000)
		kept, keptEnd := link(h, lab.UDP, api, db, 7000)
		endedTCP, endedTCPEnd := link(h, lab.TCP, old, db, 7001)
		ended, endedEnd := link(h, lab.UDP, old, db, 7001)
		applied := make(chan struct{})
		go func() {
			defer close(applied)
			for _, text := range []string{dbPolicy("old", "api", "other"), dbPolicy("a*", "o*"), dbPolicy("api")} {
				h.WritePolicy(text)
				tryOperate(h, "policy", "apply")
			}
		}()
		for done := false; !done; time.Sleep(200 * time.Microsecond) {
			select {
			case <-applied:
				done = true
			default:
			}
			if _, err := api.Ask(lab.UDP, db.IP(), lab.Port); err != nil || !passes(kept, keptEnd, true) || !passes(keptEnd, kept, true) {
				h.T.Fatal("an allowed datagram was lost during `policy apply`: ", err)
			}
		}
		equal(h, "allowed TCP goes on", passes(keptTCP, keptTCPEnd, true) && passes(keptTCPEnd, keptTCP, true), true)
		// db may connect to old, but its next packet must not pass for that.
		equal(h, "forbidden TCP goes on", passes(endedTCPEnd, endedTCP, false) || passes(endedTCP, endedTCPEnd, false), false)
		equal(h, "forbidden UDP goes on", passes(ended, endedEnd, false), false)

		// The next owner of api's address uses its port too, after a DEL and after a death.
		for i, leave := range []func(){func() { n.Del(api) }, func() { api.Sh("ip link del eth0") }} {
			local := kept.LocalAddr().(*net.UDPAddr)
			leave()
			heir := n.Add(h.Container(fmt.Sprint("heir", i)).As("prod/heir"))
			equal(h, "the heir's address", heir.IP(), api.IP())
			var same net.Conn
			h.Must(heir.Do(func() (err error) {
				same, err = net.DialUDP("udp", local, keptEnd.LocalAddr().(*net.UDPAddr))
				return err
			}))
			equal(h, "the heir inherits a flow", passes(same, keptEnd, false), false)
			n.Del(heir)
			h.Must(keptEnd.Close())
			api = n.Add(h.Container(fmt.Sprint("api", i)).As("prod/api"))
			kept, keptEnd = link(h, lab.UDP, api, db, 7000)
		}
	})
}

// The policy allows everything, so only the lack of a window keeps these closed.
func TestPolicyCoversAContainerInTheMaking(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		h.Serve(lab.Port)
		h.LAN.Sh("ip route add 10.0.0.0/8 via " + lab.HostV4)
		h.WritePolicy(`{"version": 1}`)
		const tuning, dual = `{"type": "tuning"}`, `{"type": "bridge", "bridge": "br1", "isDefaultGateway": true, "ipMasq": true,
			"ipam": {"type": "host-local", "ranges": [[{"subnet": "10.1.0.0/24"}], [{"subnet": "fd00:1::/64"}]]}}`
		networks := []*lab.Network{
			h.Network("apps", lab.PolicyKey, openIngress, builtin, delegates(dual, tuning)),
			h.Network("routed", lab.PolicyKey, openIngress, delegates(ptpLink, tuning)),
		}
		h.Shadow("tuning", `[ $CNI_COMMAND$CNI_CONTAINERID != ADDearly0 -a $CNI_COMMAND$CNI_CONTAINERID != ADDearly1 ] || { touch /run/lab/$CNI_CONTAINERID; sleep 60; }; real`)
		p := &paths{h: h}
		var stops []func()
		var earlier []*lab.Container
		for i, n := range networks {
			peer, early := n.Add(h.Container(fmt.Sprint("peer", i)).As("prod/peer")), h.Container(fmt.Sprint("early", i)).As("prod/early")
			stops, earlier = append(stops, h.Start(n.Call("ADD", early).Cmd())), append(earlier, early)
			h.Eventually(func() error { _, err := os.Stat("/run/lab/" + early.ID); return err })
			v4, v6 := fmt.Sprintf("10.%d.0.3", 1+2*i), fmt.Sprintf("fd00:%d::3", 1+2*i)
			contains(h, early.Sh("ip address"), v4, v6)
			p.closed(early.Netns, peer.IP(), lab.Port).closed(early.Netns, peer.IP6(), lab.Port).closed(early.Netns, lab.HostV4, lab.Port).closed(early.Netns, lab.FarV4, lab.Port).
				closed(peer.Netns, v4, lab.Port).closed(peer.Netns, v6, lab.Port).closed(h.LAN, v4, lab.Port).
				open(peer.Netns, lab.HostV4, lab.Port, "host").open(h.LAN, peer.IP(), lab.Port, peer.Name)
		}
		during := p.probes
		p.try()
		for _, stop := range stops {
			stop()
		}
		p.probes = during // a killed ADD leaves them so
		p.try()
		h.Must(os.Remove("/run/lab/shadow/tuning"))
		for i, n := range networks {
			p.open(n.Add(earlier[i]).Netns, lab.FarV4, lab.Port, "far")
		}
		p.try()
	})
}
