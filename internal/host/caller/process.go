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

// Candidates yields the ancestors that are likely to be the runtime, the nearest first. A runtime may
// call a plugin through wrappers.
func Candidates() iter.Seq[Process] {
	const wrappers = 2
	return lineage(os.Getppid(), 1+wrappers)
}

// anyDepth is beyond any real chain of processes. It only ends a loop, which a reused ID could make.
const anyDepth = 100

// lineage yields a process and then its ancestors, up to depth in all. It sees none outside this PID namespace.
func lineage(pid, depth int) iter.Seq[Process] {
	return func(yield func(Process) bool) {
		next := pid
		for range depth {
			p := Describe(next)
			if p.Name == "" || !yield(p) {
				return
			}
			next = p.Parent
		}
	}
}
