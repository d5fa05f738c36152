package liveness

import (
	"cmp"
	"context"
	"fmt"
	"os"

	"nomad-bridge-cni/internal/sandbox"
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
			occupied[name], failure = true, cmp.Or(failure, unlessGone(process, err))
		}
	}
	return occupied, cmp.Or(failure, context.Cause(ctx))
}

// Has reports whether a process is in the namespace.
func (o Occupancy) Has(netns *sandbox.Netns) bool { return o[procName(netns)] }

// procName returns what the links in /proc call a namespace.
func procName(netns *sandbox.Netns) string { return fmt.Sprintf("net:[%d]", netns.Inode()) }

// DockerRuns reports whether Docker has made a network namespace that still exists.
func DockerRuns() bool {
	paths, _ := listDir(dockerNetnsDir) // without Docker there is no such directory
	return len(paths) > 0
}
