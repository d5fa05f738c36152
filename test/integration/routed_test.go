package integration

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

const routed = `"routed": true`

func TestRoutedNetwork(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		lab.UnderInit()
		h.Connect()
		h.LAN.Sh("ip route add 172.26.80.0/20 via " + lab.HostV4)
		h.Sh("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad") // or stock ptp's veths take a second each
		stock := h.Network("apps", routed, dualStack)
		clean := h.Baseline(stock)
		a := stock.Add(h.Container("a", 8000))
		withoutStock(h)
		n := h.Network("apps", routed, dualStack, builtin)
		b := n.Add(h.Container("b", 8001))
		equal(h, "the host's bridges", h.Sh("ip link show type bridge"), "")

		// An address that no container has is refused here, and does not follow the default route.
		for _, client := range []*lab.Netns{a.Netns, h.Netns} {
			if _, err := client.Dial(lab.TCP, "172.26.80.99", lab.Port, 5*time.Second); !errors.Is(err, syscall.EHOSTUNREACH) {
				h.T.Errorf("%s connects to a free address: %v", client.Name, err)
			}
		}

		works := func() {
			for port, c := range map[int]*lab.Container{8000: a, 8001: b} {
				answers(h, port, c)
				h.LAN.Reaches(lab.HostV6, port, c.Name)
				c.Reaches(lab.FarV4, lab.Port, "far")
				for _, client := range []*lab.Netns{a.Netns, b.Netns, h.Netns} {
					client.Reaches(c.IP(), lab.Port, c.Name)
					client.Reaches(c.IP6(), lab.Port, c.Name)
					client.Reaches(lab.HostV4, port, c.Name)
				}
			}
			nothingToRepair(h, "on a routed network")
		}
		works()
		healthy(h)
		h.LAN.Misses(b.IP(), lab.Port)
		answer, err := a.Ask(lab.TCP, b.IP(), lab.Port)
		h.Must(err)
		equal(h, "the client that a neighbour sees", answer.Client.String(), a.IP())

		// A link that goes down loses its routes, and its IPv6 addresses.
		h.Sh(fmt.Sprintf("ip link set %s down; ip addr flush %s; ip route flush type unreachable", vethOf(a), vethOf(b)))
		flush(h)
		n.Check(b)
		works()
		contains(h, h.Sh("ip route"), "unreachable 172.26.80.0/20")

		// Only a container with ports needs route_localnet, and a repeated ADD may bring some.
		late := n.Add(h.Container("late"))
		equal(h, "route_localnet without ports", h.Sh("cat /proc/sys/net/ipv4/conf/"+vethOf(late)+"/route_localnet"), "0\n")
		late.Mappings = lab.Ports("", 8002)
		answers(h, 8002, n.Add(late))
		nothingToRepair(h, "after a repeated ADD")

		n.Del(a, b, late)
		h.Unchanged(clean)
		operate(h, "reset")
		lacks(h, h.Sh("ip route; ip -6 route"), "unreachable")
	})
}

// vethOf returns the host's end of a routed container's veth pair.
func vethOf(c *lab.Container) string {
	for _, iface := range c.Result.Interfaces {
		if iface.Sandbox == "" {
			return iface.Name
		}
	}
	return ""
}

func TestRoutedTakesEffectOnceTheNetworkIsEmpty(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		lab.UnderInit()
		h.Connect()
		onBridge := func(c *lab.Container) bool { return strings.Contains(h.Sh("ip route get "+c.IP()), "dev br0") }
		old := h.Network("apps", builtin, `"bridge": "br0"`).Add(h.Container("old", 8000))

		n := h.Network("apps", builtin, routed)
		meanwhile := n.Add(h.Container("meanwhile", 8001))
		equal(h, "a container joins the bridge that has others", onBridge(meanwhile), true)
		meanwhile.Reaches(old.IP(), lab.Port, old.Name)
		contains(h, operate(h, "doctor"), `the change of "routed" waits`)
		n.Del(old, meanwhile)

		first := n.Add(h.Container("first", 8000))
		answers(h, 8000, first)
		equal(h, "the host's bridges", h.Sh("ip link show type bridge"), "")
		healthy(h)

		n = h.Network("apps", builtin, `"bridge": "br0"`)
		second := n.Add(h.Container("second"))
		equal(h, "a container joins a bridge beside routed ones", onBridge(second), false)
		second.Reaches(first.IP(), lab.Port, first.Name)
		n.Del(first, second)

		last := n.Add(h.Container("last", 8000))
		equal(h, "the first container after the switch back is on the bridge", onBridge(last), true)
		answers(h, 8000, last)
		lacks(h, h.Sh("ip route"), "unreachable")
		healthy(h)

		h.Refused(h.Network("apps", routed, `"bridge": "br0"`).TryAdd(h.Container("x")), codeConfig, `cannot stand beside "routed"`)
		h.Refused(h.Network("apps", routed, delegates(portmap)).TryAdd(h.Container("y")), codeConfig, `use an entry of type "ptp"`)
	})
}

// TestBuiltinEqualsStockPTP compares all that can be seen of a routed container under both drivers.
func TestBuiltinEqualsStockPTP(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Sh("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad")
		entry := `{"type": "ptp", "mtu": 1400, "dns": {"nameservers": ["192.0.2.53"]}, "ipam": {"type": "host-local",
			"ranges": [[{"subnet": "10.1.0.0/24", "gateway": "10.1.0.254"}], [{"subnet": "fd00:1::/64"}]],
			"routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}, {"dst": "10.9.0.0/16", "priority": 7}]}}`
		// The builtin driver asks for no route to the subnet, where the stock plugin deletes it afterwards.
		flags := strings.NewReplacer(" noprefixroute", "", " nodad", "")
		var seen [2]lab.Snapshot
		for driver := range seen {
			n := h.Network("apps", delegates(entry, portmap), fmt.Sprintf(`"builtin": %t`, driver == 1))
			c := h.Container("a", 8000)
			c.Args = [][2]string{{"IP", "10.1.0.7,fd00:1::7"}}
			result := n.Call("ADD", c).Must()
			inside := c.Sh("ip link; ip -o addr; ip route show table all")
			outside := h.Sh("ip -o addr | grep veth; ip route show table all | grep veth")
			text := flags.Replace(arbitrary.ReplaceAllString(string(result)+inside+outside, ""))
			for line := range strings.Lines(text) {
				seen[driver] = append(seen[driver], strings.Join(strings.Fields(line), " "))
			}
			slices.Sort(seen[driver])
			n.Call("DEL", c).Must()
			bare(h, c)
			c.StopServing()
			c.Unmount()
			h.Path = []string{lab.BinDir()}
		}
		h.Must(seen[0].Diff(seen[1]))
	})
}
