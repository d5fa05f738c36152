package hostports

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/host/caller"
)

// reservers are the runtimes that bind a container's ports so that nothing else can,
// and never serve them. Nothing about such a socket tells it from a server's.
var reservers = []string{"podman", "crio", "nerdctl", "kubelet", "cri-dockerd"}

// CallerReserves reports whether such a runtime has called this process, directly or
// through a wrapper. A socket on a mapped port is then its own, or else the runtime
// fails to bind the port and says so itself.
func CallerReserves() bool {
	for process := range caller.Candidates() {
		if slices.Contains(reservers, process.Name) {
			return true
		}
	}
	return false
}

// Process is one that has a socket open.
type Process struct {
	PID  int
	Name string
}

func (p Process) String() string { return fmt.Sprintf("%s (process %d)", p.Name, p.PID) }

// IsDocker reports whether the process holds its sockets for Docker's -p.
func (p Process) IsDocker() bool { return p.Name == "docker-proxy" || p.Name == "dockerd" }

// Reserves reports whether the process only keeps ports bound for a container. podman
// hands them to that container's conmon, and nerdctl to a sleep.
func (p Process) Reserves(containerID string) bool {
	if p.Name == "conmon" {
		args, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", p.PID)) // it may have ended meanwhile
		return slices.Contains(strings.Split(string(args), "\x00"), containerID)
	}
	return p.Name == "sleep" || slices.Contains(reservers, p.Name)
}

// Holders returns the processes that have each of the conflicts' sockets open, by its
// inode. It reads every descriptor of every process, so it is not for an ADD.
func Holders(conflicts []Conflict) map[uint32][]Process {
	holders := map[uint32][]Process{}
	wanted := map[string]uint32{} // the inodes, by the text of a link in /proc/PID/fd
	for _, c := range conflicts {
		wanted[fmt.Sprintf("socket:[%d]", c.Socket.Inode)] = c.Socket.Inode
	}
	if len(wanted) == 0 {
		return holders
	}
	descriptors, _ := filepath.Glob("/proc/[0-9]*/fd/*") // the pattern is valid
	for _, path := range descriptors {
		target, _ := os.Readlink(path) // it may have been closed meanwhile
		inode, found := wanted[target]
		if !found {
			continue
		}
		pid, _ := strconv.Atoi(strings.Split(path, "/")[2])
		holder := Process{PID: pid, Name: caller.Describe(pid).Name}
		if !slices.Contains(holders[inode], holder) {
			holders[inode] = append(holders[inode], holder)
		}
	}
	return holders
}
