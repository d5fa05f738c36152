package integration

import (
	"errors"
	"net"
	"testing"

	"nomad-bridge-cni/internal/host/guard"
	"nomad-bridge-cni/internal/linux/tc"
	"nomad-bridge-cni/test/lab"
)

// routeLoopbackVia makes a namespace send its packets for 127.0.0.0/8 to gateway.
func routeLoopbackVia(n *lab.Netns, gateway string) {
	n.Sh(`echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet; ip addr del 127.0.0.1/8 dev lo; ip route add 127.0.0.0/8 via ` + gateway)
}

func TestLoopbackStaysPrivate(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		h.Serve(lab.Port)
		c, sibling := h.Container("web"), h.Container("sibling")
		c.Mappings, sibling.Mappings = lab.Ports(localhost, 8080), lab.Ports(localhost, 8081)
		apps := h.Network("apps")
		apps.Add(c)
		h.Network("macvlan", `"hostAccess": {"address": "192.0.2.9"}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap)).Add(sibling)
		h.Reaches(localhost, 8080, "web")
		h.Reaches(localhost, 8081, "sibling")
		h.LAN.Misses(lab.HostV4, 8080)
		equal(h, "route_localnet on the LAN's link", h.Sh("cat /proc/sys/net/ipv4/conf/uplink0/route_localnet"), "0\n")

		outsider := apps.Add(h.Container("outsider"))
		routeLoopbackVia(outsider.Netns, "172.26.80.1")
		routeLoopbackVia(sibling.Netns, "192.0.2.9")
		routeLoopbackVia(h.LAN, lab.HostV4)
		clients, ports := []*lab.Netns{outsider.Netns, sibling.Netns, h.LAN}, []int{lab.Port, 8080, 8081}
		together(h, 9, func(i int) error { return clients[i/3].Miss(localhost, ports[i%3]) })

		// Without both guards, the same packets get in.
		h.Sh("iptables -t mangle -F NOMAD-CNI-LOOPBACK || nft flush chain inet nomad_cni loopback")
		bridge, err := net.InterfaceByName("nomad-cni0")
		h.Must(err)
		filters, err := tc.Read(bridge.Index)
		h.Must(errors.Join(err, filters.Remove(guard.Loopback.Purpose)))
		outsider.Reaches(localhost, lab.Port, "host")
		apps.Check(c)
		outsider.Misses(localhost, lab.Port)
	})
}

func TestInvalidPacketsDoNotLeave(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		c := h.Network("apps").Add(h.Container("web"))
		leaked := func() bool { return strayArrives(h, c, h.LAN, lab.LANV4) } // NAT passes over such a packet
		equal(h, "leaked", leaked(), false)
		h.Sh("iptables -t mangle -F NOMAD-CNI-GUARD || nft flush chain inet nomad_cni guard")
		equal(h, "leaked without the guard", leaked(), true)
	})
}

func TestPolicyChangeAppliesToRunningContainers(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.LAN.Sh("ip route add 172.26.80.0/20 via " + lab.HostV4)
		c := h.Network("apps", `"ingress": "published", "allowFrom": ["198.51.100.2"]`).Add(h.Container("web", 8080))
		h.LAN.Misses(c.IP(), lab.Port)
		h.LAN.Misses(lab.HostV4, 8080)
		h.Far.Reaches(lab.HostV4, 8080, "web")
		h.Network("other", `"bridge": "br1", "subnets": ["10.1.0.0/24"]`).Add(h.Container("stranger")).Misses(c.IP(), lab.Port)

		h.Network("apps", openIngress, `"allowFrom": ["192.0.2.0/24"]`).Add(h.Container("next"))
		h.LAN.Reaches(c.IP(), lab.Port, "web")
		h.LAN.Reaches(lab.HostV4, 8080, "web")
		h.Far.Misses(lab.HostV4, 8080)

		// A repeated ADD brings its conflist's policy, not that of its first ADD.
		h.Network("apps", `"allowFrom": ["192.0.2.0/24"]`).Add(c)
		h.Far.Misses(lab.HostV4, 8080)
	})
}

func TestOneSubnetCannotHaveTwoPolicies(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		part := func(first, last string) string {
			return delegates(`{"type": "bridge", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.1.0.0/24",
				"rangeStart": "10.1.0.`+first+`", "rangeEnd": "10.1.0.`+last+`"}}`, portmap)
		}
		h.Network("public", part("10", "19")).Add(h.Container("a"))
		c := h.Container("b", 8080)
		h.Refused(h.Network("private", part("20", "29"), `"allowFrom": ["192.0.2.0/24"]`).TryAdd(c), codeConfig, "public", "allowFrom")
		bare(h, c)
	})
}

func TestGuardOutlastsRouteLocalnet(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT}, func(h *lab.Host) {
		h.Sh("ip link add br0 type bridge")
		list := delegates(bridge("br0", "10.1.0.0/24"), portmap)
		c := h.Network("apps", list).Add(h.Container("web", 8080))
		h.Network("apps", list, `"backend": "nftables"`).Del(c)
		contains(h, h.Rules(), "127.0.0.0/8 stays off br0")

		// The operator takes the bridge back. It is not ours to set up again.
		h.Sh("ip addr flush dev br0; ip link set br0 down")
		h.Network("other").Add(c)
		lacks(h, h.Sh("ip addr show br0"), "10.1.0.1", ",UP")
		equal(h, "route_localnet", h.Sh("cat /proc/sys/net/ipv4/conf/br0/route_localnet"), "0\n")
	})
}
