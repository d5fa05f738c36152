package integration

import (
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

func TestIPv6WorksWhenAddReturns(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("six", `"subnets": ["fd00:80::/64"]`)
		for range 2 { // a new bridge, and then one that has lost its carrier
			c := n.Add(h.Container("web", 8080))
			// A tentative address would hold the first packets back for a second.
			lacks(h, h.Sh("ip -6 addr show nomad-cni0")+c.Sh("ip -6 addr show eth0 scope global"), "tentative")
			contains(h, h.Sh("ip -6 addr show nomad-cni0"), "fe80::")
			h.Far.Reaches(lab.HostV6, 8080, "web")
			h.Reaches(c.IP(), lab.Port, "web")
			c.Reaches(lab.FarV6, lab.Port, "far")
			n.Del(c)
			c.Die()
		}
		equal(h, "IPv4 forwarding", h.Sh("cat /proc/sys/net/ipv4/ip_forward"), "0\n")
	})
}

func TestHostKeepsItsAdvertisedDefaultRoute(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		h.Sh("ip -6 route del default")
		h.LAN.AdvertiseRouter("eth0", "2001:db8:1::/64")
		h.Eventually(func() error { _, err := h.Try("ip -6 route show default | grep 'proto ra'"); return err })
		c := h.Network("apps", dualStack).Add(h.Container("web"))
		contains(h, h.Sh("ip -6 route show default"), "proto ra")
		equal(h, "accept_ra", h.Sh("cat /proc/sys/net/ipv6/conf/uplink0/accept_ra"), "2\n")
		c.Reaches(lab.FarV6, lab.Port, "far")
	})
}

func TestSLAACAddressIsReadBack(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		h.LAN.AdvertiseRouter("eth0", "2001:db8:1::/64")
		networks := []*lab.Network{
			h.Network("implied", delegates(`{"type": "macvlan"}`)),
			h.Network("asked", delegates(`{"type": "macvlan", `+lanIPAM4+`}`, `{"type": "tuning", "sysctl": {"net.ipv6.conf.IFNAME.accept_ra": "1"}}`)),
		}
		containers := []*lab.Container{h.Container("implied"), h.Container("asked")}
		together(h, 2, func(i int) error { return networks[i].TryAdd(containers[i]) })
		for i, c := range containers {
			if c.Result == nil || len(c.Result.IPs) != i+1 || !strings.HasPrefix(c.IP6(), "2001:db8:1:") {
				h.T.Fatalf("%s: got %+v", c.ID, c.Result)
			}
			h.Far.Reaches(c.IP6(), lab.Port, c.Name)
			networks[i].Check(c)
		}
	})
}

func TestWaitForSLAACIsBounded(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		c := h.Network("plain", delegates(`{"type": "macvlan"}`)).Add(h.Container("plain"))
		contains(h, recordOf(h, c), "heard no router")
	})
}

func TestContainersIgnoreRouterAdvertisements(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		n := h.Network("apps", dualStack)
		rogue := n.Add(h.Container("rogue"))
		rogue.AdvertiseRouter("eth0", "2001:db8:bad::/64")
		victim := n.Add(h.Container("victim"))
		// One that asks for SLAAC shows that the advertisements do arrive.
		willing := h.Network("apps", delegates(bridge("nomad-cni0", "172.26.80.0/20"),
			`{"type": "tuning", "sysctl": {"net.ipv6.conf.eth0.accept_ra": "1"}}`)).Add(h.Container("willing"))
		contains(h, willing.IP6(), "2001:db8:bad:")
		lacks(h, victim.Sh("ip -6 addr; ip -6 route")+h.Sh("ip -6 addr; ip -6 route"), "2001:db8:bad:", "proto ra")
		equal(h, "the namespace's default", victim.Sh("cat /proc/sys/net/ipv6/conf/default/accept_ra"), "1\n")
	})
}
