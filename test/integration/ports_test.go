package integration

import (
	"fmt"
	"testing"

	"nomad-bridge-cni/test/lab"
)

func TestNewestAddGetsThePort(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		first := h.Network("first", `"bridge": "br1", "subnets": ["10.1.0.0/24"]`)
		// On the other backend, where there is one.
		second := h.Network("second", `"bridge": "br2", "subnets": ["10.2.0.0/24"], "backend": "iptables"`)
		clean := h.Baseline(first, second)
		old := first.Add(h.Container("old", 8080, 8081))
		for _, n := range []*lab.Network{first, second} {
			young := n.Add(h.Container("young-"+n.List.Name, 8080))
			answers(h, 8080, young)
			answers(h, 8081, old)
			contains(h, recordOf(h, young), "took host port 8080/tcp from container old")
			first.Check(old)
			answers(h, 8080, young)
			flush(h)
			first.Check(old)
			answers(h, 8080, young)
			n.Del(young)
			answers(h, 8080, old)
		}

		middle := second.Add(h.Container("middle", 8080))
		young := first.Add(h.Container("young", 8080))
		answers(h, 8080, young)
		middle.Die()
		first.Del(young)
		answers(h, 8080, old) // past the dead one

		old.Die()
		answers(h, 8080, second.Add(young))
		lacks(h, recordOf(h, young), "took host port")
		first.Del(old)
		second.Del(middle)
		answers(h, 8080, young)
		second.Del(young)
		h.Unchanged(clean)
	})
}

func TestStockRuleLosesThePort(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		stock, n := h.Conflist(shape(h, "nomad-bridge-copy")), h.Network("apps")
		theirs := stock.Add(h.Container("theirs", 8080))
		saved := h.Sh("iptables-save")
		c := h.Container("ours", 8080)
		h.Refused(h.Network("apps", `"portConflict": "refuse"`).TryAdd(c), codePortTaken, "8080/tcp", "container theirs on network appnet")
		answers(h, 8080, n.Add(c))
		n.Del(c)
		answers(h, 8080, theirs)

		// A saved ruleset, loaded again at boot.
		theirs.Die()
		reboot(h)
		h.Write("/run/lab/rules", saved, 0o644)
		h.Sh("iptables-restore /run/lab/rules")
		answers(h, 8080, h.Network("apps", `"portConflict": "refuse"`).Add(c))
		stock.Del(theirs)
		answers(h, 8080, c)
		h.Sh("iptables-restore /run/lab/rules")
		n.Check(c)
		answers(h, 8080, c)
	})
}

func TestRefuse(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("apps", `"portConflict": "refuse"`)
		owner, c := h.Container("owner"), h.Container("web")
		owner.Mappings = []lab.Mapping{{HostPort: 8080, ContainerPort: lab.Port, Protocol: "tcp", HostIP: lab.HostV4}}
		owner.Args = [][2]string{{"NOMAD_JOB_ID", "shop"}}
		n.Add(owner)
		before := h.Snapshot()
		for _, hostIP := range []string{"", "0.0.0.0", lab.HostV4} {
			c.Mappings = lab.Ports(hostIP, 8080)
			h.Refused(n.TryAdd(c), codePortTaken, "container owner", `job "shop"`, "portConflict")
			h.Unchanged(before)
		}
		for _, m := range []lab.Mapping{{Protocol: "udp"}, {Protocol: "tcp", HostIP: localhost}} {
			m.HostPort, m.ContainerPort = 8080, lab.Port
			c.Mappings = []lab.Mapping{m}
			n.Del(n.Add(c))
		}
		owner.Die()
		c.Mappings = lab.Ports("", 8080)
		answers(h, 8080, n.Add(c))

		const parallel = 8
		won := make(chan *lab.Container, parallel)
		together(h, parallel, func(i int) error {
			if c := h.Container(fmt.Sprint("racer", i), 8081); n.TryAdd(c) == nil {
				won <- c
			}
			return nil
		})
		if equal(h, "winners", len(won), 1); len(won) > 0 {
			answers(h, 8081, <-won)
		}
	})
}

func TestHostIPDecidesWhatConflicts(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("apps", dualStack)
		add := func(name, hostIP string) *lab.Container {
			c := h.Container(name)
			c.Mappings = lab.Ports(hostIP, 8080)
			return n.Add(c)
		}
		expect := func(local, v4, v6 string) {
			t.Helper()
			h.Reaches(localhost, 8080, local)
			h.LAN.Reaches(lab.HostV4, 8080, v4)
			h.LAN.Reaches(lab.HostV6, 8080, v6)
		}
		add("everywhere", "")
		add("lan4", lab.HostV4)
		expect("everywhere", "lan4", "everywhere")
		ipv4 := add("ipv4", "0.0.0.0")
		expect("ipv4", "ipv4", "everywhere")
		n.Del(ipv4)
		add("lan6", lab.HostV6)
		expect("everywhere", "lan4", "lan6")
	})
}

func TestOnlyLocalDestinationsAreMapped(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("apps")
		n.Add(h.Container("web", lab.Port))
		h.Reaches(lab.LANV4, lab.Port, "lan")
		n.Add(h.Container("client")).Reaches(lab.FarV4, lab.Port, "far")
	})
}

// Past about 1,800 elements, one netlink attribute's length overflows.
func TestThousandsOfPorts(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("apps", dualStack)
		clean := h.Baseline(n)
		const first, count = 10000, 1100
		c := h.Container("web")
		for port := range count {
			c.Mappings = append(c.Mappings, lab.Ports("", first+port)...)
		}
		n.Add(c)
		for range 2 {
			for port := first; port < first+count && !h.T.Failed(); port++ {
				h.LAN.Reaches([]string{lab.HostV4, lab.HostV6}[port%2], port, "web")
			}
			flush(h)
			n.Check(c)
		}
		n.Del(c)
		h.Unchanged(clean)
	})
}

func TestSNATSettings(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		for setting, client := range map[string]string{`"snat": true`: lab.FarV4, `"snat": false`: lab.FarV4, `"masqAll": true`: "10.1.0.1"} {
			n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), `{"type": "portmap", `+setting+`}`))
			c := n.Add(h.Container(fmt.Sprint("web", len(setting)), 8080))
			answer, err := h.Far.Ask(lab.TCP, lab.HostV4, 8080)
			h.Must(err)
			equal(h, "client with "+setting, answer.Client.String(), client)
			if setting == `"snat": false` {
				h.Misses(localhost, 8080)
			} else {
				answers(h, 8080, c)
			}
			n.Del(c)
		}
	})
}
