package liveness

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"

	"nomad-bridge-cni/internal/host/sandbox"
)

// Occupancy is the set of network namespaces that have a process in them. An empty
// namespace proves nothing by itself: it is empty too before its first task starts.
type Occupancy map[string]bool

// ReadOccupancy walks /proc, so it is not for use under the host lock.
func ReadOccupancy(ctx context.Context) (Occupancy, error) {
	occupied := Occupancy{}
	processes, failure := listProcesses()
	for _, process := range processes {
		if ctx.Err() == nil {
			name, err := os.Readlink(process + "/ns/net")
			occupied[name] = true
			failure = cmp.Or(failure, unlessGone(process, err))
		}
	}
	return occupied, cmp.Or(failure, context.Cause(ctx))
}

// Has reports whether a process is in the namespace.
func (o Occupancy) Has(netns *sandbox.Netns) bool { return o[procName(netns)] }

// procName returns what the links in /proc call a namespace.
func procName(netns *sandbox.Netns) string { return fmt.Sprintf("net:[%d]", netns.Inode()) }

// DockerdRuns reports whether a Docker daemon is running. It walks /proc.
func DockerdRuns() bool {
	processes, _ := listProcesses() // a daemon that cannot be seen counts as stopped
	return slices.ContainsFunc(processes, func(process string) bool {
		stat, _ := os.ReadFile(process + "/stat")
		return bytes.Contains(stat, []byte(" (dockerd) ")) && !bytes.Contains(stat, []byte(") Z "))
	})
}
