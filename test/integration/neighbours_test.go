package integration

import (
	"fmt"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

// These tests are about what one attachment may do to another: its predecessor,
// its successor, or one that stock plugins made.

func TestDeadRecordDoesNotHideItsSuccessor(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.Sh("iptables -P FORWARD DROP")
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), `{"type": "firewall", "ingressPolicy": "same-bridge"}`, portmap))
		dead := n.Add(h.Container("dead", 8080))
		dead.Die()
		h.Sh("rm -r " + leases)
		successor := n.Add(h.Container("successor", 8081))
		equal(h, "address", successor.IP(), dead.IP())
		h.Sh("rm -r " + leases)
		distinct(h, []*lab.Container{successor, n.Add(h.Container("third"))})
		n.Del(dead)
		successor.Reaches(lab.FarV4, lab.Port, "far")
		answers(h, 8081, successor)
	})
}

func TestLateDelOfARenamedNetworkSparesTheSuccessor(t *testing.T) {
	entries := []string{bridge("br0", "10.1.0.0/24"), `{"type": "firewall", "ingressPolicy": "same-bridge"}`, portmap}
	lateDel := func(h *lab.Host, old *lab.Network) {
		h.Connect()
		dead := old.Add(h.Container("dead", 8080))
		dead.Die()
		successor := h.Network("renamed", delegates(entries...)).Add(h.Container("successor", 8081))
		equal(h, "address", successor.IP(), dead.IP())
		peer, socket := listenUDP(h, h.LAN, peerPort), listenUDP(h, successor.Netns, 5060)
		send(h, socket, lab.LANV4, peerPort, peer)

		h.Network("apps", delegates(entries...)).Del(dead)
		// No port is mapped to the socket, so only its tracked flow leads there.
		equal(h, "the peer's reply arrives", send(h, peer, lab.HostV4, 5060, socket) != "", true)
		contains(h, h.Sh("iptables -S CNI-FORWARD"), successor.IP()+"/32")
		answers(h, 8081, successor)
	}
	scenario(t, "recorded", func(h *lab.Host) {
		lateDel(h, h.Network("apps", delegates(entries...)))
	}, lab.IPTablesNFT, lab.NFTables)
	scenario(t, "attached by stock plugins", func(h *lab.Host) {
		lateDel(h, stockNetwork(h, "apps", entries...))
	}, lab.IPTablesNFT, lab.NFTables)
}

func TestDeadPredecessorDoesNotKeepFlowsAlive(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		entries := delegates(bridge("br0", "10.1.0.0/24"), portmap)
		dead := h.Network("apps", entries).Add(h.Container("dead"))
		dead.Die()
		renamed := h.Network("renamed", entries)
		c := renamed.Add(h.Container("successor"))
		equal(h, "address", c.IP(), dead.IP())
		send(h, listenUDP(h, c.Netns, 5060), lab.LANV4, peerPort, listenUDP(h, h.LAN, peerPort))
		flows := "conntrack -L -p udp -s " + c.IP()
		contains(h, h.Sh(flows), "sport=5060")
		renamed.Del(c)
		lacks(h, h.Sh(flows), "sport=5060")
	})
}

func TestStaleStockRuleDoesNotLeadIntoASuccessor(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		dead := stockNetwork(h, "apps", bridge("br0", "10.1.0.0/24"), portmap).Add(h.Container("dead", 8080))
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), portmap))
		n.Del(n.Add(h.Container("first")))
		dead.Die()
		h.Sh("rm -r " + leases)
		equal(h, "address", n.Add(h.Container("successor")).IP(), dead.IP())
		h.LAN.Misses(lab.HostV4, 8080)
	})
}

func TestStaticAddressOfAStockContainer(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		const entry = `{"type": "bridge", "isGateway": true, "ipam": {"type": "static", "addresses": [{"address": "10.1.0.9/24"}]}}`
		stockNetwork(h, "apps", entry).Add(h.Container("theirs"))
		h.Refused(h.Network("apps", delegates(entry)).TryAdd(h.Container("ours")), codeAddressTaken, "10.1.0.9", "stock plugins")
		h.Reaches("10.1.0.9", lab.Port, "theirs")
	})
}

func TestOverlapWithAStockNetwork(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		stockNetwork(h, "theirs", bridge("br0", "10.1.0.0/24")).Add(h.Container("theirs"))
		c := h.Container("ours")
		h.Refused(h.Network("apps", `"subnets": ["10.1.0.0/24"]`).TryAdd(c), codeConfig, "bridge br0", "separate leases")
		h.Refused(h.Network("apps", `"bridge": "br0", "subnets": ["10.1.0.0/24"]`).TryAdd(c), codeConfig, leases+"theirs", "separate leases")
		bare(h, c)
	})
}

func TestDelAfterARefusedAddSparesTheOtherNetwork(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		c := h.Network("apps").Add(h.Container("web", 8080))
		other := h.Network("other", `"bridge": "br1", "subnets": ["10.1.0.0/24"]`)
		h.Refused(other.TryAdd(c), codeInterfaceExists, "network apps")
		other.Del(c)
		answers(h, 8080, c)
		h.Network("renamed").Del(c)
		bare(h, c)
	})
}

func TestCheckOfAStockContainerSurvivesAFaultyConflist(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		first := bridge("br0", "10.1.0.0/24")
		c := stockNetwork(h, "apps", first, portmap).Add(h.Container("web", 8080))
		faulty := h.Network("apps", delegates(first, portmap), `"timeout": 60`)
		faulty.Check(c)
		h.Network("apps", delegates(first, bridge("br1", "10.2.0.0/24", `"ifName": "net1"`), portmap)).Check(c)
		answers(h, 8080, c)
		c.Sh("ip link del eth0")
		h.Refused(faulty.TryCheck(c), codeConfig, "timeout")
	})
}

func TestContainersWithDifferentRoutesShareASubnet(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		c := h.Network("macvlan", delegates(`{"type": "macvlan", `+lanIPAM4+`}`)).Add(h.Container("both"))
		c.IfName, c.Mappings = "eth1", lab.Ports("", 8080)
		n := h.Network("apps")
		n.Add(c)
		n.Add(h.Container("plain"))
		h.Far.Reaches(lab.HostV4, 8080, "both")
		answers(h, 8080, c)
	})
}

func TestAddRunsNoDelegateForOtherContainers(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.Sh("ip link add br0 type bridge; ip addr add 10.1.0.1/24 dev br0")
		h.Sysctl("net/ipv4/ip_forward", "1")
		h.Shadow("firewall", `echo $CNI_COMMAND $CNI_CONTAINERID >>/run/lab/calls; real`)
		n := h.Network("apps", delegates(`{"type": "bridge", "bridge": "br0", "ipMasq": true, "ipam": {"type": "host-local",
			"subnet": "10.1.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}`, `{"type": "firewall", "ingressPolicy": "same-bridge"}`, portmap))
		var c *lab.Container
		for i := range 3 {
			h.Sh(": >/run/lab/calls")
			c = n.Add(h.Container(fmt.Sprint("c", i), 8080+i))
		}
		equal(h, "calls", h.Sh("cat /run/lab/calls"), "ADD c2\n")
		flush(h)
		n.Check(c)
		answers(h, 8082, c)
		c.Reaches(lab.FarV4, lab.Port, "far")
	})
}

func TestPortDroppedByARepeatedAddReturnsToItsOldOwner(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Sh("ip link add wg0 mtu 1300 type veth peer name wg1")
		n := h.Network("apps", `"mtuFrom": "wg0"`)
		n.Add(h.Container("old", 8080))
		young := n.Add(h.Container("young", 8080))
		sender, err := h.Dial(lab.UDP, localhost, 8080, time.Second)
		h.Must(err)
		h.Sh("ip link del wg0") // a repeat needs nothing that the conflist names
		for _, server := range []string{"young", "old"} {
			answer, _ := lab.Exchange(sender, 3*time.Second)
			equal(h, "server", answer.Server, server)
			young.Mappings = nil
			n.Add(young)
		}
	})
}

func TestHostsLeaseAfterARebootUnderAnotherName(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("macvlan", `"hostAccess": {"address": "192.0.2.120"}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap))
		n.Add(h.Container("before")).Die()
		reboot(h)
		h.Sh("hostname renamed")
		answers(h, 8080, n.Add(h.Container("after", 8080)))
	})
}
