package agent

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"

	"nomad-bridge-cni/test/lab"
)

// Machine is where an agent runs: the sandbox's own host, or another one.
type Machine struct {
	*lab.Netns
	h *lab.Host
	// keeper is the process that keeps a separate machine's mounts alive while no
	// agent runs. It is empty for the sandbox's own host.
	keeper string
}

// Local returns the sandbox's own host.
func Local(h *lab.Host) *Machine { return &Machine{Netns: h.Netns, h: h} }

// NewMachine makes a separate host of a network namespace. It has its own host name,
// /sys, /run and /var/lib, and shares only /run/lab with the sandbox.
func NewMachine(h *lab.Host, netns *lab.Netns) *Machine {
	h.T.Helper()
	m := &Machine{Netns: netns, h: h}
	m.boot()
	return m
}

func (m *Machine) boot() {
	h := m.h
	h.T.Helper()
	h.Must(lab.HideMachineCgroups())
	keeper := m.Netns.Command("unshare", "--mount", "--uts", "sh", "-ec", `
		cd /run/lab
		mount -t sysfs sysfs /sys
		mkdir -p "disks/$0"
		mount --bind "disks/$0" /var/lib
		mount -t tmpfs tmpfs /run
		mkdir /run/lab
		mount --no-canonicalize --rbind . /run/lab
		hostname "$0"
		ip link set lo up
		echo ready
		exec sleep infinity`, m.Name)
	var stderr strings.Builder
	keeper.Stderr = &stderr
	stdout, err := keeper.StdoutPipe()
	h.Must(err)
	stop := h.Start(keeper)
	if _, err := bufio.NewReader(stdout).ReadString('\n'); err != nil {
		stop()
		h.T.Fatalf("set up machine %s: %s", m.Name, stderr.String())
	}
	m.keeper = strconv.Itoa(keeper.Process.Pid)
}

// PowerCycle kills all that runs on a separate machine, and starts it again with a new
// network namespace that has no link. Of its files, only /var/lib stays.
func (m *Machine) PowerCycle() {
	m.h.T.Helper()
	mounts, err := os.Readlink("/proc/" + m.keeper + "/ns/mnt")
	m.h.Must(err)
	m.h.Eventually(func() (err error) {
		for _, pid := range lab.Descendants(os.Getpid()) {
			if its, _ := os.Readlink("/proc/" + strconv.Itoa(pid) + "/ns/mnt"); its == mounts {
				err = errors.Join(fmt.Errorf("process %d still runs on %s", pid, m.Name), syscall.Kill(pid, syscall.SIGKILL))
			}
		}
		return err
	})
	m.StopServing()
	m.Unmount()
	*m.Netns = *m.h.NewNetns(m.Name)
	m.boot()
}

// Command prepares a program to run on the machine, with the machine's files.
func (m *Machine) Command(argv ...string) *exec.Cmd {
	if m.keeper != "" {
		argv = append([]string{"nsenter", "--target", m.keeper, "--net", "--mount", "--uts"}, argv...)
	}
	return m.h.Command(argv...)
}

// Try runs a shell script on the machine, as lab.Netns.Try does.
func (m *Machine) Try(script string) (string, error) {
	return m.h.Try("exec " + quote(m.Command("sh", "-ec", script).Args))
}

// Sh is Try for a script that must succeed.
func (m *Machine) Sh(script string) string {
	m.h.T.Helper()
	out, err := m.Try(script)
	m.h.Must(err)
	return out
}

// Path returns the name by which the test process reaches one of the machine's
// files. The path must not pass through an absolute symlink, such as /var/run.
func (m *Machine) Path(path string) string {
	if m.keeper == "" {
		return path
	}
	return "/proc/" + m.keeper + "/root" + path
}

// NetnsAt returns a network namespace that something else mounted on the machine.
// Its servers answer with name.
func (m *Machine) NetnsAt(name, path string) *lab.Netns {
	return m.h.NetnsAt(name, m.Path(path))
}

func quote(argv []string) string {
	quoted := make([]string, len(argv))
	for i, arg := range argv {
		quoted[i] = "'" + strings.ReplaceAll(arg, "'", `'\''`) + "'"
	}
	return strings.Join(quoted, " ")
}
