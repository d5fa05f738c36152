package clusteripam

import (
	"cmp"
	"fmt"
	"maps"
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
	configs, err := networksOf(files)
	if err != nil {
		return nil, fmt.Errorf("%w; %s", err, fix)
	}
	configs = slices.DeleteFunc(configs, func(cfg *Config) bool { return c.network != "" && c.network != cfg.Network })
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

// networksOf returns the networks that use this plugin, and an error for the first file that is too faulty to tell.
func networksOf(files []*conflist.File) (configs []*Config, fault error) {
	for _, f := range files {
		cfg, err := networkOf(f)
		fault = cmp.Or(fault, err)
		if cfg == nil {
			continue
		}
		// As in Nomad, the first file with a network's name counts.
		repeated := slices.ContainsFunc(configs, func(earlier *Config) bool { return earlier.Network == cfg.Network })
		if !repeated {
			configs = append(configs, cfg)
		}
	}
	return configs, fault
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
	entry := f.EntryWithIPAM(PluginName)
	if entry == nil {
		return nil, nil
	}
	input := maps.Clone(entry)
	config.Set(input, "name", f.Name)
	c, err := ParseConfig(config.Marshal(input))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", f.Path, err)
	}
	return c, nil
}
