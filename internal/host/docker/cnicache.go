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

// This file reads what a runtime's CNI library keeps of each ADD that has
// succeeded, until its DEL has too. Importing the library would link an HTTP client
// into every CNI call.

const dir = "/var/lib/cni/results"

func pathOf(rec *model.Attachment) string {
	return filepath.Join(dir, rec.Network.Name+"-"+rec.ContainerID+"-"+rec.IfName)
}

// HasCachedAdd reports whether the runtime has yet to send the attachment's DEL.
func HasCachedAdd(rec *model.Attachment) bool {
	_, err := os.Stat(pathOf(rec))
	return err == nil
}

// HasCachedAddOf is Has for any attachment of a container.
func HasCachedAddOf(containerID string) bool {
	results, _ := os.ReadDir(dir) // there is none before the first ADD
	return slices.ContainsFunc(results, func(e os.DirEntry) bool { return strings.Contains(e.Name(), "-"+containerID+"-") })
}

// CachedSteps returns the calls that the runtime made for the attachment's ADD, one for each
// plugin of the conflist as it was then, and the version that it spoke.
func CachedSteps(rec *model.Attachment) (steps []chain.Step, cniVersion string, err error) {
	data, err := os.ReadFile(pathOf(rec))
	if err != nil {
		return nil, "", err
	}
	var cached struct {
		Kind           string
		Config         []byte
		CNIArgs        [][2]string
		CapabilityArgs config.Object
	}
	var list struct {
		CNIVersion string
		Plugins    []config.Object
	}
	if json.Unmarshal(data, &cached) != nil || cached.Kind != "cniCacheV1" || json.Unmarshal(cached.Config, &list) != nil || len(list.Plugins) == 0 ||
		slices.ContainsFunc(list.Plugins, func(entry config.Object) bool { return entry.Type() == "" }) {
		return nil, "", fmt.Errorf("%s does not hold the runtime's conflist", pathOf(rec))
	}
	var args []string
	for _, pair := range cached.CNIArgs {
		args = append(args, pair[0]+"="+pair[1])
	}
	for _, entry := range list.Plugins {
		var declared map[string]bool
		_ = json.Unmarshal(entry["capabilities"], &declared) // it may declare none
		runtime := config.Object{}
		for capability, value := range cached.CapabilityArgs {
			if declared[capability] {
				runtime[capability] = value
			}
		}
		if config.Set(entry, "name", rec.Network.Name); len(runtime) > 0 {
			config.Set(entry, "runtimeConfig", runtime)
		}
		steps = append(steps, chain.Step{Type: entry.Type(), IfName: rec.IfName, Args: strings.Join(args, ";"), Config: config.Marshal(entry)})
	}
	if list.CNIVersion == "" { // it has only cniVersions
		return steps, rec.CNIVersion, nil
	}
	return steps, list.CNIVersion, nil
}
