package integration

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
)

// iptables-save starts again whenever the ruleset changes while it reads, so it
// never finishes on this host. The stock plugins work there.
func TestCallsSucceedBesideALargeBusyRuleset(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps", `"timeout": "20s"`)
		old := n.Add(h.Container("old", 8080))
		h.ForeignRules(20000)
		h.KeepCommitting(20 * time.Millisecond)
		c := n.Add(h.Container("new", 8081))
		answers(h, 8081, c)
		n.Del(c)
		answers(h, 8080, old)
	})
}

// watchProcess starts an unrelated process. read reports whether anything has
// opened one of its files in /proc since the last time it was asked.
func watchProcess(h *lab.Host) (read func() bool) {
	h.T.Helper()
	cmd := h.Command("sleep", "600")
	h.Start(cmd)
	dir := fmt.Sprint("/proc/", cmd.Process.Pid)
	// The watch is on an inode, which /proc keeps only while it is in use.
	pinned, err := os.Open(dir)
	h.Must(err)
	watch, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	h.Must(err)
	h.T.Cleanup(func() { h.Must(errors.Join(pinned.Close(), unix.Close(watch))) })
	_, err = unix.InotifyAddWatch(watch, dir, unix.IN_OPEN)
	h.Must(err)
	read = func() bool {
		n, _ := unix.Read(watch, make([]byte, 1<<20)) // EAGAIN if there is no event
		return n > 0
	}
	if h.Sh("cat " + dir + "/environ"); !read() {
		h.T.Fatal("the watch misses a read")
	}
	return read
}

// A walk of /proc costs as much as the host has processes and open files.
func TestOrdinaryCallsReadNoOtherProcess(t *testing.T) {
	t.Parallel()
	// The first ADD on a pool may have to look for containers that others attached.
	calls := func(name string, network func(h *lab.Host) *lab.Network, send func(h *lab.Host, n *lab.Network)) {
		scenario(t, name, func(h *lab.Host) {
			n := network(h)
			n.Del(n.Add(h.Container("first", 8080)))
			read := watchProcess(h)
			if send(h, n); read() {
				h.T.Error("an unrelated process was read in /proc")
			}
		})
	}
	apps := func(h *lab.Host) *lab.Network { return appsOn(h, `"ingress": "open"`) }
	lifecycle := func(h *lab.Host, n *lab.Network) {
		c := n.Add(h.Container("web", 8080))
		n.Check(n.Add(c))
		n.Del(c, c)
	}
	calls("parallel ADDs", apps, func(h *lab.Host, n *lab.Network) {
		// The second ADD sees a lease that has no record yet, and the third misses it.
		slow := h.Container("slow", 8080)
		leased := gated(h, "bridge", slow, "real; hold")
		add := inBackground(h, n.Call("ADD", slow).Cmd())
		if !add.runUntil(leased.reached) {
			h.T.Fatalf("ADD did not run the bridge plugin: %s", &add.stdout)
		}
		n.Add(h.Container("second", 8081))
		leased.open()
		add.succeeds("ADD")
		n.Del(slow)
		n.Add(h.Container("third", 8082))
	})
	calls("the drop-in", func(h *lab.Host) *lab.Network {
		installDropIn(h)
		return h.Conflist(nomadBridge)
	}, lifecycle)
	calls("a static address", func(h *lab.Host) *lab.Network {
		return h.Network("apps", delegates(`{"type": "bridge", "bridge": "br0", "isGateway": true,
			"ipam": {"type": "static", "addresses": [{"address": "10.1.0.5/24", "gateway": "10.1.0.1"}]}}`, portmap))
	}, lifecycle)
}

func TestManyRoutesKeepToTheTimeout(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		routes := make([]string, 6000)
		for i := range routes {
			routes[i] = fmt.Sprintf(`{"dst": "10.%d.%d.0/24"}`, 100+i/256, i%256)
		}
		n := h.Network("apps", `"timeout": "20s"`, delegates(`{"type": "bridge", "bridge": "br0", "isGateway": true,
			"ipam": {"type": "host-local", "subnet": "10.1.0.0/24", "routes": [`+strings.Join(routes, ", ")+`]}}`))
		c := h.Container("web")
		inBackground(h, n.Call("ADD", c).Cmd()).succeeds("ADD")
		equal(h, "routes in the container", strings.Count(c.Sh("ip route"), " via "), len(routes))
		inBackground(h, n.Call("DEL", c).Cmd()).succeeds("DEL")
	})
}
