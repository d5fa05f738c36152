package integration

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// innerNetwork gives the host a network behind the link of that name, and a machine on it. With
// a kind, the link is of that kind and the machine is plugged into it. The LAN has routes there.
func innerNetwork(h *lab.Host, link, kind string, number int) (machine *lab.Netns, v4, v6 string) {
	machine = h.NewNetns(link)
	machine.Serve(lab.Port)
	machine.Sysctl("net/ipv6/conf/default/accept_dad", "0")
	h.Sysctl("net/ipv6/conf/default/accept_dad", "0")
	plug := "ip link add LINK up type veth peer name eth0 netns LINK"
	if kind != "" {
		plug = "ip link add LINK up type " + kind + "; ip link add portN up master LINK type veth peer name eth0 netns LINK"
	}
	h.Sh(strings.NewReplacer("LINK", link, "N", strconv.Itoa(number)).Replace(plug + `
		ip addr add 10.N.0.1/24 dev LINK; ip addr add fd00:N::1/64 dev LINK nodad
		ip -n LINK addr add 10.N.0.2/24 dev eth0; ip -n LINK addr add fd00:N::2/64 dev eth0 nodad; ip -n LINK link set eth0 up
		ip -n LINK route add default via 10.N.0.1; ip -n LINK route add default via fd00:N::1`))
	v4, v6 = fmt.Sprintf("10.%d.0.2", number), fmt.Sprintf("fd00:%d::2", number)
	h.Eventually(func() error { _, err := h.Glance(lab.UDP, v6, lab.Port); return err })
	return machine, v4, v6
}

func TestTheHostDoesNotBecomeARouter(t *testing.T) {
	eachWayIn(t, func(h *lab.Host, network func() *lab.Network) {
		routeFromLAN(h)
		db, db4, db6 := innerNetwork(h, "db0", "", 51)
		_, vm4, _ := innerNetwork(h, "vmbr0", "bridge", 52)
		apart := func() {
			h.T.Helper()
			all(h, miss(h.LAN, db4, lab.Port), miss(h.LAN, db6, lab.Port), miss(h.LAN, vm4, lab.Port),
				miss(db, lab.LANV4, lab.Port), miss(db, lab.LANV6, lab.Port), miss(db, vm4, lab.Port))
		}
		n := network()
		c := n.Add(h.Container("web", 8080))
		apart()
		all(h, reach(c.Netns, db4, lab.Port, "db0"), reach(c.Netns, db6, lab.Port, "db0"), reach(db, lab.HostV4, 8080, "web"))

		// A VPN, Docker or libvirt starts.
		vpn, vpn4, vpn6 := innerNetwork(h, "vpn0", "", 53)
		guest, _, _ := innerNetwork(h, "guests0", "bridge", 54)
		later := func() {
			h.T.Helper()
			all(h, reach(vpn, db4, lab.Port, "db0"), reach(h.LAN, vpn4, lab.Port, "vpn0"), reach(h.LAN, vpn6, lab.Port, "vpn0"),
				reach(guest, lab.LANV4, lab.Port, "lan"))
		}
		later()

		for _, harm := range []string{"nft flush ruleset", "sysctl -w net.ipv4.ip_forward=0", "rm " + lab.StateDir + "/transit.json"} {
			h.Sh(harm)
			n.Check(c)
			apart()
		}
		later()
		healthy(h)
		n.Del(c)
		apart()

		operate(h, "repair", "--allow-transit")
		n.Add(c)
		all(h, reach(h.LAN, db4, lab.Port, "db0"), reach(h.LAN, db6, lab.Port, "db0"))
	})
}

func TestWhatTheHostForwardedBeforeStillPasses(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		routeFromLAN(h)
		a, _, a6 := innerNetwork(h, "a0", "", 51)
		_, b4, _ := innerNetwork(h, "b0", "", 52)
		_, docker4, _ := innerNetwork(h, "docker0", "bridge", 53)
		h.Sh("sysctl -w net.ipv4.conf.a0.forwarding=1 net.ipv4.conf.b0.forwarding=1 net.ipv6.conf.all.forwarding=1")

		// Two machines on one bridge, whose frames br_netfilter shows to the forward hook.
		left, _, _ := innerNetwork(h, "lan0", "bridge", 54)
		right := h.NewNetns("right")
		right.Serve(lab.Port)
		h.Sh(`ip link set lan0 type bridge nf_call_iptables 1; ip link add right0 up master lan0 type veth peer name eth0 netns right
			ip -n right addr add 10.54.0.3/24 dev eth0; ip -n right link set eth0 up`)

		// The operator's bridge has containers too.
		c := h.Network("apps", delegates(bridge("lan0", "10.54.0.0/24"), portmap))
		web := h.Container("web", 8080)
		web.Args = [][2]string{{"IgnoreUnknown", "1"}, {"IP", "10.54.0.9"}}
		c.Add(web)
		all(h, reach(a, b4, lab.Port, "b0"), reach(h.LAN, a6, lab.Port, "a0"), reach(h.LAN, docker4, lab.Port, "docker0"),
			reach(left, "10.54.0.3", lab.Port, "right"), reach(h.LAN, lab.HostV4, 8080, "web"), miss(h.LAN, b4, lab.Port))
	})
}

// A container's veth is on no bridge while it is made or destroyed, and with ptp never.
func TestAContainersLinkIsNotOneOfTheHostsNetworks(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		const ofCNI, ofDocker, ofBandwidth = "vethe6c314f7", "veth9b1d0c2", "bwp0123456789ab"
		h.Connect()
		routeFromLAN(h)
		guest, _, _ := innerNetwork(h, ofCNI, "", 51)
		_, own4, _ := innerNetwork(h, "veth0", "", 52)
		h.Sh("ip link add " + ofDocker + " type veth peer name " + ofBandwidth)

		h.Network("apps").Add(h.Container("web"))
		lacks(h, h.Rules(), ofCNI, ofDocker, ofBandwidth)
		all(h, reach(guest, lab.LANV4, lab.Port, "lan"), miss(h.LAN, own4, lab.Port))
	})
}

func TestAHostThatRoutesAlreadyGetsNoTransitTable(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		routeFromLAN(h)
		_, db4, _ := innerNetwork(h, "db0", "", 51)
		h.Sysctl("net/ipv4/ip_forward", "1")
		h.Network("apps").Add(h.Container("web"))
		h.LAN.Reaches(db4, lab.Port, "db0")
		lacks(h, h.Rules(), "transit")
	})
}

// With an IPAM plugin that we cannot see into, it is the stock bridge plugin that turns forwarding on.
func TestADelegateDoesNotMakeTheHostARouter(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		routeFromLAN(h)
		_, db4, _ := innerNetwork(h, "db0", "", 51)
		h.Sh("ln -s " + lab.StockDir() + "/host-local " + h.Path[0] + "/site-ipam")
		list := delegates(strings.Replace(bridge("br0", "10.1.0.0/24"), "host-local", "site-ipam", 1), portmap)
		n := h.Network("apps", list)
		operate(h, "init")
		answers(h, 8080, n.Add(h.Container("web", 8080)))
		h.LAN.Misses(db4, lab.Port)
	})
}

func TestResetKeepsTheHostsNetworksApartWhileForwardingStaysOn(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		routeFromLAN(h)
		_, db4, _ := innerNetwork(h, "db0", "", 51)
		n, c := h.Network("apps"), h.Container("web")
		n.Del(n.Add(c))
		h.Sh("ip link add guests0 type bridge")
		reset := tryOperate(h, "reset")
		reset.exits(0)
		contains(h, reset.stderr, "forwarding, which guests0 may need", "nft delete table inet nomad_cni_transit")
		h.LAN.Misses(db4, lab.Port)

		// The table must not spoil a saved ruleset.
		h.Sh("nft list ruleset >/run/lab/saved; nft flush ruleset; nft -f /run/lab/saved")
		h.LAN.Misses(db4, lab.Port)
	})
}

func TestVMALaterVLANIsOneOfTheHostsNetworks(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.NeedLink("vlan")
		h.Connect()
		routeFromLAN(h)
		h.Network("apps", builtin).Add(h.Container("web"))
		office := h.NewNetns("office")
		office.Serve(lab.Port)
		h.Sh(`ip link add trunk0 up type veth peer name eth0 netns office; ip link add office0 link trunk0 up type vlan id 7
			ip addr add 10.51.0.1/24 dev office0; ip -n office link set eth0 up; ip -n office link add vlan7 link eth0 up type vlan id 7
			ip -n office addr add 10.51.0.2/24 dev vlan7; ip -n office route add default via 10.51.0.1`)
		h.Reaches("10.51.0.2", lab.Port, "office")
		all(h, miss(h.LAN, "10.51.0.2", lab.Port), miss(office, lab.LANV4, lab.Port))
		operate(h, "repair", "--allow-transit")
		h.LAN.Reaches("10.51.0.2", lab.Port, "office")
	})
}
