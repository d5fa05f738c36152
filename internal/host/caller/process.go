package caller

import (
	"fmt"
	"iter"
	"os"
	"strings"

	"nomad-bridge-cni/internal/linux/files"
)

// Process is one that runs on this host.
type Process struct {
	PID, Parent int
	// Name is the kernel's short name for it.
	Name string
}

// Describe returns a process. Its name is empty if it cannot be seen.
func Describe(pid int) Process {
	p := Process{PID: pid}
	stat, _ := files.ReadRaw(p.path("stat"))
	_, rest, _ := strings.Cut(string(stat), "(")
	end := strings.LastIndex(rest, ")")
	if end < 0 {
		return p
	}
	p.Name = rest[:end]
	var state string
	_, _ = fmt.Sscan(rest[end+1:], &state, &p.Parent)
	return p
}

func (p Process) path(file string) string { return fmt.Sprintf("/proc/%d/%s", p.PID, file) }

// Candidates yields the ancestors that may be the runtime, the nearest first. A runtime may call a
// plugin through wrappers.
func Candidates() iter.Seq[Process] {
	const wrappers = 2
	return func(yield func(Process) bool) {
		pid := os.Getppid()
		for range 1 + wrappers {
			p := Describe(pid)
			if p.Name == "" || !yield(p) {
				return
			}
			pid = p.Parent
		}
	}
}
