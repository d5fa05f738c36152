package integration

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// waysIn are the ways in which a dual-stack bridge network gets its default settings.
var waysIn = map[string]func(h *lab.Host) *lab.Network{
	"delegates": func(h *lab.Host) *lab.Network { return h.Network("apps", dualStack) },
	"builtin":   func(h *lab.Host) *lab.Network { return h.Network("apps", dualStack, builtin) },
	"drop-in": func(h *lab.Host) *lab.Network {
		installDropIn(h)
		return nomadOn(h, "172.26.64.0/20", "fd00:80::/64")
	},
}

// eachWayIn runs body for each of those, on both backends. The host has a LAN.
func eachWayIn(t *testing.T, body func(h *lab.Host, network func() *lab.Network)) {
	t.Helper()
	lab.Parallel(t)
	for name, network := range waysIn {
		t.Run(name, func(t *testing.T) {
			lab.Both(t, func(h *lab.Host) {
				h.Connect()
				body(h, func() *lab.Network { return network(h) })
			})
		})
	}
}

// nomadOn is Nomad's built-in conflist with these subnets.
func nomadOn(h *lab.Host, v4, v6 string) *lab.Network {
	n := h.Conflist(strings.NewReplacer(
		`[[{"subnet": "172.26.64.0/20"}]]`, fmt.Sprintf(`[[{"subnet": %q}], [{"subnet": %q}]]`, v4, v6),
		`[{"dst": "0.0.0.0/0"}]`, `[{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]`).Replace(nomadBridge))
	h.Must(os.Remove(n.File)) // Nomad has it built in
	return n
}

// nomadAccepts writes the rule that Nomad keeps in its admin chain.
func nomadAccepts(h *lab.Host, program, subnet string) {
	h.Sh(fmt.Sprintf("%[1]s -N NOMAD-ADMIN || :; %[1]s -A NOMAD-ADMIN -o nomad -d %[2]s -j ACCEPT", program, subnet))
}

// routeFromLAN is all that a neighbour must do to address containers.
func routeFromLAN(h *lab.Host) {
	h.LAN.Sh("ip route add 172.16.0.0/12 via " + lab.HostV4 + "; ip route add 10.0.0.0/8 via " + lab.HostV4 + "; ip route add fd00::/16 via " + lab.HostV6)
}

// all runs checks side by side, since each closed path takes its time to stay silent.
func all(h *lab.Host, checks ...func() error) {
	h.T.Helper()
	errs := make([]error, len(checks))
	together(h, len(checks), func(i int) error {
		errs[i] = checks[i]()
		return nil
	})
	if err := errors.Join(errs...); err != nil {
		h.T.Error(err)
	}
}

func reach(from *lab.Netns, host string, port int, server string) func() error {
	return func() error { return from.Reach(host, port, server) }
}

func miss(from *lab.Netns, host string, port int) func() error {
	return func() error { return from.Miss(host, port) }
}

// The reachability table has the default list, on a host that drops forwarded packets.
func TestMasqueradedNetworksAreClosedOnAnOpenHost(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		routeFromLAN(h)
		h.Sh("ip link add own0 up type bridge; ip addr add 10.5.0.1/24 dev own0")
		noGateway := strings.Replace(bridge("own0", "10.5.0.0/24"), `"isGateway": true, `, "", 1)
		noGateway = strings.Replace(noGateway, `{"dst": "0.0.0.0/0"}`, `{"dst": "0.0.0.0/0", "gw": "10.5.0.1"}`, 1)
		neighbour := h.Network("other", `"bridge": "other0"`, `"subnets": ["10.9.0.0/24"]`).Add(h.Container("neighbour"))
		var checks []func() error
		for i, list := range []string{
			delegates(bridge("br1", "10.1.0.0/24"), portmap),
			delegates(bridge("br2", "10.2.0.0/24"), `{"type": "firewall", "backend": "iptables", "ingressPolicy": "same-bridge"}`, portmap),
			delegates(`{"type": "ptp", "ipMasq": true, "ipam": {"type": "host-local", "subnet": "10.3.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}`, portmap),
			delegates(noGateway, `{"type": "firewall"}`, portmap),
		} {
			c := h.Network(fmt.Sprint("net", i), list).Add(h.Container(fmt.Sprint("web", i), 8080+i))
			checks = append(checks, reach(h.LAN, lab.HostV4, 8080+i, c.Name), reach(h.Netns, c.IP(), lab.Port, c.Name),
				reach(c.Netns, lab.FarV4, lab.Port, "far"), miss(h.LAN, c.IP(), lab.Port), miss(neighbour.Netns, c.IP(), lab.Port))
		}
		all(h, checks...)
	})
}

func TestPTPNeighboursAreKnownByAddressAndLink(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		routeFromLAN(h)
		h.Sh("echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter")
		n := h.Network("apps", delegates(`{"type": "ptp", "ipMasq": true, "ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}],
			"ranges": [[{"subnet": "10.1.0.0/30"}, {"subnet": "10.2.0.0/24"}]]}}`))
		first, second := n.Add(h.Container("first")), n.Add(h.Container("second"))
		equal(h, "addresses", first.IP()+" "+second.IP(), "10.1.0.2 10.2.0.2")

		// The LAN poses as a neighbour. No reply could reach it, so the container's counters tell.
		received := func() string { return second.Sh("grep ^Udp: /proc/net/snmp") }
		before := received()
		h.LAN.Sh("ip addr add 10.2.0.77/32 dev lo; ip route add 10.2.0.2 via " + lab.HostV4 + " src 10.2.0.77")
		h.LAN.Misses(second.IP(), lab.Port)
		equal(h, "UDP counters", received(), before)

		all(h, reach(first.Netns, second.IP(), lab.Port, "second"), reach(second.Netns, first.IP(), lab.Port, "first"))
		equal(h, "a neighbour's datagram is counted", received() != before, true)
	})
}

func TestThePolicyDecidesBetweenItsNetworks(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		routeFromLAN(h)
		h.Sh("iptables -P FORWARD DROP")
		h.WritePolicy(`{"version": 1, "isolateNamespaces": true}`)
		const second = `"bridge": "br1", "subnets": ["10.1.0.0/24"]`
		api := h.Network("apps", lab.PolicyKey).Add(h.Container("api").As("prod/api"))
		n := h.Network("second", lab.PolicyKey, second)
		web, test := n.Add(h.Container("web").As("prod/web")), n.Add(h.Container("test").As("dev/test"))
		all(h, reach(web.Netns, api.IP(), lab.Port, "api"), miss(test.Netns, api.IP(), lab.Port), miss(h.LAN, api.IP(), lab.Port))

		h.Network("second", second)
		operate(h, "policy", "apply")
		all(h, miss(web.Netns, api.IP(), lab.Port), miss(api.Netns, web.IP(), lab.Port))
	})
}

func TestEachFamilyHasItsOwnDefaultIngress(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		routeFromLAN(h)
		c := h.Network("apps", dualStack, `"masquerade": {"ipv6": false}`).Add(h.Container("web"))
		all(h, miss(h.LAN, c.IP(), lab.Port), reach(h.LAN, c.IP6(), lab.Port, "web"))
	})
}

func TestNoMasqueradeOpensNoMoreThanItsDefault(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		routeFromLAN(h)
		keys := []string{`"noMasquerade": ` + theLAN, `"allowFrom": ["198.51.100.0/24"]`}
		c := h.Network("apps", keys...).Add(h.Container("web", 8080))
		all(h, reach(h.LAN, c.IP(), lab.Port, "web"), miss(h.LAN, lab.HostV4, 8080), reach(h.Far, lab.HostV4, 8080, "web"))

		h.Network("apps", append(keys, `"ingress": "published"`)...).Add(h.Container("second"))
		h.LAN.Misses(c.IP(), lab.Port)
	})
}

func TestAContainerKeepsTheDefaultIngressOfItsMasquerading(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.Sh("iptables -P FORWARD DROP")
		routeFromLAN(h)
		routed := h.Network("apps", `"masquerade": false`).Add(h.Container("routed"))
		n := h.Network("apps")
		private := n.Add(h.Container("private"))
		all(h, reach(h.LAN, routed.IP(), lab.Port, "routed"), miss(h.LAN, private.IP(), lab.Port), reach(routed.Netns, private.IP(), lab.Port, "private"))

		// The only masqueraded container loses its record.
		h.Sh("rm " + recordPath(private))
		operate(h, "repair")
		h.LAN.Misses(private.IP(), lab.Port)
		n.Check(private)

		later := h.Network("apps", `"masquerade": false`).Add(h.Container("later"))
		all(h, reach(h.LAN, later.IP(), lab.Port, "later"), miss(h.LAN, private.IP(), lab.Port))
	})
}

func TestDropInClosesOnlyNomadsDefaultSubnet(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		routeFromLAN(h)
		installDropIn(h)
		nomadAccepts(h, "iptables", "172.26.64.0/20")
		n := nomadOn(h, "172.26.64.0/20", "fd00:80::/64")
		c := n.Add(h.Container("web", 8080))
		all(h, miss(h.LAN, c.IP(), lab.Port), reach(h.LAN, c.IP6(), lab.Port, "web"), reach(h.LAN, lab.HostV4, 8080, "web"))

		dropInSettings(h, `"ingress": "open"`)
		second := n.Add(h.Container("second"))
		h.LAN.Reaches(c.IP(), lab.Port, "web")
		n.Del(c, second)

		dropInSettings(h)
		h.Sh("iptables -P FORWARD DROP")
		c = nomadOn(h, "10.7.0.0/24", "fd00:80::/64").Add(c)
		h.LAN.Reaches(c.IP(), lab.Port, "web")
	})
}

func TestAJobTakesNoPortOfTheHosts(t *testing.T) {
	eachWayIn(t, func(h *lab.Host, network func() *lab.Network) {
		h.Serve(22)
		n, c := network(), h.Container("web", 8080, 22)
		clean := h.Baseline(n)
		h.Refused(n.TryAdd(c), codePortTaken, "22/tcp is in use by the host's socket", "sport = :22")
		h.Unchanged(clean)
		all(h, reach(h.LAN, lab.HostV4, 22, "host"), reach(h.LAN, lab.HostV6, 22, "host"), miss(h.LAN, lab.HostV4, 8080))

		for family, address := range map[string]string{"udp6": "[::]:2222", "tcp4": lab.HostV4 + ":2222"} {
			socket := hostSocket(h, family, address)
			c.Mappings = lab.Ports("", 2222)
			h.Refused(n.TryAdd(c), codePortTaken, address)
			h.Must(socket.Close())
		}

		// Between containers the newest still wins.
		n.Add(c)
		answers(h, 2222, n.Add(h.Container("newer", 2222)))
	})
}

// serveLoopback answers as "host" at one address alone.
func serveLoopback(h *lab.Host, address string) {
	stream, packets := hostSocket(h, "tcp", address).(net.Listener), hostSocket(h, "udp", address).(net.PacketConn)
	reply := []byte("host ::\n")
	go func() {
		for conn, err := stream.Accept(); err == nil; conn, err = stream.Accept() {
			_, _ = conn.Write(reply)
			_ = conn.Close()
		}
	}()
	go func() {
		for {
			_, client, err := packets.ReadFrom(make([]byte, 1))
			if err != nil {
				return
			}
			_, _ = packets.WriteTo(reply, client)
		}
	}()
}

func TestALoopbackListenerKeepsItsAddress(t *testing.T) {
	eachWayIn(t, func(h *lab.Host, network func() *lab.Network) {
		const stub = "127.0.0.53"
		for _, address := range []string{stub + ":53", localhost + ":8080", "[::1]:8080"} {
			serveLoopback(h, address)
		}
		shared := func(server string) {
			h.T.Helper()
			all(h, reach(h.Netns, stub, 53, "host"), reach(h.Netns, localhost, 8080, "host"), reach(h.Netns, "::1", 8080, "host"),
				reach(h.Netns, localhost, 53, server), reach(h.Netns, lab.HostV4, 8080, server),
				reach(h.LAN, lab.HostV4, 53, server), reach(h.LAN, lab.HostV6, 8080, server))
		}
		n := network()
		clean := h.Baseline(n)
		c := n.Add(h.Container("dns", 53, 8080))
		shared("dns")
		healthy(h)
		operate(h, "doctor", "--probe")

		newer := n.Add(h.Container("newer", 53, 8080))
		shared("newer")
		n.Del(newer)
		h.Sh("nft flush ruleset")
		operate(h, "repair")
		shared("dns")

		h.Sh("rm " + recordPath(c))
		operate(h, "repair")
		shared("dns")
		n.Check(c)
		shared("dns")
		n.Del(c)
		h.Unchanged(clean)

		// A listener that comes after the job is spared by the job's replacement.
		c.Mappings = lab.Ports("", 5353)
		n.Add(c)
		serveLoopback(h, stub+":5353")
		examine(h).only("warning", "port-contested", "nomad alloc stop dns")
		n.Del(c)
		n.Add(c)
		h.Reaches(stub, 5353, "host")
		n.Del(c)

		c.Mappings = lab.Ports(stub, 53)
		h.Refused(n.TryAdd(c), codePortTaken, stub+":53")
	})
}

func TestAClientOfIPv6LocalhostIsRefusedAtOnce(t *testing.T) {
	eachWayIn(t, func(h *lab.Host, network func() *lab.Network) {
		n := network()
		n.Add(h.Container("older", 8080))
		n.Add(h.Container("web", 8080)) // its rules move to the top
		if _, err := h.Ask(lab.TCP, "::1", 8080); !errors.Is(err, syscall.ECONNREFUSED) {
			h.T.Errorf("got %v, want a refusal", err)
		}
		h.Reaches(lab.HostV6, 8080, "web")
	})
}
