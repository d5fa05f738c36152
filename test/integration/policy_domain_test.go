package integration

import (
	"fmt"
	"math/rand/v2"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
)

// egressOf is a policy with one rule for each pair of a job in prod and its egress entries.
func egressOf(jobsAndEntries ...string) string {
	var rules []string
	for pair := range slices.Chunk(jobsAndEntries, 2) {
		rules = append(rules, fmt.Sprintf(`{"name": %[1]q, "select": {"namespace": "prod", "job": %[1]q}, "egress": [%s]}`, pair[0], pair[1]))
	}
	return `{"version": 1, "rules": [` + "\n" + strings.Join(rules, ",\n") + `]}`
}

func toDomain(domain string) string { return `{"to": [{"domain": "` + domain + `"}]}` }

// namedElements returns what nft lists of the sets for domains.
func namedElements(h *lab.Host) string {
	sets := regexp.MustCompile(`(?s)set named_.*?\n\t}`).FindAllString(h.Sh("nft list ruleset inet"), -1)
	return strings.Join(sets, "\n")
}

// secondsLeft returns for how long the kernel keeps the element of an address.
func secondsLeft(h *lab.Host, addr string) int {
	h.T.Helper()
	found := regexp.MustCompile(regexp.QuoteMeta(addr) + ` [^,}]*expires (\d+)s`).FindStringSubmatch(h.Sh("nft -T list ruleset inet"))
	if found == nil {
		h.T.Fatalf("no element has %s:\n%s", addr, namedElements(h))
	}
	seconds, err := strconv.Atoi(found[1])
	h.Must(err)
	return seconds
}

// linkToSite returns both ends of a TCP connection to a far site.
func linkToSite(h *lab.Host, client *lab.Container, addr string) (near, far net.Conn) {
	h.T.Helper()
	const port = 8443
	listener := listenTCP(h, &lab.Container{Netns: h.Far}, fmt.Sprint(":", port))
	defer listener.Close()
	return linkTo(h, client, addr, port, listener)
}

// linkTo returns both ends of a TCP connection that leads to a listener.
func linkTo(h *lab.Host, client *lab.Container, addr string, port int, listener net.Listener) (near, far net.Conn) {
	h.T.Helper()
	near, err := client.Dial(lab.TCP, addr, port, 10*time.Second)
	h.Must(err)
	far, err = listener.Accept()
	h.Must(err)
	return near, far
}

func TestPolicyDomains(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		lab.UnderInit()
		upstream := serveSites(h, 4)
		const linkLocal = "169.254.7.7"
		h.LAN.Sh("ip addr add " + linkLocal + "/32 dev eth0")
		h.Serve(lab.Port)
		const listed = `{"to": [{"domain": "*.example.com"}, {"domain": "Example.org."}], "ports": ["80", "8443/tcp"]}`
		const hostsDNS = `{"to": [{"host": true}], "ports": ["53"]}`
		h.WritePolicy(egressOf("api", listed, "tools", hostsDNS))
		// Each backend gets another driver. The pool has room for five.
		n := h.Network("apps", lab.PolicyKey, farUpstream, lab.DebugKeys,
			fmt.Sprintf(`"builtin": %t, "subnets": ["10.1.0.0/29", "fd00:1::/125"]`, h.Firewall == lab.NFTables))
		agent := h.StartAgent()
		start := func(name, job string, hostPorts ...int) *lab.Container {
			return n.Add(h.Container(name, hostPorts...).As("prod/" + job))
		}
		api, twin, tools, free := start("api", "api"), start("twin", "api"), start("tools", "tools"), start("free", "free", 8080)
		upstream.Set(slices.Concat(
			addressRecords("www.example.com", 5, farSite(0)...),
			[]string{"cdn.example.com. 5 IN CNAME edge.example.net."},
			addressRecords("edge.example.net", 86400, farSite(1)...),
			addressRecords("example.org", 5, farSite(2)...),
			addressRecords("example.com", 5, farSite(3)...),
			addressRecords("inside.example.com", 5, free.IP(), free.IP6(), lab.HostV4, lab.HostV6, "10.1.0.1", linkLocal),
		)...)
		p := &paths{h: h}

		// A lookup opens its addresses at once, to that container, at the entry's ports.
		p.site(false, api, 0).try()
		for number, name := range []string{"www.example.com", "CDN.example.com", "example.org"} {
			equal(h, "the addresses of "+name, lookUp(h, api, name), strings.Join(farSite(number), " "))
			p.site(true, api, number).try()
		}
		lookUp(h, api, "inside.example.com")
		mayNotLookUp(h, api, lab.UDP, "example.com")
		mayNotLookUp(h, api, lab.TCP, "edge.example.net")
		lacks(h, " "+strings.Join(upstream.Asked(), " "), " example.com.", " edge.example.net.")
		lookUp(h, tools, "example.com")
		lookUp(h, free, "example.com")
		p.site(false, twin, 0).site(false, api, 3).site(false, tools, 3).site(true, free, 3).closed(api.Netns, farSite(0)[0], otherPort).
			closed(api.Netns, free.IP(), lab.Port).closed(api.Netns, free.IP6(), lab.Port).closed(api.Netns, "10.1.0.1", lab.Port).
			closed(api.Netns, lab.HostV4, lab.Port).closed(api.Netns, lab.HostV6, lab.Port).closed(api.Netns, lab.HostV4, 8080).
			closed(api.Netns, linkLocal, lab.Port).open(free.Netns, linkLocal, lab.Port, "lan").try()
		if short, long := secondsLeft(h, farSite(0)[1]), secondsLeft(h, farSite(1)[0]); short < 3600 || short > 7200 || long < 86400 {
			h.T.Errorf("TTLs of 5 s and of a day have left %d s and %d s", short, long)
		}

		explain := func(from, to, port string) string { return operate(h, "policy", "explain", from, to, port) }
		contains(h, explain("prod/api", "new.example.com", "80/tcp"), "allowed: prod/api/main to new.example.com, 80/tcp", `listed by rule "api" (line 2)`)
		contains(h, explain("prod/api", "example.com", "80/tcp"), "denied: ", "neither the name nor the host's port 53", "no such name")
		contains(h, explain("prod/api", farSite(1)[1], "80/tcp"), "allowed: ", "given this address for cdn.example.com")
		contains(h, explain("twin", farSite(1)[0], "80/tcp"), "denied: ", "not been given this address")
		contains(h, explain("prod/api", linkLocal, "80/tcp"), "denied: ", "inside.example.com resolves to it, but")
		contains(h, explain("prod/api", "10.1.0.1", "53/udp"), "allowed: ", "may always ask")
		tryOperate(h, "policy", "explain", "prod/api", "example.com:80", "80").exits(2, "more than a name")
		contains(h, squeezed(operate(h, "policy", "drops")), "www.example.com at "+farSite(0)[0]+" 81/tcp", "example.com at "+farSite(3)[0],
			"prod/api/main at "+api.IP()+" edge.example.net lookup - ", "enforce egress: neither the name")
		contains(h, operate(h, "policy", "graph", "--format", "dot"), `[label="*.example.com"]`, `[label="example.org"]`)
		equal(h, "what repair would do", operate(h, "repair", "--dry-run"), "Nothing to mend.\n")

		// An edit, and a flush, keep what is still listed, with no new lookup.
		keptNear, keptFar := linkToSite(h, api, farSite(0)[0])
		lostNear, lostFar := linkToSite(h, api, farSite(2)[1])
		h.Write("/run/lab/draft.json", egressOf("api", toDomain("*.example.com"), "tools", hostsDNS+", "+toDomain("example.com")), 0o644)
		contains(h, squeezed(operate(h, "policy", "apply", "--dry-run", "--file", "/run/lab/draft.json")),
			"loses prod/api/main example.org ", "gains prod/tools/main example.com any port")
		stop := api.Stream(farSite(0)[0], "far")
		applyPolicy(h, h.Sh("cat /run/lab/draft.json"))
		stop()
		equal(h, "the connection to a name that is no longer listed", passes(lostFar, lostNear, false) || passes(lostNear, lostFar, false), false)
		p.site(true, api, 1).site(false, api, 2).site(true, tools, 3).try()
		query, err := api.Dial(lab.UDP, "10.1.0.1", 53, time.Second)
		h.Must(err)
		_, _, err = (&dns.Client{Timeout: 10 * time.Second}).ExchangeWithConn(new(dns.Msg).SetQuestion("www.example.com.", dns.TypeA), &dns.Conn{Conn: query})
		h.Must(err)
		n.Del(twin)
		start("filler", "free")
		start("other-filler", "free")
		agent.Kill()
		saved := h.Sh("nft list ruleset inet")
		h.Sh("nft flush ruleset")
		h.Write("/run/lab/saved.nft", saved+"\n", 0o600)
		h.Sh("nft --check -f /run/lab/saved.nft") // A host that could not load it would boot with no firewall.
		operate(h, "repair")
		equal(h, "the connection to a name that is still listed", passes(keptNear, keptFar, true) && passes(keptFar, keptNear, true), true)
		p.site(true, api, 0).site(true, api, 1).site(false, api, 2).try()

		// With the agent gone, no other program on its port gets a limited job's queries.
		h.Serve(53)
		h.Serve(653) // Connections for 53/tcp are sent there.
		p.closed(api.Netns, "10.1.0.1", 53).try()
		_, err = tools.Ask(lab.UDP, "10.1.0.1", 53)
		h.Must(err)
		_, err = lab.Exchange(query, 300*time.Millisecond)
		equal(h, "an answer on a flow that began with the resolver", err == nil, false)
		h.StopServing()
		h.StartAgent()

		// The next owner of an address inherits nothing, and nothing is left of the last.
		n.Del(api)
		lacks(h, namedElements(h), farSite(0)[0], farSite(1)[1])
		heir := start("heir", "api")
		equal(h, "the heir's address", heir.IP(), api.IP())
		p.site(false, heir, 0).try()
		equal(h, "the files of lookups", len(strings.Fields(h.Sh("ls "+lab.StateDir+"/lookups"))), 2)
	})
}

func TestPolicyDomainsInAuditModeAndAtTheirLimit(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		lab.UnderInit()
		upstream := serveSites(h, 2)
		enforced := egressOf("api", toDomain("*.example.com"))
		h.WritePolicy(strings.Replace(enforced, `"name"`, `"mode": "audit", "name"`, 1))
		n := h.Network("apps", lab.PolicyKey, farUpstream, lab.DebugKeys, delegates(ptpLink, portmap))
		h.StartAgent()
		api := n.Add(h.Container("api").As("prod/api"))
		const floods, perFlood = 50, 50
		records := slices.Concat(addressRecords("www.example.com", 5, farSite(0)...), addressRecords("example.org", 5, farSite(1)...))
		for i := range floods {
			var addrs []string
			for j := range perFlood {
				addrs = append(addrs, fmt.Sprintf("198.18.%d.%d", i, j))
			}
			records = append(records, addressRecords(fmt.Sprint("n", i, ".example.com"), 86400, addrs...)...)
		}
		upstream.Set(records...)
		p := &paths{h: h}

		lookUp(h, api, "www.example.com")
		lookUp(h, api, "example.org")
		p.site(true, api, 0).site(true, api, 1).try()
		drops := squeezed(operate(h, "policy", "drops"))
		contains(h, drops, "example.org at "+farSite(1)[0], " example.org lookup - ", "audit egress: neither the name")
		lacks(h, drops, "www.example.com", " 53/")

		applyPolicy(h, enforced)
		mayNotLookUp(h, api, lab.UDP, "example.org")
		near, far := linkToSite(h, api, farSite(0)[0])
		h.TakesFastPath("an ADD after many lookups", func() {
			for i := range floods {
				reply, err := api.Query(lab.TCP, api.Result.DNS.Nameservers[0], fmt.Sprint("n", i, ".example.com"), dns.TypeA)
				h.Must(err)
				equal(h, "addresses in a long answer", len(reply.Answer), perFlood)
			}
			n.Add(h.Container("second").As("prod/api"))
		})
		elements := namedElements(h)
		if count := strings.Count(elements, "198.18."); count < 1000 || count > 2000 || !strings.Contains(elements, fmt.Sprintf("198.18.%d.0 ", floods-1)) {
			h.T.Errorf("%d addresses are open, and the newest should be among them", count)
		}
		applyPolicy(h, egressOf("api", toDomain("*.example.com")+", "+toDomain("example.net")))
		equal(h, "a connection after a flood of lookups and a review", passes(near, far, true), true)

		// Lost files let no other name out, and the next lookup has the agent write down all that it knows.
		h.Sh("cd " + lab.StateDir + "; flock host.lock rm -rf attachments policies lookups digest")
		mayNotLookUp(h, api, lab.UDP, "example.org")
		operate(h, "repair")
		mayNotLookUp(h, api, lab.UDP, "example.org")
		_, err := api.Query(lab.TCP, api.Result.DNS.Nameservers[0], "n0.example.com", dns.TypeA)
		h.Must(err)
		applyPolicy(h, enforced)
		equal(h, "a connection after the loss and a review", passes(near, far, true), true)

		// A network whose containers ask another nameserver.
		h.Network("plain", lab.PolicyKey, `"subnets": ["10.2.0.0/24"]`).Add(h.Container("other").As("prod/api"))
		const warning = `a "domain" allows nothing on network plain`
		contains(h, operate(h, "policy", "check", lab.PolicyFile), lab.PolicyFile+":2:", warning, `add "services": {}`)
		contains(h, tryOperate(h, "policy", "apply").stderr, warning)
	})
}

// Each container looks up some names in each round, and keeps those answers under the later policies.
func TestPolicyOracleWithDomains(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		lab.UnderInit()
		seed := *soakSeed + uint64(len(h.Firewall))
		h.T.Logf("seed %d", seed)
		random := rand.New(rand.NewPCG(seed, seed))
		// The last two share a site with another.
		all := []string{"example.com", "a.example.com", "b.a.example.com", "badexample.com", "example.org", "www.example.org", "example.net"}
		const sites = 5
		var records []string
		for i, name := range all {
			records = append(records, addressRecords(name, 5, farSite(i%sites)...)...)
		}
		serveSites(h, sites).Set(records...)
		h.WritePolicy(`{"version": 1, "unidentified": "allow"}`)
		networks := []*lab.Network{
			h.Network("apps", lab.PolicyKey, farUpstream, `"builtin": true, "subnets": ["10.1.0.0/28", "fd00:1::/124"]`),
			h.Network("routed", lab.PolicyKey, farUpstream, delegates(ptpLink, portmap)),
		}
		h.StartAgent()
		var tenants []*tenant
		for i := range 4 {
			c := &tenant{h.Container(fmt.Sprint("c", i)), oracle.RandomContainer(random), networks[i%2]}
			c.Args = c.identity.Args()
			c.network.Add(c.Container)
			tenants = append(tenants, c)
		}

		// given has the names by which each container knows each site.
		given := map[*tenant][sites][]string{}
		var byName int
		for round := 0; round < *policyRounds && !h.T.Failed(); round++ {
			policy := oracle.RandomDomainPolicy(random, 6, "example.com", "*.example.com", "*.a.example.com", "*.COM", "*.example.org", "example.net")
			applyPolicy(h, policy.String())
			var checks []oracle.Check
			for _, c := range tenants {
				for _, i := range random.Perm(len(all))[:4] {
					if !policy.MayLookUp(c.identity, all[i]) {
						mayNotLookUp(h, c.Container, lab.UDP, all[i])
						continue
					}
					lookUp(h, c.Container, all[i])
					known := given[c]
					known[i%sites] = append(known[i%sites], all[i])
					given[c] = known
				}
				for number := range sites {
					for _, addr := range farSite(number) {
						check := oracle.Check{
							From: c.Netns, Client: c.ID, Host: addr, Server: "far", Ends: fmt.Sprint(c.identity, given[c]),
							Protocol: oracle.OneOf(random, lab.TCP, lab.UDP), Port: oracle.OneOf(random, lab.Port, otherPort),
						}
						opens := func(name string) bool {
							return policy.Allows(c.identity, oracle.End{Addr: addr, Domain: name}, check.Protocol, check.Port)
						}
						check.Open = opens("")
						if !check.Open && slices.ContainsFunc(given[c][number], opens) {
							check.Open = true
							byName++
						}
						checks = append(checks, check)
					}
				}
			}
			_, err := oracle.RunAll(checks)
			for range 4 {
				check := oracle.OneOf(random, checks...)
				verdict := map[bool]string{true: "allowed: ", false: "denied: "}[check.Open]
				contains(h, operate(h, "policy", "explain", check.Client, check.Host, fmt.Sprint(check.Port, "/", check.Protocol)), verdict)
			}
			if err != nil || h.T.Failed() {
				h.T.Errorf("round %d, under %s: %v", round, policy, err)
			}
		}
		if h.T.Logf("%d paths were open only by a name", byName); byName == 0 {
			h.T.Error("the policies do not test domains")
		}
	})
}
