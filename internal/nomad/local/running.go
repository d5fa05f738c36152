package local

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/nomad"
)

// RunningStateDirs returns the state_dir of each Nomad client that runs in this network namespace,
// whichever file or flag has set that. It walks /proc.
func RunningStateDirs() (dirs []string) {
	processes, _ := filepath.Glob("/proc/[0-9]*") // The pattern is valid.
	for _, process := range processes {
		if dir := stateDirOf(process); dir != "" {
			dirs = append(dirs, dir)
		}
	}
	return dirs
}

// stateDirOf returns "" unless a process is a Nomad client in this network namespace. A client keeps
// its database open. Any of these files may vanish with the process, so errors say nothing.
func stateDirOf(process string) string {
	args, _ := files.ReadRaw(process + "/cmdline")
	if !slices.Contains(strings.Split(string(args), "\x00"), "agent") {
		return ""
	}
	own, _ := os.Readlink("/proc/self/ns/net")
	its, _ := os.Readlink(process + "/ns/net")
	if its != own {
		return ""
	}
	descriptors, _ := files.Names(process + "/fd")
	for _, descriptor := range descriptors {
		target, _ := os.Readlink(process + "/fd/" + descriptor)
		if dir, found := strings.CutSuffix(target, "/state.db"); found {
			return dir
		}
	}
	return ""
}

// RunningNodeID returns the node ID of the Nomad client that runs here. It returns "" if there is none, or
// more than one. A file that no process has open does not count, since it may have come with the disk's image.
func RunningNodeID() string {
	var ids []string
	for _, dir := range RunningStateDirs() {
		text, _ := files.ReadRaw(filepath.Join(dir, "client-id")) // Another program's database has none beside it.
		id := string(bytes.TrimSpace(text))
		if nomad.IsNodeID(id) && !slices.Contains(ids, id) {
			ids = append(ids, id)
		}
	}
	if len(ids) != 1 {
		return ""
	}
	return ids[0]
}
