package integration

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

func TestNextCallRestoresEveryContainer(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		h.Sh("iptables -P FORWARD DROP")
		apps := h.Network("apps", dualStack)
		other := h.Network("other", `"bridge": "br1", "subnets": ["10.1.0.0/24"]`)
		lan := h.Network("macvlan", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap))
		running := []*lab.Container{apps.Add(h.Container("a", 8000)), other.Add(h.Container("b", 8001)), lan.Add(h.Container("c", 8002))}
		mac := h.Sh("cat /sys/class/net/nomad-cni0/address")
		healthy, visitor := h.Snapshot(), h.Container("visitor", 9000)
		damages := []string{
			"iptables -F", "iptables -t mangle -F", "iptables -F CNI-FORWARD", "ip link del nomad-cni0", "ip link set br1 down",
			"ip addr flush dev br1", "ip link del $(ls /sys/class/net | grep nbh-)", "echo 0 >/proc/sys/net/ipv4/ip_forward",
		}
		if h.Firewall == lab.NFTables {
			damages = append(damages, "nft flush map inet nomad_cni ports4", "nft flush chain inet nomad_cni postrouting",
				"nft flush chain inet nomad_cni output; nft delete chain inet nomad_cni output", "nft 'add table inet nomad_cni { flags dormant; }'")
		} else {
			damages = append(damages, "iptables -t nat -F", "iptables -t nat -F CNI-HOSTPORT-DNAT", "iptables -t nat -F CNI-HOSTPORT-SETMARK",
				"iptables -t nat -F $(iptables -t nat -S | grep -m1 -o 'CNI-DN-.*')")
		}
		if h.Firewall != lab.IPTablesLegacy {
			damages = append(damages, "nft flush ruleset; iptables -P FORWARD DROP")
		}
		for i, damage := range damages {
			h.Sh(damage)
			if i%2 == 0 {
				other.Add(visitor)
			} else {
				apps.Check(running[0])
			}
			for i, c := range running {
				answers(h, 8000+i, c)
				h.Reaches(c.IP(), lab.Port, c.Name)
				c.Reaches(lab.FarV4, lab.Port, "far")
			}
			if h.T.Failed() {
				h.T.Fatalf("after: %s", damage)
			}
			other.Del(visitor)
			h.Unchanged(healthy)
		}
		h.LAN.Reaches(lab.HostV6, 8000, "a")
		equal(h, "the bridge's MAC", h.Sh("cat /sys/class/net/nomad-cni0/address"), mac)
		contains(h, h.Sh("bridge -d link"), "hairpin on")
	})
}

func TestCheckFailsOnlyForTheContainersOwnSide(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps")
		c := n.Add(h.Container("web", 8080))
		port := c.Result.Interfaces[1].Name
		h.Sh("ip link set " + port + " nomaster down; rm -r " + leases + "apps")
		n.Call("CHECK", c).Set("subnets", `"broken since"`).Must()
		h.Eventually(func() error { return h.Reach(localhost, 8080, "web") })
		contains(h, h.Sh("cat "+leases+"apps/"+c.IP()), "web")

		_, err := n.Call("CHECK", c).Setenv("CNI_NETNS", h.NewNetns("other").File).Run()
		h.Refused(err, codeContainerBroken, "not the network namespace")
		for damage, phrase := range map[string]string{
			"ip link set eth0 down": "is down", "ip addr flush dev eth0": "lost its address", "ip link del eth0": "lost its interface",
		} {
			address := c.IP()
			c.Sh(damage)
			h.Refused(n.TryCheck(c), codeContainerBroken, phrase)
			answers(h, 8080, n.Add(c))
			equal(h, "address after another ADD", c.IP(), address)
		}
	})
}

func TestDelNeedsOnlyIDAndInterface(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.Write("/run/lab/file", "", 0o644)
		for _, n := range []*lab.Network{
			h.Network("apps", dualStack),
			h.Network("macvlan", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap)),
		} {
			clean := h.Baseline(n)
			c := h.Container(n.List.Name, 8080)
			for _, netns := range []string{"", "/run/lab/file", "/run/nowhere"} {
				n.Add(c)
				n.Call("DEL", c).Setenv("CNI_NETNS", netns).Set("runtimeConfig", "{}").Set("delegates", `"changed since"`).Must()
				h.Unchanged(clean)
				bare(h, c)
			}
			n.Add(c)
			together(h, 8, func(int) error { _, err := n.Call("DEL", c).Run(); return err })
			h.Unchanged(clean)

			// The path is gone, but a task still holds the namespace.
			n.Add(c).Unmount()
			n.Del(c)
			h.Unchanged(clean)
			h.LAN.Misses(c.IP(), lab.Port)

			c = n.Add(h.Container("dead", 8080))
			c.Die()
			n.Del(c)
			h.Unchanged(clean)
		}
	})
}

func TestReboot(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		apps := h.Network("apps", dualStack)
		lan := h.Network("macvlan", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap))
		clean := h.Baseline(apps, lan)
		networks := []*lab.Network{apps, apps, lan}
		var containers []*lab.Container
		for i, n := range networks {
			containers = append(containers, n.Add(h.Container(fmt.Sprint("c", i), 8000+i)))
		}
		dieTogether(h, containers)
		reboot(h)
		for i, n := range slices.Backward(networks) {
			c := n.Add(h.Container(containers[i].ID, 8000+i))
			equal(h, "addresses", c.IP()+" "+c.IP6(), containers[i].IP()+" "+containers[i].IP6())
			answers(h, 8000+i, c)
			containers[i] = c
		}
		for i, n := range networks {
			n.Del(containers[i])
		}
		h.Unchanged(clean)
	})
}

func TestOldNamespaceStillHeld(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		for _, n := range []*lab.Network{h.Network("apps"), h.Network("macvlan", delegates(`{"type": "macvlan", `+lanIPAM4+`}`))} {
			old := n.Add(h.Container(n.List.Name))
			stop := h.Start(old.Command("sleep", "600"))
			h.Eventually(func() error { _, err := h.Try("ip netns pids " + old.Name + " | grep ."); return err })
			awaitTeardown := old.WatchTeardown()
			old.StopServing()
			old.Unmount()
			c := h.Container(old.ID)
			h.Refused(n.TryAdd(c), codeAddressTaken, old.IP(), "previous network namespace")
			h.Must(os.RemoveAll(lab.StateDir))
			h.Refused(n.TryAdd(c), codeAddressTaken, old.IP(), "previous network namespace")
			contains(h, h.Sh("cat "+leases+n.List.Name+"/"+old.IP()), old.ID)
			stop()
			awaitTeardown()
			equal(h, "address", n.Add(c).IP(), old.IP())
		}
	})
}

func TestFullPoolIsReclaimed(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps", `"subnets": ["10.1.0.0/29"]`) // five addresses
		stock := stockNetwork(h, "apps", bridge("nomad-cni0", "10.1.0.0/29"), `{"type": "firewall"}`, portmap)
		clean := h.Baseline(n, stock)
		held, dead := n.Add(h.Container("held", 8000)), n.Add(h.Container("dead", 8001))
		held.Unmount()
		dead.Die()
		stock.Add(h.Container("stock", 8002)).Die()
		h.Write(leases+"apps/10.1.0.3", "", 0o600)
		h.Write(leases+"apps/10.1.0.2", "from-before-the-reboot\r\neth0", 0o600)

		containers := make([]*lab.Container, 4)
		together(h, len(containers), func(i int) error {
			containers[i] = h.Container(fmt.Sprint("new", i), 9000+i)
			return n.TryAdd(containers[i])
		})
		h.Refused(n.TryAdd(h.Container("one-too-many")), codeNoAddress, "running owner")
		distinct(h, append([]*lab.Container{held}, containers...))
		answers(h, 8000, held)
		n.Del(dead) // late, and its address has a new owner
		for i, c := range containers {
			answers(h, 9000+i, c)
		}
		n.Del(containers...)
		n.Del(held)
		h.Unchanged(clean)
	})
}

func TestFullPoolWaitsForARemovalUnderWay(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("tiny", `"subnets": ["10.1.0.0/30"]`)
		old, c := n.Add(h.Container("old")), h.Container("new", 8080)
		old.Die()
		// The removal goes on only once the ADD has found the pool full, and a while later.
		h.Shadow("bridge", `case $CNI_COMMAND-$CNI_CONTAINERID in
			DEL-old) touch /run/leaving; for i in $(seq 300); do [ -e /run/refused ] || sleep 0.1; done; sleep 1;;
			DEL-new) touch /run/refused;;
			esac; real`)
		together(h, 2, func(i int) error {
			if i == 0 {
				return n.TryDel(old)
			}
			h.Eventually(func() error { _, err := os.Stat("/run/leaving"); return err })
			return n.TryAdd(c)
		})
		answers(h, 8080, c)
	})
}

func TestLostLeases(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		n := h.Network("apps", `"subnets": ["10.1.0.0/28"]`)
		clean := h.Baseline(n)
		stock := stockNetwork(h, "apps", bridge("nomad-cni0", "10.1.0.0/28"))
		running := []*lab.Container{n.Add(h.Container("ours")), stock.Add(h.Container("stock"))}
		for i, loss := range []string{"rm -r " + leases, "rm " + leases + "apps/last*" + " " + leases + "apps/" + running[1].IP(), "rm -r " + leases + " " + lab.StateDir} {
			h.Sh(loss)
			for j := range 3 {
				running = append(running, n.Add(h.Container(fmt.Sprint("c", i, "-", j))))
			}
			distinct(h, running)
		}
		for _, c := range running {
			h.Reaches(c.IP(), lab.Port, c.Name)
		}
		n.Del(running...)
		h.Unchanged(clean)
	})
}

func TestDamagedRecords(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps")
		clean := h.Baseline(n)
		c, other := h.Container("web", 8080), h.Container("other", 8081)
		for _, verb := range []func(*lab.Container) error{n.TryCheck, n.TryAdd, n.TryDel} {
			address := n.Add(c).IP()
			h.Sh("truncate -s 50 " + recordPath(c) + " " + lab.StateDir + "/digest " + lab.StateDir + "/networks/* " + lab.StateDir + "/guests/*")
			answers(h, 8081, n.Add(other))
			answers(h, 8080, c)
			h.Must(verb(c))
			equal(h, "address", c.IP(), address)
			n.Del(c, other)
			h.Unchanged(clean)
		}
	})
}

func TestLostRecordsHarmNoRunningContainer(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		apps, other := h.Network("apps"), h.Network("other", `"bridge": "br1", "subnets": ["10.1.0.0/24"]`)
		a, b := apps.Add(h.Container("a", 8080)), other.Add(h.Container("b", 8081))
		h.Must(os.RemoveAll(lab.StateDir))
		other.Del(b)
		answers(h, 8080, a)
		other.Add(b)
		answers(h, 8080, a)
		a.Reaches(lab.FarV4, lab.Port, "far")
		apps.Del(a)
		lacks(h, strings.Join(h.Snapshot(), "\n"), a.IP())
	})
}

func TestFullRun(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps")
		h.Sh("mkdir " + lab.StateDir + "; mount -t tmpfs -o size=256k,nr_inodes=64,mode=700 tmpfs " + lab.StateDir)
		clean := h.Baseline(n)
		c, late := h.Container("web", 8080), h.Container("late", 8081)
		for _, fill := range []string{"cat /dev/zero >" + lab.StateDir + "/fill0", "for i in $(seq 64); do touch " + lab.StateDir + "/fill$i; done"} {
			n.Add(c)
			_, _ = h.Try(fill)
			h.Refused(n.TryAdd(late), codeIO, "no space left", lab.StateDir)
			bare(h, late)
			n.Check(c)
			answers(h, 8080, c)
			_, _ = h.Try(fill)
			n.Del(c)
			h.Sh("rm " + lab.StateDir + "/fill*")
			h.Unchanged(clean)
		}
	})
}

// On a busy host the plugin names the next address itself, to save host-local time.
func TestAddressesStayRoundRobin(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		n := h.Network("apps", `"subnets": ["10.1.0.0/27", "fd00:1::/64"]`)
		var first *lab.Container
		for i := range 20 {
			first = cmp.Or(first, n.Add(h.Container(fmt.Sprint("c", i))))
		}
		n.Del(first)
		c := n.Add(h.Container("next"))
		equal(h, "addresses", c.IP()+" "+c.IP6(), "10.1.0.22 fd00:1::16")
		contains(h, recordOf(h, c), `"ips":["10.1.0.22","fd00:1::16"]`)

		// Somebody else takes that address at the last moment.
		h.Shadow("bridge", `printf other >`+leases+`apps/10.1.0.23; real`)
		equal(h, "address", n.Add(h.Container("outrun", 8080)).IP(), "10.1.0.24")
	})
}
