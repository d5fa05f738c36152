package cluster

import (
	"fmt"
	"strings"
	"testing"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// patient gives a busy test machine the time to answer.
const patient = `"probeTime": "100ms"`

func TestLANIsAsked(t *testing.T) {
	onPair(t, func(p pair) { usersKeepTheirAddresses(p, "macvlan") }, probesTeachNothing, unusualMasters)
}

func TestVMLANIsAskedUnderIPvlan(t *testing.T) {
	if !agent.Isolate(t) {
		return
	}
	s := newSite(t)
	s.NeedLink("ipvlan")
	usersKeepTheirAddresses(s.pair(), "ipvlan")
}

// squat gives addresses to a namespace on a machine, without a lease.
func squat(m *agent.Machine, kind, name string, host int) {
	m.Sh(fmt.Sprintf(`ip netns add %[1]s
		ip link add link eth0 name child netns %[1]s type %[2]s
		ip -n %[1]s addr add 192.0.2.%[3]d/24 dev child
		ip -n %[1]s addr add 2001:db8:1::%[3]d/64 dev child nodad
		ip -n %[1]s link set child up`, name, map[string]string{"macvlan": "macvlan mode bridge", "ipvlan": "ipvlan mode l2"}[kind], host))
}

// refusalsNameTheUser needs a network with little time, on which a refusal does not wait for the user to leave.
// On a slow machine that time may run out first.
func refusalsNameTheUser(p pair, n *lab.Network) {
	for addr, user := range map[string]string{
		"192.0.2.100": "a neighbour on eth0", "2001:db8:1::100": "a neighbour on eth0",
		"192.0.2.101": "a container on this host", "2001:db8:1::102": "this host's link lo",
	} {
		p.Eventually(func() error {
			_, err := p.try("ADD", call{on: p.a, network: n, id: "fixed", args: "IP=" + addr})
			if err == nil {
				p.T.Fatalf("%s was handed out", addr)
			}
			if !strings.Contains(err.Error(), addr+" is in use by "+user) {
				return err
			}
			return nil
		})
	}
}

func usersKeepTheirAddresses(p pair, kind string) {
	network := func(name string, keys ...string) *lab.Network {
		entry := strings.Replace(macvlan(append(keys, patient)...), `"macvlan", "mode": "bridge"`, `"`+kind+`"`, 1)
		return p.Conflist(fmt.Sprintf(`{"cniVersion": "1.1.0", "name": %q, "plugins": [%s]}`, name, entry))
	}
	n := network("asked", dualStack, `"timeout": "30s"`)
	squat(p.b, kind, "far", 100)
	squat(p.a, kind, "near", 101)
	p.a.Sh("ip addr add 192.0.2.102/32 dev lo; ip addr add 2001:db8:1::102/128 dev lo")
	first := call{on: p.a, network: n, container: p.container("first")}
	equal(p.site, "the first addresses that nobody has", p.add(first), "192.0.2.103,2001:db8:1::103")
	p.Reaches("192.0.2.103", lab.Port, "first")
	equal(p.site, "leases", len(p.leases(p.a, n)), 2)
	p.must("DEL", first)

	if kind == "macvlan" { // ipvlan runs on an emulated processor, for which a second is too short.
		refusalsNameTheUser(p, network("asked", dualStack, `"timeout": "1s"`))
	}
	p.refused(call{on: p.a, network: network("crowded", ranges4(102)), id: "extra"}, codeNoAddress, "is in use by", "ipam.probeTime")

	p.b.Sh("ip -n far link del child")
	p.a.Sh("ip -n near link del child; ip addr flush dev lo scope global")
	heir := call{on: p.a, network: n, id: "heir", args: "IP=192.0.2.100,2001:db8:1::101"}
	equal(p.site, "addresses whose users have left", p.add(heir), "192.0.2.100,2001:db8:1::101")
}

func probesTeachNothing(p pair) {
	p.Sh("ip neigh flush dev lan")
	// A container that is still checking its own address must not take a probe for a rival.
	p.Sh(`echo 1 >/proc/sys/net/ipv6/conf/lan/accept_dad; echo 600 >/proc/sys/net/ipv6/conf/lan/dad_transmits
		ip addr add 2001:db8:1::100/64 dev lan; echo 1 >/proc/sys/net/ipv4/conf/lan/arp_accept`)
	equal(p.site, "addresses", p.add(call{on: p.a, network: p.stock("quiet", dualStack, patient), id: "c"}), "192.0.2.100,2001:db8:1::100")
	equal(p.site, "what the neighbour has learnt", p.Sh("ip neigh show 192.0.2.100; ip neigh show 2001:db8:1::100"), "")
	equal(p.site, "addresses that it has given up", p.Sh("ip addr show dev lan dadfailed"), "")
	p.Sh("ip addr del 2001:db8:1::100/64 dev lan")
}

func unusualMasters(p pair) {
	p.Sh("ip link add second up master lan type veth peer name bare netns node-a")
	p.Sh("ip addr add 192.0.2.100/24 dev lan; ip addr add 2001:db8:1::100/64 dev lan nodad")
	add := func(name, master string, keys ...string) string {
		n := p.stock(name, append([]string{dualStack, patient}, keys...)...)
		return p.add(call{on: p.a, network: n, id: "c", keys: map[string]string{"master": `"` + master + `"`}})
	}
	const unasked = "192.0.2.100,2001:db8:1::100"
	equal(p.site, "with no master", add("absent", "missing"), unasked)
	equal(p.site, "with the master down", add("down", "bare"), unasked)
	p.a.Sh("echo 1 >/proc/sys/net/ipv6/conf/bare/disable_ipv6; ip link set bare up")
	p.Eventually(func() error { _, err := p.Try("bridge link show dev second | grep -q forwarding"); return err })
	equal(p.site, "with a master that has no address", add("bare", "bare"), "192.0.2.101,2001:db8:1::101")
	equal(p.site, "with no time to ask", add("off", "bare", `"probeTime": "0s"`), unasked)
	p.refused(call{on: p.a, network: p.stock("slow", dualStack, `"probeTime": "10"`), id: "c"}, codeConfig, "ipam.probeTime")
}
