package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"nomad-bridge-cni/test/lab"
)

func TestOperatorsBridgeKeepsRouteLocalnet(t *testing.T) {
	t.Parallel()
	const key = "net/ipv4/conf/br0/route_localnet"
	operators := func(name, value string, use func(h *lab.Host)) {
		scenario(t, name, func(h *lab.Host) {
			h.Sh("ip link add br0 up type bridge")
			h.Sysctl(key, value)
			use(h)
			equal(h, key, strings.TrimSpace(h.Sh("cat /proc/sys/"+key)), value)
		})
	}
	comeAndGo := func(h *lab.Host) {
		n := appsOn(h, `"ingress": "open"`)
		n.Del(n.Add(h.Container("guest", 8080)))
		h.Network("apps", `"bridge": "br1", "subnets": ["10.2.0.0/24"]`).Add(h.Container("moved"))
	}
	operators("on, through the DEL of an unknown container", "1", func(h *lab.Host) {
		appsOn(h, `"ingress": "open"`).Del(h.Container("unknown"))
	})
	operators("on, after a network has left it", "1", comeAndGo)
	operators("off, after a network has left it and its own ports", "0", func(h *lab.Host) {
		h.Sh("ip link add vm0 master br0 type veth peer name vm1")
		comeAndGo(h)
	})
}

// A bridge that is deleted during an ADD is made anew by the stock plugin, with another
// MAC. It is still ours, and running containers still send to the old one.
func TestBridgeThatTheStockPluginMakesAnewKeepsItsMAC(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		const gateway, readMAC = "10.1.0.1", "cat /sys/class/net/br0/address"
		h.Serve(lab.Port)
		n := appsOn(h, `"ingress": "open"`)
		old, mac := n.Add(h.Container("old")), strings.TrimSpace(h.Sh(readMAC))
		// ARP cannot replace a permanent entry.
		old.Sh("ip neigh replace " + gateway + " dev eth0 nud permanent lladdr " + mac)
		old.Reaches(gateway, lab.Port, "host")

		h.Shadow("bridge", `[ $CNI_COMMAND != ADD ] || { ip link del br0 && touch /run/lab/deleted; }; real`)
		young := n.Add(h.Container("young"))
		h.Must(os.Remove("/run/lab/deleted"))
		equal(h, "the bridge's MAC", strings.TrimSpace(h.Sh(readMAC)), mac)
		old.Reaches(gateway, lab.Port, "host")
		young.Reaches(gateway, lab.Port, "host")
		nothingToRepair(h, "after the ADD")
	})
}

// The stock plugin may give the bridge that it has made anew its own MAC again, after ours is back.
func TestGuardedContainersLearnOfAMACThatIsNotOurs(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.WritePolicy(`{"version": 1}`)
		n := h.Network("apps", lab.PolicyKey)
		old := n.Add(h.Container("old").As("prod/web"))
		h.Serve(lab.Port)
		old.Reaches("172.26.80.1", lab.Port, "host")
		for i, mac := range []string{"02:00:00:00:00:01", "02:00:00:00:00:02"} {
			h.Sh("ip link set nomad-cni0 address " + mac)
			n.Add(h.Container(fmt.Sprint("young", i)).As("prod/web"))
			contains(h, old.Sh("ip neigh show 172.26.80.1"), mac)
		}
	})
}

// A container goes on sending to the gateway's old MAC until its neighbour entry expires.
func TestContainersLearnTheNewMACOfTheirBridge(t *testing.T) {
	t.Parallel()
	const readMAC = "cat /sys/class/net/br0/address"
	// The stock plugin gives a random MAC to a bridge that is deleted during the first ADD.
	byStock := func(h *lab.Host) {
		h.Shadow("bridge", `[ $CNI_COMMAND-$CNI_CONTAINERID != ADD-first ] || ip link del br0; real`)
	}
	byOperator := func(h *lab.Host) { h.Sh("ip link add br0 address 02:00:00:00:00:01 up type bridge") }
	for name, bridge := range map[string]struct {
		made func(*lab.Host)
		harm string
	}{
		"the stock plugin's is deleted":   {byStock, "ip link del br0"},
		"the stock plugin's loses a port": {byStock, "ip link set $(ls /sys/class/net/br0/brif | head -1) nomaster"},
		"the operator's is replaced":      {byOperator, "ip link del br0; ip link add br0 address 02:00:00:00:00:02 up type bridge"},
	} {
		scenario(t, name, func(h *lab.Host) {
			h.Serve(lab.Port)
			bridge.made(h)
			n := h.Network("apps", delegates(`{"type": "bridge", "bridge": "br0", "isGateway": true,
				"ipam": {"type": "host-local", "ranges": [[{"subnet": "10.1.0.0/24"}], [{"subnet": "fd00:1::/64"}]]}}`))
			containers := []*lab.Container{n.Add(h.Container("first")), n.Add(h.Container("second"))}
			reachGateways := func() {
				for _, c := range containers {
					for _, ip := range c.Result.IPs {
						c.Reaches(ip.Gateway.String(), lab.Port, "host")
					}
				}
			}
			for _, c := range containers {
				for _, family := range []string{"ipv4", "ipv6"} {
					c.Sysctl("net/"+family+"/neigh/eth0/delay_first_probe_time", "600")
				}
			}
			reachGateways()
			known := h.Sh(readMAC)

			h.Sh(bridge.harm)
			operate(h, "repair")
			if h.Sh(readMAC) == known {
				h.T.Fatal("the bridge has kept its MAC")
			}
			for _, c := range containers {
				for _, ip := range c.Result.IPs {
					contains(h, c.Sh("ip neighbour show "+ip.Gateway.String()), strings.TrimSpace(h.Sh(readMAC)))
				}
			}
			reachGateways()
			nothingToRepair(h, "after the repair")
		})
	}
}

// An ID cannot be taken back, and shows in `ip netns` for as long as the namespace lives.
func TestUnrelatedNamespacesGetNoID(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		leavesAlone := func(name string, act func()) {
			unrelated, err := os.Open(h.NewNetns("unrelated-" + name).File)
			h.Must(err)
			defer unrelated.Close()
			act()
			id, err := netlink.GetNetNsIdByFd(int(unrelated.Fd()))
			if h.Must(err); id >= 0 {
				h.T.Errorf("%s gave an unrelated namespace the ID %d", name, id)
			}
		}
		n := h.Network("apps")
		leavesAlone("ADD", func() { n.Add(h.Container("web", 8080)) })
		// A lease that has no record raises the question of who is alive.
		h.Write(leases+"apps/172.26.80.200", "gone\r\neth0", 0o600)
		leavesAlone("doctor", func() { examine(h).has("warning", "leftovers") })
		leavesAlone("dry-run", func() { equal(h, "leftovers", leftoversOf(h, "--dry-run"), "lease apps gone") })
		leavesAlone("gc", func() { equal(h, "removed", leftoversOf(h), "lease apps gone") })
	})
}

func TestAddThatCannotPrintIsRolledBack(t *testing.T) {
	t.Parallel()
	unheard := func(h *lab.Host, call *lab.Call, c *lab.Container, stdout *os.File, clean lab.Snapshot) {
		h.T.Helper()
		cmd := call.Cmd()
		cmd.Stdout = stdout
		if inBackground(h, cmd).status("ADD") == 0 {
			h.T.Error("the ADD succeeded without printing its result")
		}
		bare(h, c)
		h.Unchanged(clean)
	}
	closedPipe := func(h *lab.Host) *os.File {
		reader, writer, err := os.Pipe()
		h.Must(err)
		h.Must(reader.Close())
		return writer
	}
	scenario(t, "to a full disk or a closed pipe", func(h *lab.Host) {
		n, c := h.Network("apps"), h.Container("web", 8080)
		clean := h.Baseline(n)
		full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
		h.Must(err)
		unheard(h, n.Call("ADD", c), c, full, clean)
		unheard(h, n.Call("ADD", c), c, closedPipe(h), clean)
	})
	scenario(t, "as the drop-in's bridge", func(h *lab.Host) {
		installDropIn(h)
		n, c := h.Conflist(nomadBridge), h.Container("web", 8080)
		clean := h.Baseline(n)
		unheard(h, entryCall(h, n, 1, "ADD", c), c, closedPipe(h), clean)
	})
}

// The kernel replaces %d in a link's name with a number, after which the name finds nothing.
func TestNamesThatTheKernelRewritesAreRefused(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		n := h.Network("apps")
		clean := h.Baseline(n)
		refused := func(call *lab.Call, c *lab.Container, code uint) {
			h.T.Helper()
			_, err := call.Run()
			h.Refused(err, code)
			bare(h, c)
		}
		a, b, c := h.Container("a"), h.Container("b"), h.Container("c")
		a.IfName = "eth%d"
		refused(n.Call("ADD", a), a, codeEnvironment)
		refused(n.Call("ADD", b).Set("delegates", "["+bridge("nomad-cni0", "172.26.80.0/20", `"ifName": "net%d"`)+"]"), b, codeConfig)
		refused(n.Call("ADD", c).Set("bridge", `"br%d"`), c, codeConfig)
		h.Unchanged(clean)
	})
}

func TestKilledAddIsUndoneAfterTheClockStepsBack(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		n := h.Network("apps")
		clean := h.Baseline(n)
		killed := h.Container("killed", 8080)
		interruptAdd(h, n, killed)
		// No namespace has its own wall clock. This is how the files look after the step.
		h.Sh("find " + lab.StateDir + " " + leases + " -exec touch -d '+1 hour' {} +")
		n.Del(n.Add(h.Container("next")))
		bare(h, killed)
		h.Unchanged(clean)
	})
}

// encoding/json stops at 10,000 levels, and a record nests its input a little deeper.
func TestDeepNestingIsRefused(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		n := h.Network("apps")
		nested := func(depth int) string { return strings.Repeat("[", depth) + strings.Repeat("]", depth) }
		for key, value := range map[string]string{
			"delegates": "[" + bridge("nomad-cni0", "172.26.80.0/20", `"x": `+nested(9997)) + "]",
			"args":      `{"x": ` + nested(9998) + `}`,
		} {
			c := h.Container(key)
			out, err := n.Call("ADD", c).Set(key, value).Run()
			var reported struct{ Code uint }
			if h.Must(json.Unmarshal(out, &reported)); reported.Code != codeDecode && reported.Code != codeConfig {
				h.T.Errorf("%s: got %v, want a refusal of the input", key, err)
			}
			bare(h, c)
		}
		var listed struct {
			Attachments []struct{ ContainerID, Owner string }
		}
		h.Must(json.Unmarshal([]byte(operate(h, "list", "--json")), &listed))
		if len(listed.Attachments) > 0 {
			h.T.Errorf("records are left: %v", listed.Attachments)
		}
	})
}
