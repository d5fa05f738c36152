package cli

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"nomad-bridge-cni/internal/clusteripam"
	"nomad-bridge-cni/internal/textfile"
)

// entry is a conflist, or a plugin's place in one.
type entry struct {
	Name      string          `json:"name"`
	IPAM      json.RawMessage `json:"ipam"`
	Plugins   []entry         `json:"plugins,omitempty"`
	Delegates []entry         `json:"delegates,omitempty"`
}

// ipam returns the first ipam object that names this plugin, or nil.
func (e entry) ipam() json.RawMessage {
	var ipam struct{ Type string }
	if json.Unmarshal(e.IPAM, &ipam) == nil && ipam.Type == clusteripam.PluginName {
		return e.IPAM
	}
	for _, child := range slices.Concat(e.Plugins, e.Delegates) {
		if found := child.ipam(); found != nil {
			return found
		}
	}
	return nil
}

// networks returns the chosen networks that use this plugin: at least one.
func (o *options) networks() ([]*clusteripam.Config, error) {
	files := []string{o.config}
	if entries, err := os.ReadDir(o.config); err == nil {
		files = nil
		for _, e := range entries {
			if slices.Contains([]string{".conflist", ".conf", ".json"}, filepath.Ext(e.Name())) {
				files = append(files, filepath.Join(o.config, e.Name()))
			}
		}
	}
	var configs []*clusteripam.Config
	for _, file := range files {
		config, err := readNetwork(file)
		if err != nil {
			return nil, fmt.Errorf("%w; name a conflist, or its directory, with --config", err)
		}
		if config != nil && (o.network == "" || o.network == config.Network) {
			configs = append(configs, config)
		}
	}
	if len(configs) == 0 {
		return nil, fmt.Errorf("no matching network in %s uses %s; check --config and --network", o.config, clusteripam.PluginName)
	}
	return configs, nil
}

func readNetwork(file string) (*clusteripam.Config, error) {
	data, err := textfile.Read(file)
	if err != nil {
		return nil, err
	}
	var list entry
	if err := json.Unmarshal(data, &list); err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	if list.ipam() == nil {
		return nil, nil
	}
	input, err := json.Marshal(entry{Name: list.Name, IPAM: list.ipam()})
	if err != nil {
		return nil, err
	}
	config, err := clusteripam.ParseConfig(input)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", file, err)
	}
	return config, nil
}
