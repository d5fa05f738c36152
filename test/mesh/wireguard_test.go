package mesh

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// These tests use wireguard-go, which runs on any kernel. TestVMWireGuard has the kernel's module.

const (
	wireguardKey = `"tunnel": "wireguard"`
	meshDir      = "/var/lib/nomad-bridge-cni/cluster/networks/mesh"
	privateKey   = meshDir + "/wireguard.key"
	// dynamicPort is in the range that Nomad hands out by default.
	dynamicPort = 25000
)

// startWireGuard runs wireguard-go on a node, and waits until it serves its link.
func (f *fixture) startWireGuard(n *site.Node) {
	f.T.Helper()
	f.Eventually(func() error {
		_, err := n.Try("! wg show nbw-mesh")
		return err
	})
	f.Start(n.Command("wireguard-go", "-f", "nbw-mesh"))
	f.Eventually(func() error {
		_, err := n.Try("wg show nbw-mesh")
		return err
	})
}

func (f *fixture) wireguardNode(name string, lan site.LAN, number int) *site.Node {
	f.T.Helper()
	n := f.node(name, lan, number)
	f.startWireGuard(n)
	return n
}

// secretTrio is trio on nodes that run wireguard-go, with containers whose answers a capture would notice.
func (f *fixture) secretTrio(keys ...string) *trio {
	f.T.Helper()
	t := &trio{fixture: f, network: f.Network(name, keys...)}
	t.a, t.b, t.c = f.wireguardNode("a", site.East, 1), f.wireguardNode("b", site.East, 2), f.wireguardNode("c", site.West, 3)
	site.Join(name, t.nodes()...)
	t.ca, t.cb, t.cc = t.addSecret(t.a, "a", 8080), t.addSecret(t.b, "b", 8080), t.addSecret(t.c, "c", 8080)
	return t
}

func (t *trio) addSecret(n *site.Node, id string, hostPorts ...int) *lab.Container {
	t.T.Helper()
	return t.add(n, site.Secret+id, "prod/web", hostPorts...)
}

// chatter keeps sending a secret to each target, over UDP from one port after another, until the test ends.
func (f *fixture) chatter(from *lab.Netns, targets ...string) {
	const pause, longest = 50 * time.Millisecond, 5 * time.Minute
	var sockets []net.PacketConn
	for range 100 {
		f.Must(from.Do(func() error {
			socket, err := new(net.ListenConfig).ListenPacket(f.T.Context(), "udp", ":0")
			sockets = append(sockets, socket)
			return err
		}))
	}
	var running sync.WaitGroup
	f.T.Cleanup(running.Wait)
	running.Go(func() {
		for round := 0; round < int(longest/pause) && f.T.Context().Err() == nil; round++ {
			for _, target := range targets {
				to, _ := net.ResolveUDPAddr("udp", target)
				_, _ = sockets[round/4%len(sockets)].WriteTo([]byte(site.Secret), to) // The way may be closed.
			}
			time.Sleep(pause)
		}
	})
}

func at(host string, port int) string { return net.JoinHostPort(host, fmt.Sprint(port)) }

// awaitPort waits until a client gets an answer over TCP, which sends nothing until the way is open.
func (f *fixture) awaitPort(from *lab.Netns, host string, port int, server string) {
	f.T.Helper()
	agent.Wait(f.Host, func() error {
		_, err := from.Glance(lab.TCP, host, port)
		return err
	})
	from.Reaches(host, port, server)
}

// awaitTunnels is awaitConnected without the large transfers.
func (f *fixture) awaitTunnels(from *lab.Container, others ...*lab.Container) {
	f.T.Helper()
	for _, to := range others {
		for _, addr := range site.AddrsOf(to) {
			f.awaitPort(from.Netns, addr, lab.Port, to.ID)
		}
	}
}

func (f *fixture) seesNothing(capture *site.Capture, when string) {
	f.T.Helper()
	if err := capture.Plain(); err != nil {
		f.T.Errorf("%s: %v", when, err)
	}
}

func TestWireGuardShowsNoPayload(t *testing.T) {
	lab.Parallel(t)
	for title, c := range map[string]struct {
		firewall lab.Firewall
		keys     []string
	}{
		"without a policy": {lab.IPTablesNFT, nil},
		"under a policy":   {lab.NFTables, []string{lab.PolicyKey, `"routed": true`}},
	} {
		t.Run(title, func(t *testing.T) {
			run(t, c.firewall, func(f *fixture) {
				f.WritePolicy(openPolicy)
				capture := f.Capture()
				n := f.secretTrio(append(c.keys, clusterKey(dualStack, wireguardKey))...)
				for _, peer := range []*site.Node{n.b, n.c} {
					f.chatter(n.ca.Netns, at(peer.V4(), 8080), at(peer.V6(), 8080), at(peer.V4(), 8081), at(peer.V4(), lab.Port))
				}
				f.chatter(n.ca.Netns, at(n.cb.IP(), lab.Port), at(n.cc.IP6(), lab.Port))
				f.chatter(n.a.Netns, at(n.cb.IP(), lab.Port))

				// The last two are Nomad's to hand out, and no container has them yet.
				f.awaitPort(n.a.Netns, n.b.V4(), 8080, n.cb.ID)
				f.chatter(n.a.Netns, at(n.b.V4(), 8080), at(n.b.V6(), 8080), at(n.b.V4(), dynamicPort), at(n.b.V6(), dynamicPort))

				everyWayIsEncrypted(n, capture)
				othersPortsStillAnswer(n)
				newPortsAreNotPlain(n, capture)
				laterVPNGetsNothing(n, capture)
				if slices.Contains(c.keys, lab.PolicyKey) {
					detourIsNoWayPastTheGuard(n)
				} else {
					joinIsNotPlain(n, capture)
				}
				harmsOpenNothing(n, capture)

				// The capture does see the answer to a client outside the cluster.
				f.Reaches(n.b.V4(), 8080, n.cb.ID)
				f.Eventually(func() error {
					if capture.Plain() == nil {
						return errors.New("the capture has missed a plain answer")
					}
					return nil
				})
			})
		})
	}
}

func everyWayIsEncrypted(n *trio, capture *site.Capture) {
	n.awaitConnected(n.ca, n.cb, n.cc)
	equal(n.T, "a container's MTU", strings.Fields(n.ca.Sh("ip -o link show eth0"))[4], "1420")
	other := n.a.Add(n.Network("plain"), n.a.Container(site.Secret+"other"))
	for peer, server := range map[*site.Node]*lab.Container{n.b: n.cb, n.c: n.cc} {
		for _, addr := range []string{peer.V4(), peer.V6()} {
			n.awaitPort(n.a.Netns, addr, 8080, server.ID)
			n.Must(n.ca.ReachAsItself(addr, 8080, server.ID))
			n.Must(n.ca.ReachAsItself(addr, lab.Port, peer.Name))
		}
		n.Must(n.a.ReachAsItself(peer.V4(), 8080, server.ID))
		n.a.Reaches(server.IP(), lab.Port, server.ID)
		n.a.Reaches(peer.V4(), lab.Port, peer.Name)
		other.Reaches(peer.V4(), 8080, server.ID)
	}
	server := n.c.Container(site.Secret + "large").As("prod/web")
	server.Mappings = []lab.Mapping{{HostPort: 8082, ContainerPort: 5001, Protocol: "tcp"}}
	n.c.Add(n.network, server)
	agent.Wait(n.Host, func() error { return n.a.Transfer(n.c.V4(), 8082, server.Netns, 5001) })
	n.Must(other.Transfer(n.c.V4(), 8082, server.Netns, 5001))
	n.seesNothing(capture, "while all is well")
}

// othersPortsStillAnswer tries what is no part of the network, but has a port in Nomad's range at one end.
func othersPortsStillAnswer(n *trio) {
	plain := n.Network("plain")
	server, client := n.c.Add(plain, n.c.Container("server", dynamicPort+1)), n.a.Add(plain, n.a.Container("client"))
	n.c.Serve(dynamicPort + 2)
	for _, addr := range []string{n.c.V4(), n.c.V6()} {
		n.Must(n.a.ReachAsItself(addr, dynamicPort+2, n.c.Name))
	}
	for _, from := range []*lab.Netns{n.a.Netns, client.Netns} {
		usual := from.Sh("cat /proc/sys/net/ipv4/ip_local_port_range")
		for _, sourcePorts := range []string{"30000 31000", usual} {
			from.Sh("echo '" + sourcePorts + "' >/proc/sys/net/ipv4/ip_local_port_range")
			from.Reaches(n.c.V4(), dynamicPort+1, server.ID)
			from.Reaches(n.c.V4(), dynamicPort+2, n.c.Name)
			from.Reaches(n.c.V4(), lab.Port, n.c.Name)
		}
	}
	contains(n.T, n.a.Sh("ip route get "+n.c.V4()+" ipproto tcp sport 30000 dport 4647"), "dev eth0")
	contains(n.T, n.a.Sh("ip route get "+n.c.V4()+" ipproto tcp sport 40000 dport 22"), "dev eth0")
}

// newPortsAreNotPlain maps ports while the client's node can hear of none.
func newPortsAreNotPlain(n *trio, capture *site.Capture) {
	n.a.KillAgent()
	late := n.addSecret(n.b, "late", 8081, dynamicPort)
	n.ca.Reaches(n.b.V4(), 8081, late.ID)
	n.a.Reaches(n.b.V4(), dynamicPort, late.ID)
	if _, err := n.a.Glance(lab.TCP, n.b.V4(), 8081); err == nil {
		n.T.Error("a host has got through to a port that it cannot know to encrypt")
	}
	n.a.StartAgent()
	n.awaitPort(n.a.Netns, n.b.V4(), 8081, late.ID)

	// While the job restarts, the other host answers with errors that quote the datagrams.
	n.chatter(n.a.Netns, at(n.b.V4(), 8081))
	n.b.Del(n.network, late)
	n.b.KillAgent()
	n.b.Sh("nft flush ruleset")
	_, _ = n.a.Glance(lab.UDP, n.b.V4(), 8081) // Only the capture counts.
	n.b.StartAgent()
	n.awaitPort(n.a.Netns, n.b.V4(), 8080, n.cb.ID)
	again := n.addSecret(n.b, "again", 8081)
	n.a.Reaches(n.b.V4(), 8081, again.ID)
	n.seesNothing(capture, "with ports that come and go")
}

// laterVPNGetsNothing adds rules as wg-quick does. Having no priority, its routing rules come before all others.
func laterVPNGetsNothing(n *trio, capture *site.Capture) {
	const ours = "{ ip rule; ip -6 rule; } | grep 'proto 110' | sort"
	const rules = `for ip in "ip -4" "ip -6"; do
		$ip rule $verb not fwmark 51820 table 51820; $ip rule $verb table main suppress_prefixlength 0
		done`
	before := n.a.Sh(ours)
	n.a.Sh("verb=add; " + rules)
	for _, addr := range []string{n.b.V4(), n.b.V6()} {
		n.awaitPort(n.a.Netns, addr, 8080, n.cb.ID)
		n.awaitPort(n.ca.Netns, addr, lab.Port, n.b.Name)
	}
	n.b.Sh("nft 'table ip vpn { chain marks { type filter hook prerouting priority -150; meta l4proto udp meta mark set ct mark; }; }'")
	n.a.Reaches(n.b.V4(), 8080, n.cb.ID)
	n.a.Sh("verb=del; " + rules)
	agent.Wait(n.Host, func() error {
		if now := n.a.Sh(ours); now != before {
			return fmt.Errorf("the routing rules are\n%sand were\n%s", now, before)
		}
		return nil
	})
	n.seesNothing(capture, "beside a VPN")
}

// joinIsNotPlain has a new node talk to one that has not heard of it. It goes on talking until the test ends.
func joinIsNotPlain(n *trio, capture *site.Capture) {
	n.a.KillAgent()
	newcomer := n.wireguardNode("d", site.West, 4)
	newcomer.StartAgent()
	site.Converge(name, newcomer, n.b)
	first := n.addSecret(newcomer, "d")
	n.chatter(first.Netns, at(n.a.V4(), 8080), at(n.ca.IP(), lab.Port))
	n.chatter(newcomer.Netns, at(n.a.V4(), 8080), at(n.a.V6(), 8080))
	n.chatter(n.ca.Netns, at(first.IP(), lab.Port))
	_, _ = first.Glance(lab.UDP, n.a.V4(), 8080) // Only the capture counts.
	n.a.StartAgent()
	n.awaitTunnels(n.ca, first)
	n.awaitPort(newcomer.Netns, n.a.V4(), 8080, n.ca.ID)
	n.seesNothing(capture, "while a node joins")
}

// detourIsNoWayPastTheGuard leaves a node the table that marks packets for the tunnel, and not the policy's.
func detourIsNoWayPastTheGuard(n *trio) {
	n.a.KillAgent()
	n.a.Sh("nft delete $(nft list tables inet | grep nomad_cni_policy)")
	n.ca.Misses(n.c.V4(), dynamicPort+2)
	n.a.StartAgent()
	n.awaitPort(n.ca.Netns, n.c.V4(), dynamicPort+2, n.c.Name)
}

// harmsOpenNothing leaves each harm in place for a while, with no agent to mend it.
func harmsOpenNothing(n *trio, capture *site.Capture) {
	n.a.KillAgent()
	for _, harm := range []string{
		"nft flush ruleset",
		"ip -4 rule flush protocol 110; ip -6 rule flush protocol 110",
		"ip route flush table all proto 110",
		"nft flush ruleset; ip link set nbw-mesh down",
		"cp " + meshDir + "/peers.json /run; rm " + meshDir + "/peers.json",
		"nft flush ruleset; ip link del nbw-mesh",
	} {
		n.a.Sh(harm)
		if strings.Contains(harm, "peers.json") {
			_, _ = n.a.TryRun(site.Plugin, "repair") // It takes the peers away.
		}
		_, _ = n.a.Glance(lab.TCP, n.b.V4(), 8080) // Only the capture counts.
		_, _ = n.ca.Glance(lab.TCP, n.b.V4(), 8080)
		n.seesNothing(capture, "after "+harm)

		n.a.Sh("[ ! -e /run/peers.json ] || mv /run/peers.json " + meshDir)
		if strings.HasSuffix(harm, "del nbw-mesh") {
			n.startWireGuard(n.a)
		}
		n.a.Run(site.Plugin, "repair")
		n.awaitTunnels(n.ca, n.cb, n.cc)
		n.awaitPort(n.a.Netns, n.b.V4(), 8080, n.cb.ID)
	}
	n.seesNothing(capture, "during the repairs")

	// The forger's packets are the only ones that come in plain, and they have no secret.
	forger := n.node("forger", site.East, 8)
	source := strings.TrimSuffix(n.b.Gateways(name)[0], "1") + "200"
	forger.Sh(fmt.Sprintf("ip addr add %s/32 dev lo; ip route add %s via %s", source, n.ca.IP(), n.a.V4()))
	n.a.Sh("for f in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 >$f; done; nft delete table inet nomad_cni_cluster_mesh")
	equal(n.T, "a plain packet from the range gets in", n.arrives(forger.Netns, source, n.ca), false)
}

func TestWireGuardKeysAndPeers(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.secretTrio(clusterKey(site.Range4, wireguardKey))
		f.awaitTunnels(n.ca, n.cb, n.cc)
		contains(t, n.a.Run(site.Agent, "nodes"), "wireguard")
		equal(t, "the key's mode", n.a.Sh("stat -c %a "+privateKey+" | tr -d '\n'"), "600")
		if report := n.a.Doctor(); report.Find("no-handshake") != nil {
			t.Errorf("doctor on a sound node: %+v", report.Findings)
		}
		peersOfB := func() string { return n.b.Sh("wg show nbw-mesh peers | sort") }
		peers, first := peersOfB(), strings.TrimSpace(n.a.Sh("cat "+privateKey))

		// The key outlasts a reboot, after which neither the agent nor the servers are needed.
		n.a.KillAgent()
		n.a.Reboot()
		f.startWireGuard(n.a)
		n.ca = n.addSecret(n.a, "rebooted")
		f.awaitTunnels(n.ca, n.cb, n.cc)

		// A link that is lost is taken up again as soon as its program is back.
		n.a.ConfigureNomad("client {}")
		n.a.StartAgent()
		n.a.Sh("ip link del nbw-mesh")
		if _, err := f.Try("ip link add probe type wireguard; ip link del probe"); err != nil {
			n.a.KillAgent()
			n.a.StartAgent()
			n.a.AwaitProblem(name, "host", "lacks the module wireguard", "wireguard-go nbw-mesh")
			f.startWireGuard(n.a)
		}
		f.awaitTunnels(n.ca, n.cb, n.cc)
		equal(t, "the peers of another node", peersOfB(), peers)

		// Nomad's range is read again when it hands out a port beyond the known one.
		n.a.ConfigureNomad("client { max_dynamic_port = 32500 }")
		f.awaitPort(n.c.Netns, n.a.V4(), 32100, n.addSecret(n.a, "beyond", 32100).ID)
		contains(t, n.c.Sh("ip rule"), "dport 20000-32500")

		n.a.Sh("ip rule del priority 111")
		f.awaitPort(n.ca.Netns, n.b.V4(), lab.Port, n.b.Name)

		// A key that is lost is replaced everywhere, and a stray peer goes.
		n.b.Sh("wg set nbw-mesh peer $(wg genkey | wg pubkey) allowed-ips 10.79.0.0/24")
		n.a.Sh("rm " + privateKey)
		agent.Wait(f.Host, func() error {
			if now := peersOfB(); now == peers || len(now) != len(peers) {
				return fmt.Errorf("b has the peers\n%swhere it had\n%s", now, peers)
			}
			return nil
		})
		f.awaitTunnels(n.ca, n.cb, n.cc)
		told := n.a.AgentLog() + n.a.Run(site.Agent, "nodes", "--json", "a", "--network", name)
		if second := strings.TrimSpace(n.a.Sh("cat " + privateKey)); strings.Contains(told, first) || strings.Contains(told, second) {
			t.Error("a private key has been printed")
		}

		f.Sh("nft delete table inet no_icmp; iptables -A FORWARD -p udp --dport 15820 -j DROP")
		n.c.Sh("wg set nbw-mesh private-key /dev/null peer $(wg show nbw-mesh peers | head -1) remove")
		n.c.Run(site.Plugin, "repair")
		report := n.c.Doctor("--probe")
		for _, code := range []string{"no-handshake", "peer-silent"} {
			if finding := report.Find(code); finding == nil || !strings.Contains(finding.Cause+finding.Fix, "UDP port 15820") {
				t.Errorf("doctor has no %s that names the port: %+v", code, report.Findings)
			}
		}

		n.b.Del(n.network, n.cb)
		n.b.KillAgent()
		n.b.Run(site.Plugin, "reset")
		left := n.b.Sh("ip route show table all proto 110; (ip rule; ip -6 rule) | grep 'proto 110' || true; wg show nbw-mesh peers")
		equal(t, "what reset has left", left+n.b.Sh("wg show nbw-mesh private-key"), "(none)\n")
		if _, err := os.Stat(n.b.Path(privateKey)); err == nil {
			t.Error("reset has left the private key")
		}
	})
}

// Two nodes are behind one NAT, which translates their ports too.
func TestWireGuardBehindNAT(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		f.Sh(`nft -f - <<-END
			table ip nat_of_west {
				chain out { type nat hook postrouting priority 100; iifname west oifname east masquerade random; }
				chain in { type filter hook forward priority 0; iifname east oifname west ct state new drop; }
			}
			END`)
		capture := f.Capture()
		n := &trio{fixture: f, network: f.Network(name, clusterKey(site.Range4, wireguardKey))}
		n.a, n.b, n.c = f.wireguardNode("a", site.East, 1), f.wireguardNode("b", site.West, 2), f.wireguardNode("c", site.West, 3)
		site.Join(name, n.nodes()...)
		n.ca, n.cb, n.cc = n.addSecret(n.a, "a", 8080), n.addSecret(n.b, "b", 8080), n.addSecret(n.c, "c", 8080)
		f.awaitConnected(n.ca, n.cb, n.cc) // The node outside begins, so only keep-alives can have opened the way.
		f.awaitPort(n.b.Netns, n.a.V4(), 8080, n.ca.ID)
		f.awaitPort(n.a.Netns, n.c.V4(), 8080, n.cc.ID)

		endpoints := n.a.Sh("wg show nbw-mesh endpoints | sort")
		equal(t, "the endpoints at the NAT's address", strings.Count(endpoints, site.East.V4(site.Router)+":"), 2)
		n.a.Run(site.Plugin, "repair")
		equal(t, "the endpoints after a comparison", n.a.Sh("wg show nbw-mesh endpoints | sort"), endpoints)

		// Those behind the NAT follow a node that moves, which cannot reach them first.
		n.a.Move(site.East, 11)
		agent.Wait(f.Host, func() error { return n.cb.Reach(n.ca.IP(), lab.Port, n.ca.ID) })
		f.seesNothing(capture, "behind NAT")
	})
}

// The NAT cannot see into the tunnel, and its address must answer all the same.
func TestWireGuardBehindOneToOneNAT(t *testing.T) {
	const inside, outside = "172.31.0.5", "203.0.113.5"
	run(t, lab.NFTables, func(f *fixture) {
		capture := f.Capture()
		n := &trio{fixture: f, network: f.Network(name, clusterKey(site.Range4, wireguardKey, `"address": "advertise"`))}
		n.a, n.b = f.wireguardNode("a", site.East, 1), f.wireguardNode("b", site.West, 2)
		f.Sh(fmt.Sprintf(`ip addr add 172.31.0.1/24 dev west; iptables -t raw -A PREROUTING -i east -d %[1]s -j DROP
			iptables -t nat -A PREROUTING -d %[2]s -j DNAT --to %[1]s
			iptables -t nat -A POSTROUTING -s %[1]s -j SNAT --to %[2]s`, inside, outside))
		n.b.Sh("ip -4 addr flush dev eth0; ip addr add " + inside + "/24 dev eth0; ip route add default via 172.31.0.1")
		n.b.ConfigureNomad(`advertise { http = "` + outside + `:4646" }`)
		site.Join(name, n.a, n.b)
		n.ca, n.cb = n.addSecret(n.a, "a", 8080), n.addSecret(n.b, "b", 8080)

		f.awaitPort(n.a.Netns, outside, 8080, n.cb.ID)
		f.awaitPort(n.b.Netns, n.a.V4(), 8080, n.ca.ID)
		f.Must(n.ca.ReachAsItself(outside, 8080, n.cb.ID))
		f.Must(n.ca.ReachAsItself(outside, lab.Port, n.b.Name))
		f.Must(n.cb.ReachAsItself(n.a.V4(), lab.Port, n.a.Name))
		n.a.Add(f.Network("plain"), n.a.Container("other")).Reaches(outside, 8080, n.cb.ID)

		f.chatter(n.a.Netns, at(outside, 8080))
		f.chatter(n.ca.Netns, at(outside, 8080))
		n.a.KillAgent()
		n.a.Sh("nft flush ruleset")
		_, _ = n.a.Glance(lab.TCP, outside, 8080) // Only the capture counts.
		f.seesNothing(capture, "behind NAT")
	})
}

func TestSwitchingToWireGuardAndBack(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		capture := f.Capture()
		n := f.secretTrio(clusterKey(dualStack))
		f.awaitTunnels(n.ca, n.cb, n.cc)
		before := overlayOf(n.a)
		open, err := n.ca.Dial(lab.UDP, n.cc.IP(), lab.Port, time.Second)
		f.Must(err)
		defer open.Close()
		ask := func(tunnel string, nodes ...*site.Node) {
			n.network = f.Network(name, clusterKey(dualStack, tunnel))
			for _, node := range nodes {
				node.ReloadAgent()
			}
		}
		awaitLink := func(link string) {
			agent.Wait(f.Host, func() error {
				for _, node := range n.nodes() {
					if routes := node.Routes(); !strings.Contains(routes, link) {
						return fmt.Errorf("%s has the routes:\n%s", node.Name, routes)
					}
				}
				return nil
			})
		}

		// The key is known before the tunnel is in force.
		ask(wireguardKey, n.a)
		agent.Wait(f.Host, func() error {
			_, err := n.b.Try("grep -q publicKey " + meshDir + "/peers.json")
			return err
		})
		f.awaitTunnels(n.ca, n.cb, n.cc)

		// The containers still have the MTU of VXLAN, which is too large now, and a new one has WireGuard's.
		ask(wireguardKey, n.b, n.c)
		awaitLink("nbw-mesh")
		f.awaitTunnels(n.ca, n.cb, n.cc)
		_ = capture.Plain()
		later := n.addSecret(n.c, "later")
		f.awaitConnected(n.ca, n.cb, n.cc, later)
		f.awaitPort(n.a.Netns, n.c.V4(), 8080, n.cc.ID)
		_, err = lab.Exchange(open, 3*time.Second)
		f.Must(err)
		f.seesNothing(capture, "after the switch")
		equal(t, "the VXLAN links", n.a.Sh("ip link show type vxlan"), "")

		ask(`"tunnel": "auto"`, n.nodes()...)
		awaitLink("nbv-mesh")
		f.awaitConnected(n.ca, n.cb, n.cc, later)
		agent.Wait(f.Host, func() error {
			return lab.Snapshot(strings.Split(before, "\n")).Diff(strings.Split(overlayOf(n.a), "\n"))
		})
		equal(t, "the peers of the unused link", n.a.Sh("wg show nbw-mesh peers"), "")
	})
}
