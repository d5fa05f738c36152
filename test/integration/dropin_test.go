package integration

import (
	"fmt"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

const (
	dropInDir = "/run/lab/drop-in"
	// nomadBridge is the conflist that Nomad uses for mode = "bridge".
	nomadBridge = `{"cniVersion": "0.4.0", "name": "nomad", "plugins": [{"type": "loopback"},
		{"type": "bridge", "bridge": "nomad", "ipMasq": true, "isGateway": true, "forceAddress": true, "hairpinMode": false,
			"ipam": {"type": "host-local", "ranges": [[{"subnet": "172.26.64.0/20"}]], "routes": [{"dst": "0.0.0.0/0"}], "dataDir": "/var/run/cni"}},
		{"type": "firewall", "backend": "iptables", "iptablesAdminChainName": "NOMAD-ADMIN"},
		{"type": "portmap", "capabilities": {"portMappings": true}, "snat": true}]}`
	// killCaller is a script for Shadow that kills the binary above it.
	killCaller = `p=$PPID; until [ "$(readlink /proc/$p/exe | grep -c 'nomad-bridge-cni$')" = 1 ]; do
		p=$(awk '/^PPid/ {print $2}' /proc/$p/status); [ $p -gt 1 ] || exit; done; kill -9 $p`
)

// dropInSettings writes drop-in.json, with the host's backend, in a private /etc.
func dropInSettings(h *lab.Host, keys ...string) {
	h.PrivateEtc()
	h.Write("/etc/nomad-bridge-cni/drop-in.json", "{"+strings.Join(append(keys, `"backend": "`+h.Firewall.Backend()+`"`), ", ")+"}", 0o644)
}

func installDropIn(h *lab.Host, keys ...string) {
	dropInSettings(h, keys...)
	out := h.Sh("CNI_PATH=" + lab.StockDir() + " " + lab.Binary() + " drop-in install " + dropInDir)
	contains(h, out, `cni_path = "`+dropInDir+":"+lab.StockDir()+`"`)
	if h.Path[0] != dropInDir {
		h.Path = append([]string{dropInDir}, h.Path...)
	}
}

func TestDropInLifecycle(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		h.Sh("iptables -P FORWARD DROP")
		installDropIn(h)
		n := h.Conflist(nomadBridge)
		containers := make([]*lab.Container, 12)
		together(h, len(containers), func(i int) error {
			containers[i] = h.Container(fmt.Sprint("c", i), 8000+i)
			return n.TryAdd(containers[i])
		})
		distinct(h, containers)
		noDuplicateRules(h)
		for i, c := range containers {
			answers(h, 8000+i, c)
		}
		n.Del(containers...)
		clean := h.Baseline(n)

		c := n.Add(h.Container("web", 8080))
		first := c.Result
		if n.Add(c); !reflect.DeepEqual(c.Result, first) {
			h.T.Errorf("a retry got %v, want %v", c.Result, first)
		}
		contains(h, recordOf(h, c), `"backend":"`+h.Firewall.Backend()+`"`)
		flush(h)
		h.Sh("ip link del nomad; iptables -P FORWARD DROP")
		n.Check(c)
		answers(h, 8080, c)
		c.Reaches(lab.FarV4, lab.Port, "far")
		c.Reaches(localhost, lab.Port, "web")
		young := n.Add(h.Container("young", 8080))
		answers(h, 8080, young)
		young.Mappings = nil
		young.Die()
		h.Write(young.File, "", 0o644)
		n.Del(young, young)
		answers(h, 8080, c)
		n.Del(c)
		h.Unchanged(clean)
	})
}

func TestDropInRollsBackAcrossCalls(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		installDropIn(h, `"portConflict": "refuse"`)
		n := h.Conflist(nomadBridge)
		h.Baseline(n)
		n.Add(h.Container("owner", 8081))
		clean := h.Snapshot()
		c := h.Container("web")
		for code, mappings := range map[uint][]lab.Mapping{codePortTaken: lab.Ports("", 8081), codeConfig: lab.Ports("nonsense", 8080)} {
			c.Mappings = mappings
			h.Refused(n.TryAdd(c), code)
			h.Unchanged(clean)
			bare(h, c)
		}
		c.Mappings = lab.Ports("", 8080)
		plugins := []string{"bridge", "host-local"}
		if h.Firewall != lab.NFTables {
			plugins = append(plugins, "portmap")
		}
		for _, plugin := range plugins {
			for _, end := range []string{"fail injected", killCaller} {
				remove := h.Shadow(plugin, `[ $CNI_COMMAND = ADD ] || { real; exit; }; real >/dev/null; `+end)
				if n.TryAdd(c) == nil {
					h.T.Fatalf("ADD survived %q in %s", end, plugin)
				}
				remove()
				if end == "fail injected" {
					h.Unchanged(clean)
				}
				answers(h, 8080, n.Add(c))
				n.Del(c)
				h.Unchanged(clean)
			}
		}

		// A runtime that stops after the first step of a DEL.
		n.Add(c)
		call := n.Call("DEL", c).Set("type", `"portmap"`)
		call.Program = dropInDir + "/portmap"
		call.Must()
		h.Misses(localhost, 8080)
		n.Del(n.Add(h.Container("other")))
		h.Unchanged(clean)
		bare(h, c)
	})
}

// A Nomad client that dies during an ADD follows it with CHECK. If that passes it
// starts the tasks, and otherwise it sends ADD again.
func TestDropInCheckAfterAnInterruptedAdd(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT}, func(h *lab.Host) {
		installDropIn(h)
		n, half := h.Conflist(nomadBridge), h.Conflist(nomadBridge)
		half.List.Plugins = half.List.Plugins[:2]
		between := half.Add(h.Container("between", 8080))
		n.Check(between)
		answers(h, 8080, between)

		for i, n := range []*lab.Network{n, h.Network("apps")} {
			c := h.Container(fmt.Sprint("killed", i), 8081+i)
			remove := h.Shadow("portmap", "real >/dev/null; "+killCaller)
			if n.TryAdd(c) == nil {
				h.T.Fatal("ADD survived the kill")
			}
			remove()
			h.Refused(n.TryCheck(c), codeContainerBroken, "unfinished")
			bare(h, c)
			answers(h, 8081+i, n.Add(c))
		}
	})
}

func TestDropInStepsKeepToTheirNetwork(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		installDropIn(h)
		other := stockNetwork(h, "other", bridge("br2", "10.2.0.0/24"), `{"type": "firewall"}`, portmap)
		h.Baseline(other)
		c := h.Conflist(nomadBridge).Add(h.Container("web", 8080))
		h.Refused(other.TryAdd(c), codeInterfaceExists)
		other.Del(c)
		answers(h, 8080, c)

		// The conflist is edited to one that is left to the real plugins.
		other = stockNetwork(h, "other", `{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.1.0.0/24"}}`, `{"type": "firewall"}`, portmap)
		routed := other.Add(h.Container("routed", 8081))
		other.Del(routed)
		lacks(h, h.Rules(), routed.IP())
	})
}

func TestDropInSettings(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.LAN.Sh("ip route add 172.26.64.0/20 via " + lab.HostV4)
		h.Sh(`ip link add narrow mtu 1300 type veth peer name other0
			iptables -N NOMAD-ADMIN; iptables -A NOMAD-ADMIN -o nomad -d 172.26.64.0/20 -j ACCEPT`) // as Nomad does
		installDropIn(h, `"ingress": "published", "mtuFrom": "narrow", "allowFrom": ["192.0.2.0/24"]`)
		n := h.Conflist(nomadBridge)
		c := n.Add(h.Container("web", 8080))
		answers(h, 8080, c)
		h.LAN.Misses(c.IP(), lab.Port)
		contains(h, c.Sh("ip link show eth0"), "mtu 1300")

		next := h.Container("next")
		dropInSettings(h, `"mtuFrom": "absent"`)
		h.Refused(n.TryAdd(next), codeConfig, "drop-in.json", `no link "absent"`)
		for _, text := range []string{"\ufeff" + `{"mtuFrom": "b"}`, "\xfe\xff\x00" + strings.Join(strings.Split(`{"mtuFrom": "b"}`, ""), "\x00")} {
			h.Write("/etc/nomad-bridge-cni/drop-in.json", text, 0o644)
			h.Refused(n.TryAdd(next), codeConfig, "drop-in.json", `no link "b"`)
		}
		dropInSettings(h, `"ingres": "open"`)
		h.Refused(n.TryAdd(next), codeConfig, "drop-in.json", `did you mean "ingress"`)

		// The settings stay in force, even through a CHECK that describes the network anew.
		before := h.Snapshot()
		n.Del(next)
		h.Sh("rm " + recordPath(c))
		n.Check(c)
		h.Unchanged(before)
		contains(h, h.Sh("ip link show nomad"), "mtu 1300")
		n.Del(c)
		bare(h, c)
	})
}

func TestDropInLeavesOtherConflistsWorking(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		installDropIn(h)
		consulStandIn(h)
		for i, n := range []*lab.Network{
			h.Conflist(shape(h, "spec-0.3.1-bandwidth")), h.Conflist(shape(h, "third-party-last")), h.Conflist(shape(h, "dual-stack")),
			h.Conflist(`{"cniVersion": "1.0.0", "name": "routed", "plugins": [{"type": "loopback"}, {"type": "ptp",
				"ipam": {"type": "host-local", "subnet": "10.1.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}, {"type": "firewall"}, ` + portmap + `]}`),
			h.Network("apps"),
		} {
			clean := h.Baseline(n)
			c := n.Add(h.Container(fmt.Sprint("c", i), 8080))
			answers(h, 8080, c)
			if n.List.CNIVersion >= "0.4.0" {
				n.Check(c)
			}
			n.Del(c)
			h.Unchanged(clean)
		}
		lo := h.Conflist(`{"cniVersion": "0.3.1", "name": "lo", "plugins": [{"type": "loopback"}]}`).Add(h.Container("lonely"))
		equal(h, "a loopback network's address", lo.IP(), localhost)
		h.Conflist(`{"cniVersion": "0.2.0", "name": "ancient", "plugins": [` + bridge("br2", "10.2.0.0/24") + `]}`).Add(lo)
		h.Reaches(lo.IP(), lab.Port, "lonely")

		for _, name := range []string{"loopback", "bridge", "firewall", "portmap"} {
			contains(h, h.Sh(dropInDir+"/"+name), "CNI "+name+" plugin v1.10.0")
		}
		_, err := h.Try(lab.Binary() + " drop-in install " + lab.StockDir())
		contains(h, fmt.Sprint(err), "is not a link")
	})
}

func TestDropInOpensOnlyNomadsBridge(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.Sh("iptables -P FORWARD DROP")
		installDropIn(h)
		other := stockNetwork(h, "other", bridge("br1", "10.1.0.0/24"), `{"type": "firewall"}`, portmap)
		open, closed := nomadOn(h, "10.7.0.0/24", "fd00:7::/64").Add(h.Container("open")), other.Add(h.Container("closed", 8080))
		for _, c := range []*lab.Container{open, closed} {
			h.LAN.Sh("ip route add " + c.IP() + " via " + lab.HostV4)
		}
		h.Write("/etc/nomad-bridge-cni/drop-in.json", "{", 0o644)
		other.Check(closed)
		h.LAN.Reaches(open.IP(), lab.Port, "open")
		h.LAN.Misses(closed.IP(), lab.Port)
		answers(h, 8080, closed)
		closed.Reaches(lab.FarV4, lab.Port, "far")
	})
}

// keepAsking opens new connections to and from c until stop, which returns how
// many got no answer.
func keepAsking(h *lab.Host, port int, c *lab.Container) (stop func() int) {
	var stopping atomic.Bool
	lost := make(chan int)
	go func() {
		count := 0
		for i := 0; i < 20000 && !stopping.Load(); i++ {
			if h.LAN.Reach(lab.HostV4, port, c.Name) != nil || c.Reach(lab.FarV4, lab.Port, "far") != nil {
				count++
			}
			time.Sleep(5 * time.Millisecond) // a gap between two runs of iptables is longer
		}
		lost <- count
	}()
	return func() int { stopping.Store(true); return <-lost }
}

func TestDropInOnAndOffWithContainersRunning(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		h.Sh("iptables -P FORWARD DROP; iptables -N NOMAD-ADMIN; iptables -A NOMAD-ADMIN -o nomad -d 172.26.64.0/20 -j ACCEPT")
		n := h.Conflist(nomadBridge)
		clean := h.Baseline(n)
		checked, unchecked, removed := n.Add(h.Container("checked", 8080)), n.Add(h.Container("unchecked", 8081)), n.Add(h.Container("removed", 8082))
		stopOld := keepAsking(h, 8080, checked)

		installDropIn(h)
		n.Check(checked)
		contains(h, recordOf(h, checked), "8080")
		n.Del(removed)
		added := n.Add(h.Container("added", 8083))
		n.Add(h.Container("dead", 8084)).Die()
		stopNew := keepAsking(h, 8083, added)

		contains(h, h.Sh(lab.Binary()+" drop-in remove "+dropInDir), "2 running")
		for i, c := range []*lab.Container{checked, unchecked, added} {
			n.Check(c) // by the stock plugins
			answers(h, []int{8080, 8081, 8083}[i], c)
		}
		equal(h, "connections lost", stopOld()+stopNew(), 0)
		n.Del(checked, unchecked, added)
		h.Unchanged(clean)
	})
}

func TestDropInRemoveKeepsPortsOpenWhenItCannotFinish(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT}, func(h *lab.Host) {
		h.Connect()
		h.Sh("iptables -P FORWARD DROP") // and Nomad's own rule has gone in a flush
		installDropIn(h)
		n := h.Conflist(nomadBridge)
		c := n.Add(h.Container("web", 8080))
		remove := lab.Binary() + " drop-in remove " + dropInDir
		const restore = "iptables -A NOMAD-ADMIN -o nomad -d 172.26.64.0/20 -j ACCEPT"
		_, err := h.Try(remove)
		contains(h, fmt.Sprint(err), restore)
		h.Sh("test -L " + dropInDir + "/bridge; " + restore)

		unshadow := h.Shadow("portmap", `[ $CNI_COMMAND = ADD ] || { real; exit; }; kill -INT $PPID; sleep 5`)
		_, err = h.Try(remove)
		contains(h, fmt.Sprint(err), "`drop-in remove` again")
		answers(h, 8080, c)
		unshadow()
		contains(h, h.Sh(remove), "1 running")
		n.Check(c)
		answers(h, 8080, c)
	})
}

func TestDropInRemoveKeepsAnAllocationThatDockerMayBringBack(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesNFT}, func(h *lab.Host) {
		h.Connect()
		h.Sh("iptables -N NOMAD-ADMIN; iptables -A NOMAD-ADMIN -o nomad -d 172.26.64.0/20 -j ACCEPT")
		d := startFakeDocker(h)
		installDropIn(h)
		n := h.Conflist(nomadBridge)
		back, removed := h.Container("back", 8080), h.Container("removed", 8081)
		back.ID = "5f2e0c1a-0000-4000-8000-000000000001"
		removed.ID = "5f2e0c1a-0000-4000-8000-000000000002"
		n.Add(d.pause(back))
		n.Add(d.pause(removed))
		remove := []string{"drop-in", "remove", dropInDir, "--docker-socket", fakeDockerSocket}

		// The address is kept while the daemon does not answer, and once it has made the new namespace.
		back.Die()
		d.busy.Store(true)
		tryOperate(h, remove...).exits(1, "Docker may give it a new one", "`repair`")
		d.busy.Store(false)
		d.pause(back)
		tryOperate(h, remove...).exits(1, "Docker may give it a new one", "`repair`")
		contains(h, recordOf(h, back), back.IP())
		answers(h, 8081, removed)

		// The hand-over goes through once one allocation is attached again, and Docker has removed the other.
		contains(h, operate(h, "repair", "--docker-socket", fakeDockerSocket), "new, empty namespace")
		removed.Die()
		d.netns.Delete("nomad_init_" + removed.ID)
		contains(h, operate(h, remove...), "1 running")
		answers(h, 8080, back)
		lacks(h, strings.Join(h.Snapshot(), "\n")+stateFiles(h), removed.ID)
	})
}

func TestDropInRemoveKeepsAnAddressThatIsStillInUse(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		installDropIn(h)
		c := h.Conflist(nomadBridge).Add(h.Container("web", 8080))
		c.Sh("ip link del eth0; ip addr add " + c.IP() + "/32 dev lo")
		tryOperate(h, "drop-in", "remove", dropInDir).exits(1, "may still be running")
		contains(h, recordOf(h, c), c.IP())

		c.Die()
		contains(h, operate(h, "drop-in", "remove", dropInDir), "0 running")
		lacks(h, stateFiles(h), c.ID)
	})
}

func TestDropInLinksOfAnotherRelease(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		links := "mkdir -p " + dropInDir + "; ln -sf /opt/nomad-bridge-cni-0.9 " + dropInDir + "/bridge; "
		contains(h, h.Sh(links+lab.Binary()+" drop-in remove "+dropInDir), "Removed 1 link")
		h.Sh(links + lab.Binary() + " drop-in install " + dropInDir)
	})
}

func TestDoctorSeesTheDropIn(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		installDropIn(h)
		h.Conflist(nomadBridge).Add(h.Container("web", 8080))
		h.Sh("rm " + lab.ConfDir + "/*")
		doctor := func(cniPath string) string {
			h.Write("/run/lab/nomad.hcl", `client { cni_path = "`+cniPath+`" }`, 0o644)
			return h.Sh("CNI_PATH=" + lab.StockDir() + " " + lab.Binary() + " doctor --config-dir " + lab.ConfDir + " --nomad-config /run/lab/nomad.hcl || :")
		}
		right := dropInDir + ":" + lab.StockDir()
		contains(h, doctor(right), "is in effect", "No problems")
		contains(h, doctor(lab.StockDir()+":"+dropInDir), "not in effect", `cni_path = "`+right+`"`)
		contains(h, doctor(""), "is in effect") // as the running container shows
		contains(h, doctor(dropInDir), "no stock plugins")
		dropInSettings(h, `"backnd": "nftables"`)
		contains(h, doctor(right), "drop-in.json", `did you mean "backend"`)
		dropInSettings(h, `"mtuFrom": "absent"`)
		contains(h, doctor(right), "drop-in.json", `no link "absent"`)
		h.Sh("cd /etc/nomad-bridge-cni; rm drop-in.json; mkdir drop-in.json")
		contains(h, doctor(right), "drop-in.json: is a directory")
		h.Sh("rm " + dropInDir + "/portmap")
		contains(h, doctor(right), "no working link for portmap")
		h.Sh("rm " + dropInDir + "/*")
		contains(h, doctor(right), "drop-in remove")
	})
}
