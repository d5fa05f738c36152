package integration

import (
	"fmt"
	"io"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

type probed struct {
	ContainerID, Path, To, Result, Note, Finding string
	Port, Size                                   int
}

// probes checks the result of a path, followed by its finding if it has one.
func (d diagnosis) probes(id, path, to, want string) probed {
	d.h.T.Helper()
	for _, p := range d.Probes {
		if p.ContainerID == id && p.Path == path && p.To == to {
			equal(d.h, fmt.Sprintf("%s %s of %s (%s)", path, to, id, p.Note), strings.TrimSpace(p.Result+" "+p.Finding), want)
			return p
		}
	}
	d.h.T.Errorf("no probe %s %s of %s among %+v", path, to, id, d.Probes)
	return probed{}
}

func TestProbeOnHealthyHosts(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		apps := h.Network("apps", dualStack, `"ingress": "published"`, `"allowFrom": ["198.51.100.0/24"]`)
		web := apps.Add(h.Container("web", 8080))
		private, udp, quiet := h.Container("private"), h.Container("udp"), h.Container("quiet", 8085)
		private.Mappings, udp.Mappings = lab.Ports(localhost, 8081), lab.Ports("", 8082)[1:]
		apps.Add(private)
		apps.Add(udp)
		wholeStockChain(h, "stock").Add(h.Container("stock", 8083))
		ptp := `{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.6.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}`
		h.Network("ptp", delegates(ptp, `{"type": "portmap", "snat": false}`)).Add(h.Container("routed", 8084))
		sibling := h.Network("lan", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap)).Add(h.Container("sibling", 8086))
		lonely := h.Network("lonely", delegates(`{"type": "macvlan", `+strings.NewReplacer(".100", ".130", ".120", ".140").Replace(lanIPAM4)+`}`, portmap)).Add(h.Container("lonely"))

		quiet.StopServing()
		service := listenTCP(h, quiet, ":80")
		apps.Add(quiet)
		h.LAN.Sh(`nft 'table inet seen { chain in { type filter hook prerouting priority 0;
			meta l4proto tcp counter; icmp type echo-request counter; icmpv6 type echo-request counter; }; }'`)

		var d diagnosis
		readOnly(h, func() { d = examine(h, "--probe") })
		d.only("warning", "no-host-access")
		for _, want := range [][4]string{
			{"web", "host-address", lab.HostV4, "answered"}, {"web", "host-address", lab.HostV6, "answered"},
			{"web", "localhost", localhost, "answered"}, {"web", "localhost", "::1", "closed"},
			{"web", "container-address", web.IP(), "answered"}, {"web", "container-address", web.IP6(), "answered"},
			{"web", "gateway", "172.26.80.1", "answered"}, {"web", "gateway", "fd00:80::1", "answered"},
			{"private", "localhost", localhost, "answered"}, {"udp", "container-address", udp.IP6(), "answered"},
			{"stock", "localhost", localhost, "answered"}, {"stock", "gateway-full-size", "10.3.0.1", "answered"},
			{"routed", "host-address", lab.HostV4, "answered"}, {"routed", "localhost", localhost, "closed"},
			{"routed", "gateway-full-size", "10.6.0.1", "answered"},
			{"sibling", "localhost", localhost, "answered"}, {"sibling", "container-address", sibling.IP(), "answered"},
			{"sibling", "gateway", lab.RouterV4, "skipped"},
			{"lonely", "container-address", lonely.IP(), "closed"}, {"lonely", "gateway", lab.RouterV4, "skipped"},
		} {
			d.probes(want[0], want[1], want[2], want[3])
		}
		for _, gateway := range []string{"172.26.80.1", "fd00:80::1"} {
			equal(h, "size", d.probes("web", "gateway-full-size", gateway, "answered").Size, 1500)
		}
		equal(h, "counters at 0 on the LAN", strings.Count(h.LAN.Sh("nft list table inet seen"), "packets 0 "), 3)
		for range 5 { // by three paths in IPv4, and two in IPv6
			conn, err := service.Accept()
			h.Must(err)
			payload, err := io.ReadAll(conn)
			h.Must(err)
			equal(h, "payload", string(payload), "")
			h.Must(conn.Close())
		}

		table := squeezed(operate(h, "doctor", "--probe", "--port", "8080"))
		contains(h, table, "NETWORK JOB ALLOCATION PATH TO RESULT\napps - web host-address "+lab.HostV4+":8080 answered\n",
			"apps - web gateway-full-size fd00:80::1 (1500 bytes) answered\n", "[::1]:8080 closed: Linux does not route", "No problems")
		lacks(h, table, "sibling")
		equal(h, "probes that were not asked for", len(examine(h).Probes), 0)
	})
}

func TestProbeFindsWhatNoCheckKnows(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("apps", dualStack)
		deaf, narrow, rejecting := n.Add(h.Container("deaf", 8080)), n.Add(h.Container("narrow")), n.Add(h.Container("rejecting", 8081))
		idle := n.Add(h.Container("idle", 8082))
		filter := func(c *lab.Container, hook, rule string) {
			c.Sh("nft 'table inet own { chain c { type filter hook " + hook + " priority 0; " + rule + "; }; }'")
		}
		filter(deaf, "input", "tcp dport 80 drop")
		filter(narrow, "input", "meta length > 1400 drop")
		filter(rejecting, "input", "tcp dport 80 reject with tcp reset")
		idle.StopServing()
		healthy(h)

		d := examine(h, "--probe")
		f := d.has("error", "path-silent", "host-address "+lab.HostV4+":8080 of container deaf", "gateway-full-size fd00:80::1 of container narrow")
		equal(h, "silent paths", len(f.Details), 5+2+5)
		d.probes("deaf", "container-address", deaf.IP6(), "silent path-silent")
		d.probes("deaf", "gateway", "172.26.80.1", "answered")
		d.probes("narrow", "gateway", "172.26.80.1", "answered")
		d.probes("narrow", "gateway-full-size", "172.26.80.1", "silent path-silent")
		d.probes("rejecting", "localhost", localhost, "refused path-silent")
		d.probes("idle", "localhost", localhost, "refused no-listener")
		d.has("warning", "no-listener", "container idle")
		equal(h, "findings", len(d.Findings), 2)
		n.Del(narrow, rejecting, idle)
		deaf.Sh("nft flush ruleset")

		// Silence with a known cause is not reported twice, and a host may ignore pings.
		flush(h)
		h.Sh("iptables -A INPUT -p icmp --icmp-type echo-request -j DROP")
		h.Sh("nft 'table ip6 mine { chain in { type filter hook input priority 0; icmpv6 type echo-request drop; }; }'")
		d = examine(h, "--probe")
		d.only("error", "rules-missing")
		d.probes("deaf", "host-address", lab.HostV4, "refused rules-missing")
		contains(h, d.probes("deaf", "gateway", "172.26.80.1", "closed").Note, "filter/INPUT drops pings")
		contains(h, d.probes("deaf", "gateway-full-size", "fd00:80::1", "closed").Note, "table ip6 mine drops pings")
	})
}

// Another program's rule may lead a mapped port to some other machine.
func TestProbeStaysOnTheHost(t *testing.T) {
	onOneBackend(t, lab.IPTablesNFT, func(h *lab.Host) {
		h.Connect()
		h.Network("apps").Add(h.Container("web", 8080))
		const private = `{"type": "portmap", "capabilities": {"portMappings": true}, "conditionsV4": ["-i", "wg0"]}`
		stockNetwork(h, "stock", bridge("stock0", "10.3.0.0/24"), private).Add(h.Container("private", 8081))
		h.Sh("iptables -t nat -I OUTPUT -d " + lab.HostV4 + " -p tcp --dport 8080 -j DNAT --to " + lab.LANV4 + ":80")
		h.LAN.Sh("nft 'table inet seen { chain in { type filter hook prerouting priority 0; meta l4proto tcp counter; }; }'")
		d := examine(h, "--probe")
		d.only("error", "rules-shadowed", "nat/OUTPUT takes the host's own clients")
		d.probes("web", "host-address", lab.HostV4, "astray rules-shadowed")
		d.probes("web", "localhost", localhost, "answered")
		d.probes("private", "host-address", lab.HostV4, "closed")
		h.Sh(`iptables -t nat -D OUTPUT 1; nft 'table ip mine { chain out { type nat hook output priority -150;
			fib daddr type local tcp dport 8080 dnat to ` + lab.LANV4 + `:80; }; }'`)
		examine(h, "--probe").only("error", "rules-shadowed", "chain out of nftables table ip mine takes the host's own clients")
		contains(h, h.LAN.Sh("nft list table inet seen"), "packets 0 ")
	})
}
