package census

import (
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/internal/nomad/local"
)

// allocDirs are the places where this node's Nomad client may keep a directory for each allocation.
type allocDirs []string

// findAllocDirs goes by Nomad's configuration, and by the client that runs, which may have been given
// its directory with a flag. It walks /proc.
func findAllocDirs(where conflist.Locations) (dirs allocDirs) {
	if where.Nomad.AllocDir != "" {
		dirs = append(dirs, where.Nomad.AllocDir)
	}
	for _, stateDir := range local.RunningStateDirs() {
		if dataDir, isDefault := strings.CutSuffix(stateDir, "/client"); isDefault {
			dirs = append(dirs, filepath.Join(dataDir, "alloc"))
		}
	}
	return dirs
}

var errNoClient = errors.New("the directory of the Nomad client's allocations was not found; " +
	"start the client, or name the configuration that has its data_dir with --nomad-config")

// ids returns the allocations' IDs, in order. Some may have ended, since the client keeps those for a while.
func (dirs allocDirs) ids() (ids []string, err error) {
	found := false
	for _, dir := range dirs {
		names, err := files.Names(dir)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		found = true
		ids = append(ids, slices.DeleteFunc(names, func(name string) bool { return !model.IsAllocation(name) })...)
	}
	if !found {
		return nil, errNoClient
	}
	slices.Sort(ids)
	return slices.Compact(ids), nil
}
