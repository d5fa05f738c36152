package integration

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// nomadPicks returns the address that Nomad advertises: the first on the
// alphabetically first sandbox interface that has any.
func nomadPicks(c *lab.Container) (address string) {
	ifName := ""
	for _, ip := range c.Result.IPs {
		if i := c.Result.Interfaces[*ip.Interface]; i.Sandbox != "" && (ifName == "" || i.Name < ifName) {
			ifName, address = i.Name, ip.Address.IP.String()
		}
	}
	return address
}

func TestAdvertiseDecidesWhateverTheNames(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		for i, tc := range []struct {
			second, advertise, prefix string
			addresses                 int
		}{
			{"net1", "", "10.1.0.", 2}, {"net1", "net1", "192.0.2.", 1}, {"aaa0", "", "10.1.0.", 1}, {"aaa0", "aaa0", "192.0.2.", 2},
		} {
			n := h.Network("two", `"advertise": "`+tc.advertise+`", "hostAccess": {}`, delegates(bridge("br0", "10.1.0.0/24"),
				`{"type": "macvlan", "ifName": "`+tc.second+`", `+strings.Replace(lanIPAM4, `{"dst": "0.0.0.0/0"}`, "", 1)+`}`, portmap))
			clean := h.Baseline(n)
			c := n.Add(h.Container(fmt.Sprint("c", i), 8080))
			if address := nomadPicks(c); address != c.IP() || !strings.HasPrefix(address, tc.prefix) {
				h.T.Errorf("%+v: Nomad picks %s, and other runtimes %s", tc, address, c.IP())
			}
			equal(h, "addresses in the result", len(c.Result.IPs), tc.addresses)
			equal(h, "interfaces in the result", len(c.Result.Interfaces), 4)
			h.Reaches(c.IP(), lab.Port, c.Name)
			answers(h, 8080, c)
			h.Far.Reaches(lab.HostV4, 8080, c.Name)
			n.Check(c)
			n.Call("DEL", c).Setenv("CNI_NETNS", "").Must()
			h.Unchanged(clean)
			bare(h, c)
		}
	})
}

func TestTwoInterfacesShape(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		c := h.Container("web")
		h.Refused(h.Wrap(shape(h, "two-interfaces")).TryAdd(c), codeConfig, "delegates[1]", `"ifName"`)
		n := h.Wrap(strings.Replace(shape(h, "two-interfaces"), `"bridge": "sidebr0",`, `"bridge": "sidebr0", "ifName": "net1",`, 1))
		clean := h.Baseline(n)
		h.LAN.Reaches(n.Add(c).IP(), lab.Port, "web")
		contains(h, c.Sh("ip addr show net1"), "10.210.0.")
		contains(h, h.Sh("bridge -d link"), "isolated on")
		n.Del(c)
		h.Unchanged(clean)
		bare(h, c)
	})
}

// A bridge that is not the container's default route gets no replies to clients
// beyond the subnet, unless they are masqueraded.
func TestPortsOnABridgeThatIsNotTheDefaultRoute(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("two", delegates(`{"type": "macvlan", `+lanIPAM4+`}`,
			`{"type": "bridge", "ifName": "net1", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}}`, portmap))
		c := n.Add(h.Container("web", 8080))
		answers(h, 8080, c)
		h.Far.Reaches(lab.HostV4, 8080, "web")
	})
}

func TestVMIPv4PTPWithIPv6IPvlan(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.NeedLink("ipvlan")
		h.Connect()
		n := h.Network("split", `"hostAccess": {}, "advertise": "net1"`, delegates(`{"type": "loopback"}`,
			`{"type": "ptp", "ipMasq": true, "ipam": {"type": "host-local", "subnet": "10.1.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}`,
			`{"type": "ipvlan", "ifName": "net1", "ipam": {"type": "host-local", "routes": [{"dst": "::/0"}],
				"subnet": "2001:db8:1::/64", "rangeStart": "2001:db8:1::100", "gateway": "2001:db8:1::fe"}}`, portmap))
		c := n.Add(h.Container("web", 8080))
		address := nomadPicks(c)
		equal(h, "advertised", address, "2001:db8:1::101")
		h.Reaches(address, lab.Port, "web")
		answers(h, 8080, c)
		h.Far.Reaches(lab.HostV6, 8080, "web")
		n.Del(c)
		bare(h, c)
		lacks(h, strings.Join(h.Snapshot(), "\n"), "/cni/", "link nbh-")
	})
}

func TestFixedAddress(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps", dualStack, `"capabilities": {"portMappings": true, "ips": true}`)
		clean := h.Baseline(n)
		owner, rival := h.Container("owner", 8080), h.Container("rival")
		owner.Args = [][2]string{{"NOMAD_JOB_ID", "db"}, {"IP", "172.26.80.99"}}
		rival.Capabilities = map[string]string{"ips": `["172.26.80.99/20", "fd00:80::99"]`}
		equal(h, "address", n.Add(owner).IP(), "172.26.80.99")
		before := h.Snapshot()
		h.Refused(n.TryAdd(rival), codeAddressTaken, "172.26.80.99", "container owner", `job "db"`)
		h.Unchanged(before)
		answers(h, 8080, owner)

		owner.Die()
		n.Add(rival)
		equal(h, "addresses", rival.IP()+" "+rival.IP6(), "172.26.80.99 fd00:80::99")
		n.Del(owner)
		h.Reaches(rival.IP(), lab.Port, "rival")
		n.Del(rival)
		h.Unchanged(clean)
	})
}

func TestHostAccessAddress(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("macvlan", `"hostAccess": {"address": "192.0.2.100/24"}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap))
		c := n.Add(h.Container("web", 8080))
		equal(h, "the first address that the host has not taken", c.IP(), "192.0.2.101")
		answer, err := h.Ask(lab.TCP, c.IP(), lab.Port)
		h.Must(err)
		equal(h, "the host's address", answer.Client.String(), "192.0.2.100")

		// Only the parent may answer for the host's own address.
		h.LAN.Sh("ip neigh flush dev eth0")
		h.LAN.Reaches(lab.HostV4, 8080, "web")
		contains(h, h.LAN.Sh("ip neigh show "+lab.HostV4), strings.TrimSpace(h.Sh("cat /sys/class/net/uplink0/address")))
		n.Del(c)
		lacks(h, strings.Join(h.Snapshot(), "\n"), "192.0.2.100")
	})
}

func TestMappingsThatCannotWorkNameTheCure(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		macvlan := `{"type": "macvlan", ` + lanIPAM4 + `}`
		for i, tc := range []struct{ keys, hostIP, cure string }{
			{`"hostAccess": {}, ` + delegates(macvlan, `{"type": "portmap", "snat": false}`), "", `remove \"snat\": false`},
			{delegates(`{"type": "bridge", "bridge": "br1", "ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}}`, portmap), "", `set \"isGateway\": true`},
			{dualStack, "::1", "use hostIP 127.0.0.1"},
			{dualStack, "203.0.113.1", "until the host has the address"},
			{`"subnets": ["172.26.80.0/20"]`, lab.HostV6, "no address of that family"},
		} {
			n, c := h.Network("apps", tc.keys), h.Container(fmt.Sprint("c", i))
			c.Mappings = lab.Ports(tc.hostIP, 8080)
			contains(h, recordOf(h, n.Add(c)), tc.cure)
			n.Del(c)
		}
	})
}

func TestReusedAddressAnswersAtOnce(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		for n, fixed := range map[*lab.Network]string{
			h.Network("apps", dualStack): "172.26.80.99,fd00:80::99",
			h.Network("macvlan", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap)): "192.0.2.110",
		} {
			neighbour := n.Add(h.Container("neighbour-" + n.List.Name))
			for i := range 3 {
				c := h.Container(fmt.Sprint(n.List.Name, i), 8080)
				c.Args = [][2]string{{"IP", fixed}}
				n.Add(c)
				for address := range strings.SplitSeq(fixed, ",") {
					h.Must(errors.Join(neighbour.Reach(address, lab.Port, c.Name), h.Reach(address, lab.Port, c.Name)))
				}
				answers(h, 8080, c)
				if i%2 == 0 {
					n.Del(c)
				} else {
					c.Die()
				}
			}
		}
	})
}
