package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/clusteripam"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/nomad/conflist"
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

// sources returns the conflist or the directories that the networks are taken from.
func (o *options) sources() ([]string, error) {
	if o.config != "" {
		_, err := os.Stat(o.config)
		return []string{o.config}, err
	}
	where := conflist.Locate(o.named, os.Getenv)
	return where.NomadConflistDirs, where.RequireConflistDirs()
}

// conflistsAt returns the conflists in a directory, or path itself if it is a file.
func conflistsAt(path string) []string {
	entries, err := os.ReadDir(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return []string{path}
	}
	var files []string
	for _, e := range entries {
		if slices.Contains([]string{".conflist", ".conf", ".json"}, filepath.Ext(e.Name())) {
			files = append(files, filepath.Join(path, e.Name()))
		}
	}
	return files
}

// networks returns the chosen networks that use this plugin: at least one.
func (o *options) networks() ([]*clusteripam.Config, error) {
	const fix = "name a conflist, or its directory, with --config"
	err := o.named.Check()
	if err != nil {
		return nil, err
	}
	sources, err := o.sources()
	if err != nil {
		return nil, fmt.Errorf("%w; %s", err, fix)
	}
	var files []string
	for _, source := range sources {
		files = append(files, conflistsAt(source)...)
	}
	var configs []*clusteripam.Config
	for _, file := range files {
		config, err := readNetwork(file)
		if err != nil {
			return nil, fmt.Errorf("%w; %s", err, fix)
		}
		if config == nil {
			continue
		}
		chosen := o.network == "" || o.network == config.Network
		// As in Nomad, the first file with a network's name counts.
		repeated := slices.ContainsFunc(configs, func(c *clusteripam.Config) bool { return c.Network == config.Network })
		if chosen && !repeated {
			configs = append(configs, config)
		}
	}
	if len(configs) == 0 {
		return nil, fmt.Errorf("no matching network in %s uses %s; check --config and --network", strings.Join(sources, " or "), clusteripam.PluginName)
	}
	return configs, nil
}

func readNetwork(file string) (*clusteripam.Config, error) {
	data, err := files.ReadText(file)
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
