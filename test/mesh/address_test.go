package mesh

import (
	"fmt"
	"strings"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// awaitAddrs waits until the servers have these addresses for a node.
func (f *fixture) awaitAddrs(n *site.Node, want ...string) {
	f.T.Helper()
	agent.Wait(f.Host, func() error {
		var got string
		for _, listed := range n.Nodes()[0].Nodes {
			if listed.Self {
				got = fmt.Sprint(listed.Addrs)
			}
		}
		if got != fmt.Sprint(want) {
			return fmt.Errorf("%s publishes %s, not %s", n.Name, got, want)
		}
		return nil
	})
}

// plug gives a node another link, whose other end is the router's NODE-LINK.
func (f *fixture) plug(n *site.Node, link string, mtu int) {
	f.T.Helper()
	f.Sh(fmt.Sprintf("ip link add name %[1]s-%[2]s mtu %[3]d up type veth peer name %[2]s mtu %[3]d netns %[1]s", n.Name, link, mtu))
	n.Sh("ip link set " + link + " up")
}

func (f *fixture) findsNothing(n *site.Node) {
	f.T.Helper()
	if report := n.Doctor(); len(report.Findings) > 0 {
		f.T.Errorf("doctor on %s: %+v", n.Name, report.Findings)
	}
}

func TestNodeKeepsItsLinkAndAddress(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.trio(clusterKey(dualStack))
		own4, own6, router := n.a.V4()+"/24", n.a.V6()+"/64", site.East.V4(site.Router)

		// A modem takes the default route. Strict rp_filter then drops what comes from beyond the router.
		f.plug(n.a, "wwan0", 1500)
		n.a.Sh(`ip addr add 192.168.225.20/24 dev wwan0; ip route add default via ` + router + ` metric 100
			ip route replace default via 192.168.225.1`)
		n.a.StopAgent()
		n.a.StartAgent()
		f.PrivateEtc()
		f.pasteFix(n.a, n.a.Doctor(), "route-wrong", "rp_filter")
		f.awaitConnected(n.ca, n.cb, n.cc)
		f.awaitAddrs(n.a, own4, own6)

		n.a.Sh("ip route del default metric 100")
		finding := n.a.Doctor().Find("route-wrong")
		if finding == nil {
			t.Fatal("doctor does not see that the tunnel has no route")
		}
		contains(t, finding.Cause+finding.Fix, "keeps to eth0", "out of wwan0", "cluster.interface")

		// The node must leave its link, and comes back to it.
		f.Sh("ip addr add 192.168.225.1/24 dev a-wwan0")
		n.a.Sh("ip addr flush dev eth0 scope global")
		f.awaitAddrs(n.a, "192.168.225.20/24")
		n.a.Sh("ip addr add " + own4 + " dev eth0; ip addr add " + own6 + " dev eth0 nodad; ip route replace default via " + router)
		f.awaitAddrs(n.a, own4, own6)

		// Floating addresses stand in for the lease, and then one of the node's own is deprecated.
		floating4, floating6, next6 := site.East.V4(99)+"/32", site.East.V6(99)+"/128", site.East.V6(11)+"/64"
		n.a.Sh("ip addr add " + floating4 + " dev eth0; ip addr add " + floating6 + " dev eth0 nodad; ip addr del " + own4 + " dev eth0")
		n.a.Sh("ip route replace default via " + router + " dev eth0 onlink")
		f.awaitAddrs(n.a, floating4, own6)
		n.a.Sh("ip addr add " + own4 + " dev eth0; ip addr add " + next6 + " dev eth0 nodad; ip addr change " + own6 + " dev eth0 preferred_lft 0")
		f.awaitAddrs(n.a, own4, next6)
		f.awaitConnected(n.ca, n.cb, n.cc)
	})
}

func TestNomadsLinkIsTheDefault(t *testing.T) {
	run(t, lab.IPTablesNFT, func(f *fixture) {
		const template = `client { network_interface = "{{ GetAllInterfaces | include \"network\" \"172.20.0.0/24\" | attr \"name\" }}" }`
		network := f.Network(name, clusterKey(site.Range4))
		f.Sh("ip link add private up type bridge")
		node := func(name string, number int, hcl string) *site.Node {
			n := f.node(name, site.East, number)
			f.plug(n, "eth1", 1500)
			f.Sh("ip link set dev " + name + "-eth1 master private")
			n.Sh(fmt.Sprintf("ip addr add 172.20.0.%d/24 dev eth1", number))
			n.ConfigureNomad(hcl)
			return n
		}
		a, b := node("a", 1, `client { network_interface = "eth1" }`), node("b", 2, template)

		// A node of the last release stays on the default route's link, and a new one follows it there.
		a.InstallRelease()
		site.Join(name, a)
		a.Upgrade()
		b.StartAgent()
		site.Converge(name, a, b)
		f.awaitAddrs(a, a.V4()+"/24")
		f.awaitAddrs(b, b.V4()+"/24")
		f.Must(site.Connected(a.Add(network, a.Container("ca")), b.Add(network, b.Container("cb"))))
		if finding := a.Doctor().Find("cluster-problem"); finding == nil || !strings.Contains(finding.Cause, "network_interface is eth1") {
			t.Errorf("doctor does not warn of the link: %+v", finding)
		}

		// A new network takes Nomad's link, and waits for it.
		fresh := f.Network("fresh", clusterKey(`{"subnet": "10.128.0.0/16", "nodePrefix": 24}`))
		a.Sh("ip addr flush dev eth1")
		a.ReloadAgent()
		b.ReloadAgent()
		a.AwaitProblem("fresh", "host", "network_interface is eth1")
		a.Sh("ip addr add 172.20.0.1/24 dev eth1")
		site.Converge("fresh", a, b)
		contains(t, a.Routes(), b.Subnets("fresh")[0].String()+" via 172.20.0.2 dev eth1")
		f.Must(site.Connected(a.Add(fresh, a.Container("fa")), b.Add(fresh, b.Container("fb"))))
	})
}

// The node's only address is on lo, and its two uplinks have none.
func TestAddressOnLoopback(t *testing.T) {
	run(t, lab.IPTablesNFT, func(f *fixture) {
		const own = "203.0.113.1"
		network := f.Network(name, clusterKey(dualStack))
		a, b := f.node("a", site.East, 1), f.node("b", site.West, 2)
		f.plug(a, "up0", 1500)
		f.plug(a, "up1", 1400)
		f.Sh(`for link in a-up0 a-up1; do ip addr add fe80::1/64 dev $link nodad; done
			ip route add ` + own + ` nexthop via inet6 fe80::2 dev a-up0 nexthop via inet6 fe80::2 dev a-up1`)
		a.Sh(`ip addr flush dev eth0 scope global; ip addr add ` + own + `/32 dev lo
			for link in up0 up1; do ip addr add fe80::2/64 dev $link nodad; done
			ip route replace default src ` + own + ` nexthop via inet6 fe80::1 dev up0 nexthop via inet6 fe80::1 dev up1
			echo 0 >/proc/sys/net/ipv4/conf/all/rp_filter`)
		site.Join(name, a, b)
		ca, cb := a.Add(network, a.Container("ca")), b.Add(network, b.Container("cb"))
		contains(t, ca.Sh("ip link show eth0"), " mtu 1350 ")
		f.Must(site.Connected(ca, cb))
		f.findsNothing(a)

		// The tunnel is closed on a link that leads to no peer.
		f.Sh("ip route replace " + own + " dev east; ip neigh replace " + own + " dev east lladdr " + a.Sh("cat /sys/class/net/eth0/address"))
		equal(t, "a packet on another link gets in", f.arrives(cb.Netns, "", ca), false)

		// It follows the routes without the agent.
		a.KillAgent()
		f.plug(a, "up2", 1500)
		f.Sh("ip addr add fe80::1/64 dev a-up2 nodad; ip route replace " + own + " via inet6 fe80::2 dev a-up2")
		a.Sh("ip addr add fe80::2/64 dev up2 nodad; ip route replace default src " + own + " via inet6 fe80::1 dev up2")
		f.awaitConnected(ca, cb)
	})
}

func TestNodeBehindNAT(t *testing.T) {
	const (
		inside, outside = "172.31.0.5", "203.0.113.5"
		policy          = `{"version": 1, "rules": [
			{"select": {"namespace": "prod", "job": "db"}, "ingress": [{"from": [{"namespace": "prod"}]}]},
			{"select": {"namespace": "ci"}, "egress": [{"to": [{"cidr": "0.0.0.0/0"}]}]},
			{"select": {"namespace": "ops"}, "egress": [{"to": [{"host": true}]}]}]}`
	)
	lab.Parallel(t)
	for _, firewall := range []lab.Firewall{lab.IPTablesNFT, lab.NFTables} {
		t.Run(firewall.Backend(), func(t *testing.T) {
			run(t, firewall, func(f *fixture) {
				f.put(policyVariable, map[string]string{"policy": policy})
				f.Network(name, clusterKey(site.Range4, sharedByVar), ownFileKey)
				a, hidden := f.node("a", site.East, 1), f.node("hidden", site.West, 2)
				f.Sh(fmt.Sprintf(`ip addr add 172.31.0.1/24 dev west; iptables -t raw -A PREROUTING -i east -d %[1]s -j DROP
					iptables -t nat -A PREROUTING -d %[2]s -j DNAT --to %[1]s
					iptables -t nat -A POSTROUTING -s %[1]s -j SNAT --to %[2]s`, inside, outside))
				hidden.Sh("ip -4 addr flush dev eth0; ip addr add " + inside + "/24 dev eth0; ip route add default via 172.31.0.1")
				hidden.ConfigureNomad(`advertise { http = "` + outside + `:4646" }`)
				site.Join(name, a, hidden)
				if firewall == lab.NFTables {
					f.probes(a, "hidden", "peer-silent", "NAT translates their addresses", "cluster.address")
				} else {
					f.probes(hidden, "a", "peer-silent", "Nomad advertises "+outside, `set cluster.address to "advertise"`)
				}

				network := f.Network(name, clusterKey(site.Range4, sharedByVar, `"address": "advertise"`), ownFileKey)
				a.ReloadAgent()
				hidden.ReloadAgent()
				f.awaitAddrs(hidden, outside+"/32")
				f.awaitAddrs(a, a.V4()+"/24")
				db := hidden.Add(network, hidden.Container("db", 5432).As("prod/db"))
				for _, n := range []*site.Node{a, hidden} {
					add := func(id, job string) *lab.Container { return n.Add(network, n.Container(id+n.Name).As(job)) }
					api, build, ops := add("api", "prod/api"), add("build", "ci/build"), add("ops", "ops/shell")
					f.awaitConnected(api, db)
					f.Eventually(func() error { return api.Reach(outside, 5432, db.ID) })
					ops.Reaches(outside, lab.Port, hidden.Name)
					ops.Misses(outside, 5432)
					build.Misses(outside, lab.Port)
				}
				contains(t, hidden.Run(site.Plugin, "repair", "--dry-run"), "Nothing to mend")
			})
		})
	}
}

// The VPN's table has a default route, and exempts only the subnets that the host has addresses in.
func TestBesideAnExitNode(t *testing.T) {
	run(t, lab.NFTables, func(f *fixture) {
		n := f.trio(clusterKey(dualStack))
		const ours = "{ ip rule; ip -6 rule; } | grep 'proto 110' || true"
		equal(t, "our routing rules without a VPN", n.a.Sh(ours), "")
		f.plug(n.a, "vpn0", 1280)
		n.a.Sh(`echo 2 >/proc/sys/net/ipv4/conf/all/rp_filter; ip route add throw ` + site.East.V4(0) + `/24 table 52
			for ip in "ip -4" "ip -6"; do $ip route add default dev vpn0 table 52; $ip rule add pref 5270 lookup 52; done`)
		f.awaitConnected(n.ca, n.cb, n.cc)

		// Our rule must not get around the operator's drop.
		n.a.Sh("ip -6 rule del pref 5270; ip rule add pref 6000 to " + n.cb.IP() + " prohibit")
		f.Eventually(func() error {
			_, err := n.a.Try(`[ -z "$(` + ours + `)" ]`)
			return err
		})
	})
}
