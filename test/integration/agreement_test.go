package integration

import (
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// A call that changes only its own container's rules must arrive where the full
// comparison would.
func TestCallsLeaveNothingToRepair(t *testing.T) {
	t.Parallel()
	pair := func(name string, attach func(h *lab.Host, a, b *lab.Container) *lab.Network, firewalls ...lab.Firewall) {
		scenario(t, name, func(h *lab.Host) {
			a, b := h.Container("a", 8080), h.Container("b", 8081)
			n := attach(h, a, b)
			nothingToRepair(h, "after the ADDs")
			n.Del(a)
			nothingToRepair(h, "after the first DEL")
			n.Del(b)
			nothingToRepair(h, "after the last DEL")
		}, firewalls...)
	}
	pair("two subnets", func(h *lab.Host, a, b *lab.Container) *lab.Network {
		n := h.Network("apps", delegates(`{"type": "ptp", "ipMasq": true, "ipam": {"type": "host-local",
			"ranges": [[{"subnet": "10.1.0.0/24"}, {"subnet": "10.2.0.0/24"}]]}}`, `{"type": "firewall"}`, portmap))
		a.Args, b.Args = [][2]string{{"IP", "10.1.0.5"}}, [][2]string{{"IP", "10.2.0.5"}}
		n.Add(a)
		n.Add(b)
		return n
	}, lab.IPTablesNFT, lab.NFTables)
	edited := func(from, to string) func(h *lab.Host, a, b *lab.Container) *lab.Network {
		return func(h *lab.Host, a, b *lab.Container) *lab.Network {
			list := delegates(bridge("br0", "10.1.0.0/24"), `{"type": "firewall"}`, portmap)
			h.Network("apps", strings.Replace(list, to, from, 1)).Add(a)
			n := h.Network("apps", list)
			n.Add(b)
			return n
		}
	}
	pair("a default route added", edited(`"10.9.0.0/16"`, `"0.0.0.0/0"`))
	pair("hostAccess", func(h *lab.Host, a, b *lab.Container) *lab.Network {
		routingLAN(h)
		n := h.Network("apps", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap))
		n.Add(a)
		n.Add(b)
		return n
	})
	pair("static addresses in two subnets", func(h *lab.Host, a, b *lab.Container) *lab.Network {
		var n *lab.Network
		for i, c := range []*lab.Container{a, b} {
			prefix := []string{"10.1.0.", "10.2.0."}[i]
			n = h.Network("apps", delegates(`{"type": "ptp", "ipam": {"type": "static",
				"addresses": [{"address": "`+prefix+`5/24", "gateway": "`+prefix+`1"}]}}`, portmap))
			n.Add(c)
		}
		return n
	})
}

// init and a repeated ADD promise to mend drift, so repair must find none after them.
func TestEveryHealerMendsTheSame(t *testing.T) {
	t.Parallel()
	heals := func(name string, damageAndHeal func(h *lab.Host, n *lab.Network, c *lab.Container)) {
		scenario(t, name, func(h *lab.Host) {
			n := appsOn(h, `"ingress": "open"`)
			c := n.Add(h.Container("web", 8080))
			damageAndHeal(h, n, c)
			nothingToRepair(h, "afterwards")
			contains(h, h.Sh("cat "+leases+"apps/"+c.IP()+" || :"), c.ID)
		})
	}
	heals("init and a lost lease", func(h *lab.Host, _ *lab.Network, c *lab.Container) {
		h.Must(os.Remove(leases + "apps/" + c.IP()))
		operate(h, "init")
	})
	heals("init and a killed ADD", func(h *lab.Host, n *lab.Network, _ *lab.Container) {
		interruptAdd(h, n, h.Container("killed"))
		operate(h, "init")
	})
	heals("init after an edit and a bridge port removed", func(h *lab.Host, _ *lab.Network, _ *lab.Container) {
		h.Sh("ip link set $(ls /sys/class/net/br0/brif) nomaster")
		appsOn(h, `"ingress": "open"`, `"mtu": 1400`)
		operate(h, "init")
	})
	heals("a repeated ADD and a lost lease", func(h *lab.Host, n *lab.Network, c *lab.Container) {
		h.Must(os.Remove(leases + "apps/" + c.IP()))
		n.Add(c)
	})
}

func TestDryRunFindsWhatRepairMends(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		routingLAN(h)
		h.Network("apps", `"hostAccess": {"address": "192.0.2.120"}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`)).Add(h.Container("web"))
		whole := h.Snapshot()
		h.Must(os.Remove(leases + "apps/192.0.2.120"))
		if len(toRepair(h)) == 0 {
			h.T.Error("the dry run misses that the host's own lease is lost")
		}
		operate(h, "repair")
		h.Unchanged(whole)
	})
}

func TestLostLeaseOfASecondInterfaceIsRestored(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"),
			`{"type": "bridge", "bridge": "br1", "ifName": "net1", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.2.0.0/24"}}`))
		c := n.Add(h.Container("web"))
		const lease = leases + "apps/10.2.0.2"
		for name, heal := range map[string]func(){"CHECK": func() { n.Check(c) }, "repair": func() { operate(h, "repair") }} {
			h.Must(os.Remove(lease))
			heal()
			equal(h, "the lease after "+name, h.Sh("cat "+lease), "web\r\nnet1")
			nothingToRepair(h, "after "+name)
		}
	})
}

// Without a digest, the DEL takes the full comparison and can store nothing of it.
func TestDelWithRunFullRemovesTheHostSideLink(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		routingLAN(h)
		h.Sh("mkdir " + lab.StateDir + "; mount -t tmpfs -o size=256k,mode=700 tmpfs " + lab.StateDir)
		n := h.Network("apps", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap))
		c := n.Add(h.Container("web", 8080))
		contains(h, h.Sh("ip -o link"), ": nbh-")
		h.Must(os.Remove(lab.StateDir + "/digest"))
		if err := os.WriteFile(lab.StateDir+"/fill", make([]byte, 256<<10), 0o600); !errors.Is(err, syscall.ENOSPC) {
			h.T.Fatalf("the state directory is not full: %v", err)
		}
		n.Del(c)
		bare(h, c)
		lacks(h, h.Sh("ip -o link"), ": nbh-")
		lacks(h, h.Sh("ls "+leases+"apps"), "192.0.2.")
	})
}

// The hand-over is interrupted at its last step, as it removes our iptables rules.
func TestInterruptedDropInRemoveIsFinishedByTheNext(t *testing.T) {
	t.Parallel()
	interrupted := func(name, fault string, status int, firewall lab.Firewall) {
		scenario(t, name, func(h *lab.Host) {
			routingLAN(h)
			installDropIn(h, `"ingress": "published"`)
			n := h.Conflist(nomadBridge)
			c := n.Add(h.Container("web", 8080))
			// Only beside an iptables that is a wrapper is its restore program looked up by name.
			const wrapper, restore = "/run/lab/bin/iptables", "/run/lab/bin/iptables-nft-restore"
			h.Must(os.Remove(wrapper))
			h.Write(wrapper, "#!/bin/sh\nexec xtables-nft-multi iptables \"$@\"", 0o755)
			h.Write(restore, `#!/bin/sh
				rules=$(cat)
				case $rules in *"-X NOMAD-CNI"*) `+fault+`;; esac
				printf '%s\n' "$rules" | xtables-nft-multi iptables-restore "$@"`, 0o755)
			tryOperate(h, "drop-in", "remove", dropInDir).exits(status)
			contains(h, h.Rules(), "NOMAD-CNI")
			h.UseIPTables("nft")
			h.Must(os.Remove(restore))

			operate(h, "drop-in", "remove", dropInDir)
			lacks(h, h.Rules(), "NOMAD-CNI", "nomad_cni {")
			answers(h, 8080, c)
			n.Del(c)
			answers(h, 8080, n.Add(h.Container("next", 8080)))
		}, firewall)
	}
	interrupted("killed", "kill -9 $PPID; exit 1", -1, lab.NFTables)
	interrupted("iptables-restore fails", "exit 1", 1, lab.IPTablesNFT)
}

// The hand-over is held just before it writes a container's stock port rules, and
// the runtime's DEL of that container gets some way meanwhile.
func TestDropInRemoveBesideADel(t *testing.T) {
	t.Parallel()
	const portmapEntry = 3
	for name, entriesMeanwhile := range map[string]int{"all of it": portmapEntry + 1, "its portmap entry": 1} {
		scenario(t, name, func(h *lab.Host) {
			// A DEL may wait for the hand-over, and must give up for the test to go on.
			installDropIn(h, `"lockTimeout": "200ms"`)
			n := h.Conflist(nomadBridge)
			c := n.Add(h.Container("leaving", 8080))
			writing := gated(h, "portmap", c, "hold; real")
			removal := inBackground(h, operatorCmd(h, "drop-in", "remove", dropInDir))
			removal.runUntil(writing.reached)

			var err error
			next := portmapEntry
			del := func(entries int) {
				for ; entries > 0 && next >= 0 && err == nil; entries, next = entries-1, next-1 {
					_, err = entryCall(h, n, next, "DEL", c).Run()
				}
			}
			del(entriesMeanwhile)
			writing.open()
			if removal.status("drop-in remove") != 0 {
				operate(h, "drop-in", "remove", dropInDir) // as the manual says
			}
			if del(portmapEntry + 1); err != nil {
				n.Del(c) // the runtime's retry
			}

			lacks(h, h.Rules(), c.ID)
			if _, err := os.Stat("/var/run/cni/nomad/" + c.IP()); !errors.Is(err, os.ErrNotExist) {
				h.T.Errorf("the lease of %s is left: %v", c.IP(), err)
			}
			answers(h, 8080, n.Add(h.Container("next", 8080)))
		})
	}
}
