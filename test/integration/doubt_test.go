package integration

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
)

// numberedNamespaces creates n network namespaces with the IDs from 0 up, as the
// kernel numbers those of other containers. They last as long as the test.
func numberedNamespaces(h *lab.Host, n int) {
	h.T.Helper()
	namespaces, failure := make([]int, n), make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with this goroutine
		var err error
		for i := 0; i < n && err == nil; i++ {
			if err = unix.Unshare(unix.CLONE_NEWNET); err == nil {
				namespaces[i], err = unix.Open("/proc/thread-self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0)
			}
		}
		failure <- err
	}()
	h.Must(<-failure)
	for id, fd := range namespaces {
		h.Must(netlink.SetNetNsIdByFd(fd, id))
	}
}

// stockContainer attaches a container whose namespace, as under Docker, is not
// named after it.
func stockContainer(h *lab.Host, n *lab.Network, hostPorts ...int) *lab.Container {
	h.T.Helper()
	c := h.Container("sandbox", hostPorts...)
	c.ID = "alloc"
	return n.Add(c)
}

// keepsLease runs gc, which may say that it cannot tell.
func keepsLease(h *lab.Host, network string, c *lab.Container) {
	h.T.Helper()
	said := tryOperate(h, "gc")
	if _, err := os.Stat(leases + network + "/" + c.IP()); err != nil {
		h.T.Errorf("gc took a running container's lease: %v\n%s", err, said.stdout)
	}
}

// Some kernels end a dump of namespace IDs after one buffer, which holds 1,158 at most.
func TestGCSeesEveryNamespaceOfACrowdedHost(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		numberedNamespaces(h, 1170)
		c := stockContainer(h, stockNetwork(h, "old", bridge("br0", "10.1.0.0/24"), portmap), 8080)
		keepsLease(h, "old", c)
		answers(h, 8080, c)
	})
}

// killIPTables has every iptables program die at once, as under memory pressure.
func killIPTables(h *lab.Host) (restore func()) {
	h.T.Helper()
	return replaceIPTables(h, "kill -9 $$")
}

// replaceIPTables puts a shell script in place of every iptables program.
func replaceIPTables(h *lab.Host, script string) (restore func()) {
	h.T.Helper()
	link, err := exec.LookPath("iptables")
	h.Must(err)
	program, err := filepath.EvalSymlinks(link)
	h.Must(err)
	h.Write("/run/lab/broken-iptables", "#!/bin/sh\n"+script+"\n", 0o755)
	h.Must(unix.Mount("/run/lab/broken-iptables", program, "", unix.MS_BIND, ""))
	return func() { h.Must(unix.Unmount(program, unix.MNT_DETACH)) }
}

// On the nftables backend, only rules in iptables get past a FORWARD policy of DROP.
func TestUnreadRulesAreNotTakenAsInOrder(t *testing.T) {
	t.Parallel()
	flushed := func(name string, body func(h *lab.Host, n *lab.Network, restore func())) {
		scenario(t, name, func(h *lab.Host) {
			routingLAN(h)
			h.Sh("iptables -P FORWARD DROP")
			n := h.Network("apps")
			answers(h, 8080, n.Add(h.Container("web", 8080)))
			h.Sh("iptables -F")
			body(h, n, killIPTables(h))
		})
	}
	flushed("by the next ADD", func(h *lab.Host, n *lab.Network, restore func()) {
		if err := n.TryAdd(h.Container("blind", 8081)); err != nil {
			h.Refused(err, codeHost)
		}
		restore()
		answers(h, 8082, n.Add(h.Container("next", 8082)))
		h.LAN.Reaches(lab.HostV4, 8080, "web")
	})
	flushed("by the operator's commands", func(h *lab.Host, _ *lab.Network, _ func()) {
		for _, command := range [][]string{{"repair", "--dry-run"}, {"repair"}, {"init"}} {
			if said := tryOperate(h, command...); said.status == 0 {
				h.T.Errorf("%s succeeds without having seen the rules: %s", command, said.stdout)
			}
		}
		if len(examine(h).Findings) == 0 {
			h.T.Error("doctor finds no problem without having seen the rules")
		}
	})
}

// An IPv4 network has no rules there, so nothing is in doubt.
func TestBrokenIP6TablesDoesNotStopAnIPv4Network(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		for _, program := range []string{"ip6tables", "ip6tables-save", "ip6tables-restore"} {
			h.Must(os.Remove("/run/lab/bin/" + program))
			h.Write("/run/lab/bin/"+program, "#!/bin/sh\necho 'cannot work here' >&2; exit 1\n", 0o755)
		}
		n := appsOn(h, `"ingress": "open"`)
		c := n.Add(h.Container("web", 8080))
		answers(h, 8080, c)
		n.Del(c, c) // the second finds no record, and looks for stock rules
		bare(h, c)
		lacks(h, h.Rules(), "8080")
		operate(h, "init")
	})
}

// Only the stock firewall plugin can write the rules of an ingressPolicy.
func TestFailedRestoreOfStockRulesIsNotForgotten(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		const isolation = "-A CNI-ISOLATION-STAGE-2 -o br0"
		h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), `{"type": "firewall", "ingressPolicy": "same-bridge"}`)).Add(h.Container("web"))
		contains(h, h.Rules(), isolation)
		h.Sh("iptables -F")
		unshadow := h.Shadow("firewall", `[ $CNI_COMMAND != ADD ] || fail "out of order"; real`)
		tryOperate(h, "repair").exits(1, "out of order")
		unshadow()
		contains(h, fmt.Sprint(toRepair(h)), "rules that stock plugins write for container web")
		operate(h, "repair")
		contains(h, h.Rules(), isolation)
		nothingToRepair(h, "after the second repair")
	})
}

func TestDelThatCannotSeeStockRulesDoesNotLoseThem(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		entries := []string{bridge("br0", "10.1.0.0/24"), portmap}
		c := stockNetwork(h, "apps", entries...).Add(h.Container("leaving", 8080))
		n, restore := h.Network("apps", delegates(entries...)), killIPTables(h)
		err := n.TryDel(c)
		restore()
		if err != nil {
			n.Del(c) // the runtime's retry
		}
		lacks(h, h.Rules(), c.ID)
	})
}

func TestSwitchOfIPTablesVariantIsNoticed(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.IPTablesLegacy, lab.IPTablesNFT}, func(h *lab.Host) {
		routingLAN(h)
		n := h.Network("apps", `"backend": "iptables"`)
		old := n.Add(h.Container("old", 8080))
		h.UseIPTables(map[lab.Firewall]string{lab.IPTablesLegacy: "nft", lab.IPTablesNFT: "legacy"}[h.Firewall])
		answers(h, 8081, n.Add(h.Container("new", 8081)))
		answers(h, 8080, old)
		nothingToRepair(h, "after the ADD")
	})
}

// A record that cannot be read does not say that its container is gone.
func TestDamagedRecordStillCountsAsAnOwner(t *testing.T) {
	t.Parallel()
	damaged := func(h *lab.Host) *lab.Container {
		c := h.Network("apps").Add(h.Container("web", 8080))
		h.Write(recordPath(c), "{", 0o600)
		tryOperate(h, "repair")
		return c
	}
	scenario(t, "of its port", func(h *lab.Host) {
		c := damaged(h)
		if h.Network("apps", `"portConflict": "refuse"`).TryAdd(h.Container("rival", 8080)) == nil {
			h.T.Error("the ADD was not refused")
		}
		answers(h, 8080, c)
	}, lab.IPTablesNFT, lab.NFTables)
	scenario(t, "of its subnet", func(h *lab.Host) {
		c, rival := damaged(h), h.Container("rival", 8081)
		rival.Args = [][2]string{{"IP", "172.26.80.200"}}
		// On a second bridge with the same subnet, only one of the two can be reached.
		if h.Network("other", `"bridge": "br1"`).TryAdd(rival) == nil {
			answers(h, 8081, rival)
		}
		answers(h, 8080, c)
	})
}
