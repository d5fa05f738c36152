package integration

import (
	"errors"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
)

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
	scenario(t, "a hung iptables", func(h *lab.Host) {
		everyVerb(h, func() func(*exec.Cmd) {
			h.Sh("iptables -F")
			replaceIPTables(h, "exec sleep 600")
			return func(*exec.Cmd) {}
		}, "init", "repair", "gc", "doctor")
	})
	scenario(t, "a lease directory that stays locked", func(h *lab.Host) {
		everyVerb(h, func() func(*exec.Cmd) {
			lock, err := unix.Open(leases+"apps/lock", unix.O_RDONLY|unix.O_CLOEXEC, 0)
			h.Must(err)
			h.Must(unix.Flock(lock, unix.LOCK_EX))
			h.Sh("rm " + leases + "apps/10.*")
			return func(*exec.Cmd) {}
		}, "repair", "gc")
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
