package integration

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"

	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/pkg/lock"
	"nomad-bridge-cni/test/lab"
)

const (
	// nameserver and nameserver6 are the gateways of dualStack.
	nameserver, nameserver6 = "172.26.80.1", "fd00:80::1"
	// upstreamAddress is the one in servicesKey.
	upstreamAddress = "127.0.0.1:5353"

	outsideName, outsideAddr = "www.example.com.", "198.51.100.7"
	outsideRecord            = outsideName + " 60 A " + outsideAddr
	apiName                  = "api.prod.service.nomad."
)

var bothProtocols = []lab.Protocol{lab.UDP, lab.TCP}

func manyAddrs(name string, count int) (records []string) {
	for i := range count {
		records = append(records, fmt.Sprintf("%s 60 A 203.0.113.%d", name, i+1))
	}
	return records
}

// dig returns a reply as one line: its code, and the sorted data of its answers.
func dig(from *lab.Netns, protocol lab.Protocol, server, name string, recordType uint16) string {
	reply, err := from.Query(protocol, server, name, recordType)
	if err != nil {
		return err.Error()
	}
	return summary(reply)
}

func summary(reply *dns.Msg) string {
	var data []string
	for _, record := range reply.Answer {
		data = append(data, strings.TrimPrefix(record.String(), record.Header().String()))
	}
	slices.Sort(data)
	return strings.Join(append([]string{dns.RcodeToString[reply.Rcode]}, data...), " ")
}

// resolves fails the test unless a server gives a name's IPv4 address over both protocols.
func resolves(h *lab.Host, from *lab.Netns, server, name, addr string) {
	h.T.Helper()
	for _, protocol := range bothProtocols {
		equal(h, fmt.Sprintf("%s from %s to %s for %s", protocol, from.Name, server, name), dig(from, protocol, server, name, dns.TypeA), "NOERROR "+addr)
	}
}

func eventuallyResolves(h *lab.Host, from *lab.Netns, protocol lab.Protocol, name, want string) {
	h.T.Helper()
	h.Eventually(func() error {
		if got := dig(from, protocol, nameserver, name, dns.TypeA); got != want {
			return fmt.Errorf("%s gets %q for %s, want %q", from.Name, got, name, want)
		}
		return nil
	})
}

// restartWithNames is restartWith, and also waits for the resolver, which names an address only once it is in force.
func (h *servedHost) restartWithNames(all ...catalog.Service) {
	h.T.Helper()
	h.restartWith(all...)
	eventuallyResolves(h.Host, h.Netns, lab.UDP, "ready.prod.service.nomad", "NOERROR "+h.addr("ready"))
}

// unanswered fails the test if a server replies to any of the namespaces over either protocol.
func unanswered(h *lab.Host, server string, strangers ...*lab.Netns) {
	h.T.Helper()
	together(h, 2*len(strangers), func(i int) error {
		from, protocol := strangers[i/2], bothProtocols[i%2]
		if reply, err := from.ExchangeDNS(protocol, server, new(dns.Msg).SetQuestion(outsideName, dns.TypeA), 300*time.Millisecond); err == nil {
			return fmt.Errorf("%s gets %s from %s over %s", from.Name, summary(reply), server, protocol)
		}
		return nil
	})
}

func dnsOf(c *lab.Container) string { return fmt.Sprint(c.Result.DNS.Nameservers, c.Result.DNS.Search) }

func TestResolverAnswersContainersAndTheHost(t *testing.T) {
	lab.Parallel(t)
	for name, c := range map[string]struct {
		firewall lab.Firewall
		keys     []string
	}{
		"delegates": {lab.IPTablesLegacy, []string{dualStack}},
		"builtin":   {lab.NFTables, []string{dualStack, `"builtin": true`, `"ingress": "published"`}},
		"routed":    {lab.NFTables, []string{dualStack, `"builtin": true`, `"routed": true`}},
		"ptp":       {lab.IPTablesNFT, []string{delegates(dualStackPTP, portmap)}},
	} {
		t.Run(name, func(t *testing.T) {
			if lab.Isolate(t) {
				checkWhoIsAnswered(lab.NewHost(t, c.firewall), c.keys)
			}
		})
	}
}

func checkWhoIsAnswered(host *lab.Host, keys []string) {
	host.Connect()
	host.WriteResolvConf("nameserver 127.0.0.53\nsearch old.example\nsearch corp.example lab.example # ours\n")
	upstream := host.ServeDNS(upstreamAddress, outsideRecord)
	n := host.Network("apps", append(keys, servicesKey)...)
	h := startServedHost(host)
	web := n.Add(h.Container("web").As("prod/web"))
	equal(host, "the result's DNS", dnsOf(web), "[172.26.80.1] [prod.service.nomad corp.example lab.example]")
	resolves(host, web.Netns, nameserver, outsideName, outsideAddr)

	// A job that maps port 53 gets it at every address but the gateways.
	mapper := n.Add(h.Container("mapper", 53))
	equal(host, "the DNS of a job with no namespace", dnsOf(mapper), "[172.26.80.1] [corp.example lab.example]")
	h.LAN.Reaches(lab.HostV4, 53, "mapper")
	h.restartWithNames(serviceAt("api", withPort(lab.FarV4, lab.Port)))
	for _, from := range []*lab.Netns{web.Netns, h.Netns} {
		for _, server := range []string{nameserver, nameserver6} {
			resolves(host, from, server, apiName, h.addr("api"))
			resolves(host, from, server, outsideName, outsideAddr)
		}
	}
	n.Del(mapper)

	other := h.Network("other", delegates(bridge("other0", "10.3.0.0/24"))).Add(h.Container("other"))
	equal(host, "the DNS of a network without the key", dnsOf(other), "[] []")
	h.LAN.Sh("ip route add 172.26.80.0/20 via " + lab.HostV4 + "; ip route add fd00:80::/64 via " + lab.HostV6)
	asked := len(upstream.Asked())
	unanswered(host, nameserver, h.LAN, other.Netns)
	unanswered(host, nameserver6, h.LAN)
	equal(host, "strangers that reach the socket", h.agent.Metric(`dns_failures_total{reason="stranger"}`), 0)

	// The rules survive being saved and loaded. Without them, the resolver turns strangers away itself.
	h.agent.Pause()
	h.Sh("nft list table inet nomad_cni_services_dns >/run/lab/saved; nft delete table inet nomad_cni_services_dns; nft -f /run/lab/saved")
	lacks(host, tryOperate(host, "repair", "--dry-run").stdout, "nomad_cni_services_dns")
	held, err := lock.Acquire(h.T.Context(), lab.HostLock)
	h.Must(err)
	h.Sh("nft delete table inet nomad_cni_services_dns")
	h.Must(h.agent.Signal(syscall.SIGCONT))
	equal(host, "the reply without rules", dig(web.Netns, lab.UDP, nameserver, apiName, dns.TypeA), "NOERROR "+h.addr("api"))
	unanswered(host, nameserver, h.LAN, other.Netns)
	equal(host, "queries that strangers have had forwarded", len(upstream.Asked()), asked)
	held.Release()
	eventuallyResolves(host, web.Netns, lab.TCP, apiName, "NOERROR "+h.addr("api"))
}

func TestResolverForwards(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		const private = "db.corp.example."
		h.Connect()
		h.WriteResolvConf("nameserver " + nameserver + "\nnameserver 127.0.0.53\nnameserver " + lab.FarV6 + "\n")
		first := h.ServeDNS("127.0.0.53:53", append(manyAddrs("big.example.com.", 200), private+" 60 A 10.9.9.9", outsideRecord)...)
		second := h.Far.ServeDNS("["+lab.FarV6+"]:53", outsideName+" 60 A 198.51.100.22")
		n := h.Network("apps", dualStack, `"builtin": true`, `"services": {}`)
		a := h.StartAgent()
		c := n.Add(h.Container("web"))

		// Until Nomad has been heard, the lack of a service is not known. Its name never goes upstream.
		equal(h, "the reply for a service", dig(c.Netns, lab.UDP, nameserver, apiName, dns.TypeA), "SERVFAIL")
		equal(h, "queries upstream", len(first.Asked()), 0)
		resolves(h, c.Netns, nameserver, "WWW.Example.com.", outsideAddr)
		equal(h, "the reply for a missing name", dig(c.Netns, lab.UDP, nameserver, "nothing.example.com", dns.TypeA), "NXDOMAIN")
		equal(h, "the reply for a missing type", dig(c.Netns, lab.UDP, nameserver, outsideName, dns.TypeAAAA), "NOERROR")
		cut, err := c.Query(lab.UDP, nameserver, "big.example.com", dns.TypeA)
		h.Must(err)
		equal(h, "a long reply is marked as cut", cut.Truncated, true)
		whole, err := c.Query(lab.TCP, nameserver, "big.example.com", dns.TypeA)
		h.Must(err)
		equal(h, "addresses over TCP", len(whole.Answer), 200)
		equal(h, "queries at the second server", len(second.Asked()), 0)

		// A name on which the first server is silent does not turn the others' queries away from it.
		first.Ignore("slow.example.")
		equal(h, "the second server's reply", dig(c.Netns, lab.UDP, nameserver, "slow.example", dns.TypeA), "NXDOMAIN")
		resolves(h, c.Netns, nameserver, private, "10.9.9.9")

		// A dead server is soon asked last, and first again once it is back.
		first.Mute(true)
		h.Eventually(func() error {
			before := count(first.Asked(), outsideName)
			equal(h, "the reply with a dead server", dig(c.Netns, lab.UDP, nameserver, outsideName, dns.TypeA), "NOERROR 198.51.100.22")
			if count(first.Asked(), outsideName) > before {
				return errors.New("the dead server is still asked first")
			}
			return nil
		})
		first.Mute(false)
		eventuallyResolves(h, c.Netns, lab.UDP, private, "NOERROR 10.9.9.9")

		// The host's file is followed, and "upstreams" wins over it after a reload.
		h.WriteResolvConf("nameserver 127.0.0.99\n")
		eventuallyResolves(h, c.Netns, lab.UDP, outsideName, "SERVFAIL")
		a.AwaitMetric(`dns_failures_total{reason="no_upstream"}`, 1)
		h.Network("apps", dualStack, `"builtin": true`, `"services": {"upstreams": ["`+lab.FarV6+`"]}`)
		h.Must(a.Signal(syscall.SIGHUP))
		eventuallyResolves(h, c.Netns, lab.UDP, outsideName, "NOERROR 198.51.100.22")
		a.AwaitMetric(`dns_queries_total{result="forwarded"}`, 10)

		// A container keeps its resolver when the key goes, and the port is given up after the last such container.
		n = h.Network("apps", dualStack, `"builtin": true`)
		equal(h, "the DNS of a later container", dnsOf(n.Add(h.Container("later"))), "[] []")
		h.WriteResolvConf("nameserver 127.0.0.53\n")
		a = a.Restart(syscall.SIGTERM)
		resolves(h, c.Netns, nameserver, outsideName, outsideAddr)
		eventuallyResolves(h, c.Netns, lab.UDP, apiName, "NXDOMAIN")
		n.Del(c)
		h.Must(a.Signal(syscall.SIGHUP))
		h.Eventually(func() error {
			if left := h.Sh("ss -Hlntu src " + nameserver); left != "" {
				return errors.New("sockets are left: " + left)
			}
			return nil
		})
		lacks(h, h.Rules(), "nomad_cni_services_dns")
	})
}

func count(names []string, name string) int {
	return len(slices.DeleteFunc(names, func(other string) bool { return other != name }))
}

func TestResolverLosesNoQueryToARestart(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(host *lab.Host) {
		host.Connect()
		host.ServeDNS(upstreamAddress, outsideRecord)
		n := host.Network("apps", dualStack, `"builtin": true`, servicesKey)
		h := startServedHost(host)
		c := n.Add(h.Container("web"))
		h.restartWithNames(serviceAt("api", withPort(lab.FarV4, lab.Port)))
		want := map[string]string{apiName: "NOERROR " + h.addr("api"), outsideName: "NOERROR " + outsideAddr}

		// No query is sent twice.
		stop := make(chan struct{})
		var clients sync.WaitGroup
		for name, reply := range want {
			for _, protocol := range bothProtocols {
				clients.Go(func() {
					for range 5000 {
						equal(host, fmt.Sprint("the reply over ", protocol), dig(c.Netns, protocol, nameserver, name, dns.TypeA), reply)
						select {
						case <-stop:
							return
						case <-time.After(5 * time.Millisecond):
						}
					}
				})
			}
		}
		for range 3 {
			h.agent = h.agent.Restart(syscall.SIGTERM)
			h.agent.AwaitMetric("dns_queries_total", 20)
		}
		close(stop)
		clients.Wait()

		// What arrives while it hangs is answered by the next one, though that one's first repair cannot begin.
		h.agent.Pause()
		held, err := lock.Acquire(h.T.Context(), lab.HostLock)
		h.Must(err)
		socket, err := c.Dial(lab.UDP, nameserver, 53, time.Second)
		h.Must(err)
		conn := &dns.Conn{Conn: socket}
		h.Must(conn.WriteMsg(new(dns.Msg).SetQuestion(apiName, dns.TypeA)))
		clients.Go(func() {
			defer held.Release()
			_ = conn.SetDeadline(time.Now().Add(20 * time.Second))
			if reply, err := conn.ReadMsg(); err != nil || summary(reply) != want[apiName] {
				h.T.Errorf("the query that had to wait got %v, %v", reply, err)
			}
		})
		h.agent = h.agent.Restart(syscall.SIGKILL)
		clients.Wait()

		// Nor does it depend on the ledger's files.
		h.Must(os.RemoveAll(lab.StateDir))
		tryOperate(host, "doctor") // which has the resolver read them again
		equal(host, "the reply with no ledger", dig(c.Netns, lab.UDP, nameserver, outsideName, dns.TypeA), want[outsideName])
	})
}

func TestOneContainerCannotHarmTheOthersLookups(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(host *lab.Host) {
		host.Connect()
		upstream := host.ServeDNS(upstreamAddress, outsideRecord)
		upstream.Ignore("slow.example.")
		n := host.Network("apps", dualStack, `"builtin": true`, servicesKey)
		h := startServedHost(host)
		noisy, quiet := n.Add(h.Container("noisy")), n.Add(h.Container("quiet"))
		h.restartWithNames(serviceAt("api", withPort(lab.FarV4, lab.Port)))
		quietIsServed := func() {
			h.T.Helper()
			resolves(host, quiet.Netns, nameserver, apiName, h.addr("api"))
			resolves(host, quiet.Netns, nameserver, outsideName, outsideAddr)
		}
		dial := func(protocol lab.Protocol) net.Conn {
			conn, err := noisy.Dial(protocol, nameserver, 53, 5*time.Second)
			h.Must(err)
			h.T.Cleanup(func() { _ = conn.Close() })
			return conn
		}
		packed := func(name string) []byte {
			query, err := new(dns.Msg).SetQuestion(name, dns.TypeA).Pack()
			h.Must(err)
			return query
		}
		socket := dial(lab.UDP)
		send := func(datagram []byte) { _, _ = socket.Write(datagram) }

		query := packed(apiName)
		for size := 1; size < len(query)-4; size++ {
			send(query[:size])
		}
		h.agent.AwaitMetric(`dns_failures_total{reason="malformed"}`, 20)
		send(make([]byte, services.LongestQuery+1))
		h.agent.AwaitMetric(`dns_failures_total{reason="flood"}`, 1)
		quietIsServed()

		// It takes all the connections that it may have, and then all the lookups.
		for range 70 {
			dial(lab.TCP)
		}
		h.agent.AwaitMetric(`dns_failures_total{reason="over_limit"}`, 6)
		quietIsServed()
		for i := range 300 {
			send(packed(fmt.Sprintf("n%d.slow.example.", i)))
			time.Sleep(100 * time.Microsecond) // In a user namespace the socket's queue is short.
		}
		h.agent.AwaitMetric(`dns_failures_total{reason="over_limit"}`, 30)
		quietIsServed()

		// Several threads send, so that they get beyond the rate on a busy machine too.
		const senders = 16
		h.Eventually(func() error {
			together(host, senders, func(int) error {
				own := dial(lab.UDP)
				for range services.QueryBurst / 4 {
					_, _ = own.Write(query)
				}
				return nil
			})
			if dropped := h.agent.Metric(`dns_failures_total{reason="flood"}`); dropped < 100 {
				return fmt.Errorf("only %v queries have been dropped", dropped)
			}
			return nil
		})
		quietIsServed()
	})
}

func TestAddNeedsTheResolver(t *testing.T) {
	onOneBackend(t, lab.IPTablesNFT, func(h *lab.Host) {
		h.WriteResolvConf("nameserver 127.0.0.53\nsearch corp.example\n")
		h.ServeDNS(upstreamAddress, outsideRecord)

		// The key "dns" wins field by field. With a nameserver of its own, a container needs no agent.
		own := h.Network("own", servicesKey, `"dns": {"nameservers": ["192.0.2.53"]}`,
			delegates(bridge("own0", "10.3.0.0/24", `"dns": {"nameservers": ["192.0.2.54"], "search": ["own.example"]}`)))
		equal(h, "the DNS of the key", dnsOf(own.Add(h.Container("own").As("prod/own"))), "[192.0.2.53] [own.example]")

		installDropIn(h, servicesKey)
		n := h.Conflist(nomadBridge)
		c := h.Container("web", 8080).As("prod/web")
		h.Refused(n.TryAdd(c), codeRetry, "nomad-bridge-agent does not run", "systemctl enable --now")
		bare(h, c)

		// At boot the agent and Nomad may start together.
		added := make(chan error)
		go func() { added <- n.TryAdd(c) }()
		h.StartAgent()
		h.Must(<-added)
		equal(h, "the drop-in's DNS", dnsOf(c), "[172.26.64.1] [prod.service.nomad corp.example]")
		resolves(h, c.Netns, "172.26.64.1", outsideName, outsideAddr)
		equal(h, "the DNS of a repeated ADD", dnsOf(n.Add(c)), "[172.26.64.1] [prod.service.nomad corp.example]")
		equal(h, "the DNS of an odd namespace", dnsOf(n.Add(h.Container("odd").As("a b/web"))), "[172.26.64.1] [corp.example]")
	})
}

// dnsFindings returns doctor's about the resolver.
func dnsFindings(h *lab.Host) diagnosis {
	d := examine(h)
	d.Findings = slices.DeleteFunc(d.Findings, func(f doctorFinding) bool { return !strings.HasPrefix(f.Code, "dns-") })
	return d
}

func TestResolverBesideOtherServers(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		h.WriteResolvConf("nameserver 127.0.0.1\n")
		startDnsmasq := func(flags ...string) (stop func()) {
			stop = h.Start(h.Command(append([]string{"dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts",
				"--address=/example.com/" + outsideAddr}, flags...)...))
			h.Eventually(func() error {
				_, err := h.Query(lab.UDP, localhost, outsideName, dns.TypeA)
				return err
			})
			return stop
		}
		stop := startDnsmasq()
		n := h.Network("apps", dualStack, `"builtin": true`, `"services": {}`)
		a := h.StartAgent()
		c := n.Add(h.Container("web"))
		check := func() {
			h.T.Helper()
			before := a.Metric("dns_queries_total")
			resolves(h, c.Netns, nameserver, outsideName, outsideAddr)
			resolves(h, h.LAN, lab.HostV4, outsideName, outsideAddr)
			equal(h, "queries that the resolver has had", a.Metric("dns_queries_total")-before, 2)
			equal(h, "findings", len(dnsFindings(h).Findings), 0)
		}
		check()
		stop()
		stop = startDnsmasq() // It can also be the second to start.
		check()

		stop()
		stop = startDnsmasq("--bind-interfaces", "--listen-address=127.0.0.1,"+nameserver)
		dnsFindings(h).only("error", "dns-port-taken", "dnsmasq", "172.26.80.1:53/udp")
		stop()

		// A server that shares its port with nobody keeps the resolver out until it ends.
		a.Terminate()
		rival, err := new(net.ListenConfig).ListenPacket(h.T.Context(), "udp4", ":53")
		h.Must(err)
		a = h.StartAgent()
		dnsFindings(h).only("error", "dns-port-taken", "0.0.0.0:53/udp")
		_, health := a.Get("/healthz")
		contains(h, health, "address already in use")
		h.Must(rival.Close())
		h.Eventually(func() error {
			_, err := c.Query(lab.UDP, nameserver, apiName, dns.TypeA)
			return err
		})
	})
}

func TestDoctorFindsABlockedResolver(t *testing.T) {
	onOneBackend(t, lab.IPTablesNFT, func(h *lab.Host) {
		h.ServeDNS(upstreamAddress, outsideRecord)
		n := h.Network("apps", `"subnets": ["172.26.80.0/20"]`, servicesKey)
		h.StartAgent()
		c := n.Add(h.Container("web"))
		ufw := h.UFW()
		h.Sh(ufw + ` --force enable
			nft 'add table inet own; add chain inet own input { type filter hook input priority 0; policy drop; }
				add rule inet own input iifname lo accept; add rule inet own input ct state established accept'`)
		unanswered(h, nameserver, c.Netns)

		blocked := dnsFindings(h)
		blocked.has("error", "dns-blocked", "ufw", "53/udp")
		blocked.has("error", "dns-blocked", "ufw", "653/tcp")
		blocked.has("error", "dns-blocked", "inet own", "53/udp")
		for _, f := range blocked.Findings {
			h.Sh(strings.Replace(f.Fix, "ufw ", ufw+" ", 1))
		}
		resolves(h, c.Netns, nameserver, outsideName, outsideAddr)
		equal(h, "findings after the fixes", fmt.Sprint(dnsFindings(h).Findings), "[]")
	})
}
