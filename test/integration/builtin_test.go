package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/pkg/lock"
	"nomad-bridge-cni/test/lab"
)

const builtin = `"builtin": true`

// withoutStock takes the stock plugins out of CNI_PATH.
func withoutStock(h *lab.Host) { h.Path = h.Path[:len(h.Path)-1] }

func TestBuiltinNeedsNoStockPlugin(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		lab.UnderInit()
		h.Connect()
		withoutStock(h)
		n := h.Network("apps", builtin, dualStack)
		operate(h, "init")
		n.Call("STATUS", nil).Set("cniVersion", `"1.1.0"`).Must()
		clean := h.Baseline(n)

		containers := make([]*lab.Container, 8)
		together(h, len(containers), func(i int) error {
			containers[i] = h.Container(fmt.Sprint("c", i), 8000+i)
			return n.TryAdd(containers[i])
		})
		distinct(h, containers)
		web, lost, dead, unlisted := containers[0], containers[1], containers[2], containers[3]
		answers(h, 8000, web)
		h.LAN.Reaches(lab.HostV6, 8000, web.Name)
		healthy(h)

		first := web.IP()
		equal(h, "the address after a repeated ADD", n.Add(web).IP(), first)
		flush(h)
		n.Check(web)
		answers(h, 8001, lost)
		h.Sh("ip link del nomad-cni0")
		operate(h, "repair")
		web.Reaches(lab.FarV4, lab.Port, "far")

		h.Must(os.Remove(recordPath(lost)))
		n.Del(lost)
		bare(h, lost)
		dead.Die()
		operate(h, "gc")
		lacks(h, h.Sh("ls "+leases+"apps"), dead.IP()+"\n", lost.IP()+"\n")
		n.Del(containers[4:]...)
		n.Call("GC", nil).Set("cniVersion", `"1.1.0"`).Set("cni.dev/valid-attachments", `[{"containerID": "c0", "ifname": "eth0"}]`).Must()
		bare(h, unlisted)
		answers(h, 8000, web)
		n.Del(web)
		h.Unchanged(clean)
	})
}

func TestBuiltinIsSwitchedWithContainersRunning(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		lab.UnderInit()
		h.Connect()
		off := h.Network("apps")
		clean := h.Baseline(off)
		a, b := off.Add(h.Container("a", 8000)), off.Add(h.Container("b", 8001))
		on := h.Network("apps", builtin)
		c, d := on.Add(h.Container("c", 8002)), on.Add(h.Container("d", 8003))
		e := off.Add(h.Container("e", 8004))
		all := []*lab.Container{a, b, c, d, e}
		distinct(h, all)
		before := h.Snapshot()
		for i, each := range all {
			for _, n := range []*lab.Network{on, off} {
				addr := each.IP()
				n.Check(each)
				equal(h, "the address after a repeated ADD", n.Add(each).IP(), addr)
			}
			answers(h, 8000+i, each)
		}
		h.Unchanged(before)
		off.Del(c, e)
		withoutStock(h)
		on.Del(a, b, d)
		h.Unchanged(clean)
	})
}

func TestBuiltinSharesAPoolWithStock(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		entry := `{"type": "bridge", "bridge": "br0", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.1.0.0/27"}}`
		ours, stock := h.Network("apps", builtin, delegates(entry), `"timeout": "30s"`), stockNetwork(h, "apps", entry)
		h.Baseline(ours)
		containers := make([]*lab.Container, 29) // all of the pool
		for i := range containers {
			containers[i] = h.Container(fmt.Sprint("c", i))
		}
		together(h, len(containers), func(i int) error { return []*lab.Network{ours, stock}[i%2].TryAdd(containers[i]) })
		distinct(h, containers)
		late := h.Container("late")
		h.Refused(ours.TryAdd(late), codeNoAddress, "no IP addresses available", "widen the range")

		// Each frees and takes what the other has left.
		stock.Del(containers[1])
		held, err := lock.Acquire(h.T.Context(), leases+"apps/lock")
		h.Must(err)
		_, err = ours.Call("ADD", late).Set("timeout", `"300ms"`).Run()
		h.Refused(err, codeRetry, "apps/lock")
		held.Release()
		equal(h, "the only free address", ours.Add(late).IP(), containers[1].IP())
		ours.Del(late)
		equal(h, "the only free address", stock.Add(containers[1]).IP(), late.IP())

		// Once they have been seen, an ADD opens no other container's lease.
		ours.Del(containers[0])
		ours.Del(ours.Add(late))
		opened := filesOpened(h, leases+"apps", func() { ours.Add(late) })
		for _, c := range containers[1:] {
			if opened[c.IP()] {
				h.T.Errorf("the ADD read the lease of %s", c.ID)
			}
		}
		equal(h, "the ADD opened its own lease", opened[late.IP()], true)
	})
}

func TestBuiltinLeavesTheRestToStockPlugins(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		lab.UnderInit()
		h.Connect()
		for _, plugin := range []string{"bridge", "portmap", "tuning"} {
			h.Shadow(plugin, `[ $CNI_COMMAND = VERSION ] || echo "$CNI_COMMAND `+plugin+` $CNI_IFNAME" >>/run/calls; real`)
		}
		n := h.Network("apps", builtin, delegates(
			`{"type": "bridge", "ifName": "net1", "bridge": "br1", "macspoofchk": false, "enabledad": true, "ipam": {"type": "host-local", "subnet": "10.2.0.0/24"}}`,
			bridge("br0", "10.1.0.0/24"), `{"type": "tuning", "mtu": 1300}`,
			`{"type": "portmap", "conditionsV4": ["!", "-s", "203.0.113.0/24"]}`), `"advertise": "eth0"`)
		c := n.Add(h.Container("web", 8080))
		answers(h, 8080, c)
		contains(h, c.Sh("ip -o link show eth0; ip -o addr"), "mtu 1300", "10.1.0.2/24", "10.2.0.2/24")
		n.Del(c)
		bare(h, c)
		equal(h, "calls", h.Sh("cat /run/calls"), "ADD bridge net1\nADD tuning eth0\nADD portmap eth0\nDEL portmap eth0\nDEL tuning eth0\nDEL bridge net1\n")
		contains(h, operate(h, "doctor"), "not-builtin", "delegates[0].enabledad", "delegates[3].conditionsV4")

		// A later delegate's failure takes the builtin driver's work with it.
		clean := h.Baseline(n)
		h.Shadow("tuning", `[ $CNI_COMMAND != ADD ] || fail injected`)
		h.Refused(n.TryAdd(c), codeDelegate, "injected")
		h.Unchanged(clean)
		bare(h, c)
	})
}

func TestBuiltinRefusesBadInput(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		withoutStock(h)
		network := func(ipam string) *lab.Network {
			return h.Network("apps", builtin, delegates(`{"type": "bridge", "bridge": "br0", "isGateway": true,
				"ipam": {"type": "host-local", "subnet": "10.1.0.0/24", "rangeEnd": "10.1.0.9"`+ipam+`}}`, portmap))
		}
		clean, c := h.Baseline(network("")), h.Container("web", 8080)
		for ipam, phrase := range map[string]string{
			`, "routes": [{"dst": "10.9.0.0"}]`:                        "delegates[0].ipam.routes[0].dst",
			`, "routes": [{"dst": "10.9.0.0/16", "gw": "router"}]`:     "delegates[0].ipam.routes[0].gw",
			`, "routes": [{"dst": "10.9.0.0/16", "gw": "192.0.2.99"}]`: "cannot add the route to 10.9.0.0/16",
			`, "ranges": [[]]`:            "delegates[0].ipam.ranges[0]",
			`, "resolvConf": "/run/none"`: "ipam.resolvConf",
		} {
			n := network(ipam)
			h.Refused(n.TryAdd(c), codeConfig, phrase)
			n.Del(c)
		}
		n := network("")
		for _, bad := range []struct {
			key, value, phrase string
			code               uint
		}{
			{"MAC", "01:00:5e:00:00:01", "CNI_ARGS MAC", codeConfig},
			{"IP", "10.1.0.1", "gateway", codeNoAddress},
			{"IP", "10.1.0.50", "no range", codeNoAddress},
			{"IP", "10.1.0.5,10.1.0.6", "one from each set", codeNoAddress},
		} {
			c.Args = [][2]string{{bad.key, bad.value}}
			h.Refused(n.TryAdd(c), bad.code, bad.phrase)
		}
		h.Unchanged(clean)
		bare(h, c)
	})
}

func TestBuiltinWritesPortsInOneRestore(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT}, func(h *lab.Host) {
		n := h.Network("apps", builtin, lab.DebugKeys)
		h.ComparesEverything("the first ADD", func() { n.Add(h.Container("first", 8000)) })
		c := h.Container("web", 8080, 8081)
		var conn nft.Conn
		defer conn.Close()
		generation := func() uint32 {
			count, err := conn.Generation()
			h.Must(err)
			return count
		}
		for _, command := range []string{"ADD", "DEL"} {
			before := generation()
			h.TakesFastPath(command, func() { n.Call(command, c).Must() })
			equal(h, "transactions of "+command, generation()-before, 1)
			equal(h, "the port is mapped after "+command, strings.Contains(h.Rules(), "--dport 8081"), command == "ADD")
		}
	})
}

func TestBuiltinDropIn(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		lab.UnderInit()
		h.Connect()
		installDropIn(h)
		n := h.Conflist(nomadBridge)
		h.Must(os.Remove(n.File)) // Nomad has no file for it
		clean := h.Baseline(n)
		old := n.Add(h.Container("old", 8000))
		dropInSettings(h, builtin)
		withoutStock(h)
		c := n.Add(h.Container("web", 8080))
		n.Check(c)
		answers(h, 8000, old)
		answers(h, 8080, c)
		c.Reaches(lab.FarV4, lab.Port, "far")
		healthy(h)
		n.Del(old, c)
		h.Unchanged(clean)
	})
}
