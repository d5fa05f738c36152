package integration

import (
	"testing"

	"nomad-bridge-cni/test/lab"
)

// relay returns a namespace that may reach the host's 127.0.0.0/8, over a link that the
// host's operator has set up for that.
func relay(h *lab.Host) *lab.Netns {
	n := h.NewNetns("relay")
	h.Sh(`ip link add loopback0 type veth peer name eth0 netns relay; ip addr add 169.254.7.1/30 dev loopback0; ip link set loopback0 up
		echo 1 >/proc/sys/net/ipv4/conf/loopback0/route_localnet`)
	n.Sh("ip addr add 169.254.7.2/30 dev eth0; ip link set eth0 up; ip link set lo up")
	routeLoopbackVia(n, "169.254.7.1")
	return n
}

func TestLoopbackGuardNamesOnlyOurLinks(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		h.Serve(lab.Port)
		relay := relay(h)
		const ptp = `{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.2.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}`
		apps, ptps := h.Network("apps"), h.Network("ptp", delegates(ptp, portmap))
		bridged, routed := apps.Add(h.Container("bridged", 8080)), ptps.Add(h.Container("routed", 8081))
		// For these two the stock portmap plugin would, and does, turn route_localnet on for the uplink.
		lan := h.Network("lan", delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap))
		sibling := lan.Add(h.Container("sibling", 8082))
		equal(h, "route_localnet on the LAN's link", h.Sh("cat /proc/sys/net/ipv4/conf/uplink0/route_localnet"), "0\n")
		raw, last := h.Network("lan", delegates(`{"type": "macvlan", `+lanIPAM4+`}`, `{"type": "portmap", "conditionsV4": ["-d", "127.0.0.1"]}`)), h.Container("last", 8083)
		raw.Add(last)

		routeLoopbackVia(bridged.Netns, "172.26.80.1")
		routeLoopbackVia(routed.Netns, "10.2.0.1")
		routeLoopbackVia(h.LAN, lab.HostV4)
		check := func() {
			h.T.Helper()
			relay.Reaches(localhost, lab.Port, "host")
			h.Reaches(localhost, 8080, "bridged")
			h.Reaches(localhost, 8081, "routed")
			clients, ports := []*lab.Netns{bridged.Netns, routed.Netns, h.LAN}, []int{lab.Port, 8080, 8081}
			together(h, 9, func(i int) error { return clients[i/3].Miss(localhost, ports[i%3]) })
		}
		check()
		// A guard outlasts its container, a flush and its record, for as long as route_localnet is on.
		raw.Del(last)
		flush(h)
		operate(h, "repair")
		h.LAN.Misses(localhost, lab.Port)
		h.Sh("rm -r " + lab.StateDir)
		other := h.Network("other", `"bridge": "br1", "subnets": ["10.3.0.0/24"]`)
		c := other.Add(h.Container("other"))
		check()

		// Nor does reset take it.
		other.Del(c)
		apps.Del(bridged)
		ptps.Del(routed)
		lan.Del(sibling)
		contains(h, operate(h, "reset", "--json"), "route_localnet is on", "uplink0")
		h.LAN.Misses(localhost, lab.Port)
		h.Sysctl("net/ipv4/conf/uplink0/route_localnet", "0")
		operate(h, "reset")
		lacks(h, h.Rules(), "127.0.0.0/8")
	})
}

func TestUpgradeFromReleaseNarrowsTheLoopbackGuard(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		const everyLink = "127.0.0.0/8 stays on this host"
		h.Install(lab.FirstRelease)
		h.Connect()
		h.Serve(lab.Port)
		n, unknown := h.Network("apps"), h.Network("overlay", `"backend": "`+h.Firewall.Backend()+`"`, delegates(overlayPlugin(h), portmap))
		old, behind := n.Add(h.Container("old", 8080)), unknown.Add(h.Container("behind", 8082))
		h.Upgrade()
		c := n.Add(h.Container("web", 8081))
		routeLoopbackVia(c.Netns, "172.26.80.1")
		routeLoopbackVia(h.LAN, lab.HostV4)
		u := &upgradedHost{Host: h}
		stop := u.repeat(map[string]func() error{
			"the host's service": func() error { return c.Miss(localhost, lab.Port) },
			"the localhost port": func() error { return h.LAN.Miss(localhost, 8081) },
			"the open port":      func() error { return h.Reach(localhost, 8081, "web") },
		})
		n.Del(old)
		contains(h, h.Rules(), everyLink) // no record says which link the overlay has
		unknown.Add(h.Container("successor"))
		unknown.Del(behind)
		lacks(h, h.Rules(), everyLink)
		stop()
		u.nothingToRepair("once the release's containers have gone")
		relay(h).Reaches(localhost, lab.Port, "host")
	})
}
