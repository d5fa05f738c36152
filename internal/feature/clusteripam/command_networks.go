package clusteripam

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// networks returns the chosen networks that use this plugin: at least one.
func (c *commands) networks() ([]*Config, error) {
	const fix = "name a conflist, or its directory, with --config"
	if err := c.Named.Check(); err != nil {
		return nil, err
	}
	files, sources, err := c.conflists()
	if err != nil {
		return nil, fmt.Errorf("%w; %s", err, fix)
	}
	var configs []*Config
	for _, f := range files {
		cfg, err := networkOf(f)
		if err != nil {
			return nil, fmt.Errorf("%w; %s", err, fix)
		}
		if cfg == nil {
			continue
		}
		chosen := c.network == "" || c.network == cfg.Network
		// As in Nomad, the first file with a network's name counts.
		repeated := slices.ContainsFunc(configs, func(earlier *Config) bool { return earlier.Network == cfg.Network })
		if chosen && !repeated {
			configs = append(configs, cfg)
		}
	}
	if len(configs) == 0 {
		return nil, fmt.Errorf("no matching network in %s uses %s; check --config and --network",
			strings.Join(sources, " or "), PluginName)
	}
	return configs, nil
}

// conflists returns those that --config names, or else Nomad's, and the paths that they come from.
func (c *commands) conflists() (files []*conflist.File, sources []string, err error) {
	if c.config == "" {
		if err := c.Locate(); err != nil {
			return nil, nil, err
		}
		if err := c.Where.RequireConflistDirs(); err != nil {
			return nil, nil, err
		}
		files, err = conflist.Load(c.Features.Schema(), c.Where.NomadConflistDirs)
		return files, c.Where.NomadConflistDirs, err
	}

	sources = []string{c.config}
	info, err := os.Stat(c.config)
	if err != nil {
		return nil, nil, err
	}
	if info.IsDir() {
		files, err = conflist.Load(c.Features.Schema(), sources)
		return files, sources, err
	}
	f, err := conflist.Open(c.Features.Schema(), c.config)
	return []*conflist.File{f}, sources, err
}

// networkOf returns nil if the file does not use this plugin, or if Nomad ignores it. A file
// that is too faulty to tell is an error.
func networkOf(f *conflist.File) (*Config, error) {
	if f.Has(conflist.Ignored) {
		return nil, nil
	}
	if len(f.Plugins) == 0 && f.MayMention(PluginName) {
		return nil, f.Explain(f.Faults[len(f.Faults)-1])
	}
	ipam := f.IPAMOfType(PluginName)
	if ipam == nil {
		return nil, nil
	}
	input := config.Object{}
	config.Set(input, "name", f.Name)
	config.Set(input, "ipam", ipam)
	c, err := ParseConfig(config.Marshal(input))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", f.Path, err)
	}
	return c, nil
}
