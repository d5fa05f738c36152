package docker

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
)

// cacheDir is where the runtime's CNI library keeps its copy of each ADD.
const cacheDir = "/var/lib/cni/results"

func cachePath(rec *model.Attachment) string {
	return filepath.Join(cacheDir, rec.Network.Name+"-"+rec.ContainerID+"-"+rec.IfName)
}

// HasCachedAdd reports whether the runtime has yet to send the attachment's DEL.
func HasCachedAdd(rec *model.Attachment) bool {
	_, err := os.Stat(cachePath(rec))
	return err == nil
}

// HasCachedAddOf is HasCachedAdd for any attachment of a container.
func HasCachedAddOf(containerID string) bool {
	results, _ := os.ReadDir(cacheDir) // there is none before the first ADD
	return slices.ContainsFunc(results, func(e os.DirEntry) bool { return strings.Contains(e.Name(), "-"+containerID+"-") })
}

// cachedAdd is the library's copy of one ADD.
type cachedAdd struct {
	Kind string
	// Config is the conflist as it was then.
	Config         []byte
	CNIArgs        [][2]string
	CapabilityArgs config.Object
}

type cachedConflist struct {
	CNIVersion string
	Plugins    []config.Object
}

// CachedSteps returns the calls that the runtime made for the attachment's ADD, one for each
// plugin of the conflist as it was then, and the version that it spoke.
func CachedSteps(rec *model.Attachment) (steps []chain.Step, cniVersion string, err error) {
	data, err := os.ReadFile(cachePath(rec))
	if err != nil {
		return nil, "", err
	}
	cached, list, ok := decodeCachedAdd(data)
	if !ok {
		return nil, "", fmt.Errorf("%s does not hold the runtime's conflist", cachePath(rec))
	}
	var pairs []string
	for _, pair := range cached.CNIArgs {
		pairs = append(pairs, pair[0]+"="+pair[1])
	}
	args := strings.Join(pairs, ";")
	for _, entry := range list.Plugins {
		config.Set(entry, "name", rec.Network.Name)
		if runtime := cached.runtimeConfig(entry); len(runtime) > 0 {
			config.Set(entry, "runtimeConfig", runtime)
		}
		steps = append(steps, chain.Step{Type: entry.Type(), IfName: rec.IfName, Args: args, Config: config.Marshal(entry)})
	}
	if list.CNIVersion == "" { // it has only cniVersions
		return steps, rec.CNIVersion, nil
	}
	return steps, list.CNIVersion, nil
}

func decodeCachedAdd(data []byte) (cached cachedAdd, list cachedConflist, ok bool) {
	if err := json.Unmarshal(data, &cached); err != nil || cached.Kind != "cniCacheV1" {
		return cached, list, false
	}
	if err := json.Unmarshal(cached.Config, &list); err != nil {
		return cached, list, false
	}
	untyped := func(entry config.Object) bool { return entry.Type() == "" }
	return cached, list, len(list.Plugins) > 0 && !slices.ContainsFunc(list.Plugins, untyped)
}

// runtimeConfig returns the values of the capabilities that a plugin's entry declares.
func (c cachedAdd) runtimeConfig(entry config.Object) config.Object {
	var declared map[string]bool
	_ = json.Unmarshal(entry["capabilities"], &declared) // it may declare none
	runtime := config.Object{}
	for capability, value := range c.CapabilityArgs {
		if declared[capability] {
			runtime[capability] = value
		}
	}
	return runtime
}
