package integration

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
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

// bystander attaches a container to a network of its own, and returns a function
// that fails the test if its DEL cannot get the host lock.
func bystander(h *lab.Host) (del func()) {
	h.T.Helper()
	n := h.Network("other", `"bridge": "other0", "subnets": ["10.9.0.0/24"], "lockTimeout": "5s"`)
	c := n.Add(h.Container("bystander", 7000))
	return func() {
		h.T.Helper()
		if err := n.TryDel(c); err != nil {
			h.T.Errorf("DEL on another network: %v", err)
		}
	}
}

// Only the stock firewall plugin can write the rules for ingressPolicy, so it is
// run again after a flush.
func TestSlowRestoreByADelegateStallsNoOtherNetwork(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), `{"type": "firewall", "backend": "iptables", "ingressPolicy": "same-bridge"}`))
		c, delBystander := n.Add(h.Container("web")), bystander(h)
		restoring := gated(h, "firewall", "ADD", c, "hold; real")
		h.Sh("iptables -F")
		check := inBackground(h, n.Call("CHECK", c).Cmd())
		if !check.runUntil(restoring.reached) {
			h.T.Fatal("CHECK did not run the firewall plugin")
		}
		delBystander()
		restoring.open()
		check.succeeds("CHECK")
		contains(h, h.Sh("iptables -S"), "-i br0")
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
		leased := gated(h, "bridge", "ADD", slow, "real; hold")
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

// everyVerb starts each CNI command at once with a short timeout, and each operator
// command that works on the host. obstruct is called after the containers are
// attached, and returns what to do to each process. All of them must end.
func everyVerb(h *lab.Host, obstruct func() func(*exec.Cmd), commands ...string) {
	h.T.Helper()
	n := h.Network("apps", `"logLevel": "debug"`, delegates(bridge("br0", "10.1.0.0/24"), `{"type": "tuning"}`, portmap))
	containers := map[string]*lab.Container{
		"ADD": h.Container("added", 8080), "CHECK": n.Add(h.Container("checked", 8081)), "DEL": n.Add(h.Container("deleted", 8082)),
		"GC": nil, "STATUS": nil,
	}
	each, running := obstruct(), map[string]*background{}
	for verb, c := range containers {
		cmd := n.Call(verb, c).Set("cniVersion", `"1.1.0"`).Set("timeout", `"500ms"`).Cmd()
		each(cmd)
		running[verb] = inBackground(h, cmd)
	}
	for _, command := range commands {
		cmd := operatorCmd(h, command, "--timeout", "500ms")
		each(cmd)
		running[command] = inBackground(h, cmd)
	}
	for name, process := range running {
		process.status(name)
	}
}

// fullPipe returns the writing end of a pipe that is full, and that nobody reads.
func fullPipe(h *lab.Host) *os.File {
	h.T.Helper()
	var ends [2]int
	h.Must(unix.Pipe2(ends[:], unix.O_CLOEXEC))
	size, err := unix.FcntlInt(uintptr(ends[1]), unix.F_GETPIPE_SZ, 0)
	h.Must(err)
	_, err = unix.Write(ends[1], make([]byte, size))
	h.Must(err)
	return os.NewFile(uintptr(ends[1]), "full pipe")
}

func TestTimeoutEndsEveryVerb(t *testing.T) {
	t.Parallel()
	scenario(t, "a hung delegate", func(h *lab.Host) {
		everyVerb(h, func() func(*exec.Cmd) {
			h.Shadow("tuning", "exec sleep 600")
			return func(*exec.Cmd) {}
		})
	})
	scenario(t, "output that nobody reads", func(h *lab.Host) {
		everyVerb(h, func() func(*exec.Cmd) {
			pipe := fullPipe(h)
			return func(cmd *exec.Cmd) { cmd.Stdout, cmd.Stderr = pipe, pipe }
		})
	})
}

// unmountedButHeld leaves a process with the root of a dead file system open, after
// `umount -l`. In /proc that descriptor looks like one of a network namespace.
func unmountedButHeld(h *lab.Host) (waiting func() bool) {
	h.T.Helper()
	const dir = "/run/lab/dead"
	waiting = h.DeadMount(dir)
	_, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0)
	h.Must(errors.Join(err, unix.Unmount(dir, unix.MNT_DETACH)))
	return waiting
}

func TestVMDeadMount(t *testing.T) {
	t.Parallel()
	scenario(t, "stalls no other network", func(h *lab.Host) {
		delBystander := bystander(h)
		waiting := unmountedButHeld(h)
		add := inBackground(h, h.Network("apps", `"timeout": "10s"`).Call("ADD", h.Container("web", 8080)).Cmd())
		add.runUntil(waiting)
		delBystander()
	})
	scenario(t, "in another process outlasts no timeout", func(h *lab.Host) {
		everyVerb(h, func() func(*exec.Cmd) {
			unmountedButHeld(h)
			// A lease that has no record raises the question of who is alive.
			h.Write(leases+"apps/10.1.0.200", "added\r\neth0", 0o600)
			return func(*exec.Cmd) {}
		}, "gc", "doctor", "repair")
	})
	scenario(t, "among the plugins outlasts no timeout", func(h *lab.Host) {
		everyVerb(h, func() func(*exec.Cmd) {
			h.DeadMount(h.Path[0])
			return func(*exec.Cmd) {}
		}, "doctor")
	})
}

func TestManyRoutesKeepToTheTimeout(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		routes := make([]string, 6000)
		for i := range routes {
			routes[i] = fmt.Sprintf(`{"dst": "10.%d.%d.0/24"}`, 100+i/256, i%256)
		}
		n := h.Network("apps", `"timeout": "10s"`, delegates(`{"type": "bridge", "bridge": "br0", "isGateway": true,
			"ipam": {"type": "host-local", "subnet": "10.1.0.0/24", "routes": [`+strings.Join(routes, ", ")+`]}}`))
		c := h.Container("web")
		inBackground(h, n.Call("ADD", c).Cmd()).succeeds("ADD")
		equal(h, "routes in the container", strings.Count(c.Sh("ip route"), " via "), len(routes))
		inBackground(h, n.Call("DEL", c).Cmd()).succeeds("DEL")
	})
}
