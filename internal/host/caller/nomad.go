package caller

import (
	"context"
	"debug/buildinfo"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/files"
)

// Release is a version of Nomad: its major, minor and patch numbers.
type Release [3]int

func (r Release) String() string { return fmt.Sprintf("%d.%d.%d", r[0], r[1], r[2]) }

// Before reports whether r is older than other.
func (r Release) Before(other Release) bool { return slices.Compare(r[:], other[:]) < 0 }

// knownBinary is the content of the cache.
type knownBinary struct {
	// File tells the binary from any that replaces it.
	File    string  `json:"file"`
	Release Release `json:"release"`
}

// Nomad returns the release of the nearest Nomad agent among this process's ancestors, or nil if there
// is none. It has to run Nomad's binary to learn that, so it keeps the answer in the file cache.
func Nomad(cache string) (*Release, error) {
	for p := range lineage(os.Getppid(), anyDepth) {
		if !p.isAgent() {
			continue
		}
		release, err := p.nomadRelease(cache)
		if release != nil || err != nil {
			return release, err
		}
	}
	return nil, nil
}

// isAgent reports whether the process was started as a Nomad agent is, whatever its binary's name.
func (p Process) isAgent() bool {
	args, _ := files.ReadRaw(p.path("cmdline")) // A process that has ended is no agent.
	return slices.Contains(strings.Split(string(args), "\x00"), "agent")
}

// nomadRelease returns nil if the process is not Nomad.
func (p Process) nomadRelease(cache string) (*Release, error) {
	// This link leads to the binary that runs, even after an upgrade has replaced its file.
	binary := p.path("exe")
	var stat unix.Stat_t
	if err := unix.Stat(binary, &stat); err != nil {
		return nil, nil //nolint:nilerr // A plugin has the rights of the Nomad that starts it, and so can see that one.
	}
	file := fmt.Sprint(stat.Dev, stat.Ino, stat.Size, stat.Ctim.Nano())
	var known knownBinary
	data, _ := files.ReadRaw(cache) // Without the cache, the binary is asked again.
	if json.Unmarshal(data, &known) == nil && known.File == file {
		return &known.Release, nil
	}
	if !isNomad(binary) {
		return nil, nil
	}
	release, err := askRelease(binary)
	if err != nil {
		return nil, err
	}
	data, _ = json.Marshal(knownBinary{File: file, Release: release})
	_ = files.Replace(cache, data, 0o600)
	return &release, nil
}

func isNomad(binary string) bool {
	info, err := buildinfo.ReadFile(binary)
	return err == nil && strings.HasPrefix(info.Path, "github.com/hashicorp/nomad")
}

// askRelease runs `nomad version`, since the build information of Nomad's releases has no version.
func askRelease(binary string) (release Release, err error) {
	const patience = 20 * time.Second
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, binary, "version")
	cmd.Env = []string{}
	out, err := cmd.Output()
	if err == nil {
		_, err = fmt.Sscanf(string(out), "Nomad v%d.%d.%d", &release[0], &release[1], &release[2])
	}
	if err != nil {
		return release, fmt.Errorf("`nomad version` printed %.60q: %w", out, err)
	}
	return release, nil
}
