package cli

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/clusteripam"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// networks returns the chosen networks that use this plugin: at least one.
func (o *options) networks() ([]*clusteripam.Config, error) {
	const fix = "name a conflist, or its directory, with --config"
	if err := o.Named.Check(); err != nil {
		return nil, err
	}
	files, sources, err := o.conflists()
	if err != nil {
		return nil, fmt.Errorf("%w; %s", err, fix)
	}
	var configs []*clusteripam.Config
	for _, f := range files {
		c, err := networkOf(f)
		if err != nil {
			return nil, fmt.Errorf("%w; %s", err, fix)
		}
		if c == nil {
			continue
		}
		chosen := o.network == "" || o.network == c.Network
		// As in Nomad, the first file with a network's name counts.
		repeated := slices.ContainsFunc(configs, func(earlier *clusteripam.Config) bool { return earlier.Network == c.Network })
		if chosen && !repeated {
			configs = append(configs, c)
		}
	}
	if len(configs) == 0 {
		return nil, fmt.Errorf("no matching network in %s uses %s; check --config and --network",
			strings.Join(sources, " or "), clusteripam.PluginName)
	}
	return configs, nil
}

// conflists returns those that --config names, or else Nomad's, and the paths that they come from.
func (o *options) conflists() (files []*conflist.File, sources []string, err error) {
	if o.config == "" {
		if err := o.Locate(); err != nil {
			return nil, nil, err
		}
		if err := o.Where.RequireConflistDirs(); err != nil {
			return nil, nil, err
		}
		files, err = conflist.Load(o.Features.Schema(), o.Where.NomadConflistDirs)
		return files, o.Where.NomadConflistDirs, err
	}

	sources = []string{o.config}
	info, err := os.Stat(o.config)
	if err != nil {
		return nil, nil, err
	}
	if info.IsDir() {
		files, err = conflist.Load(o.Features.Schema(), sources)
		return files, sources, err
	}
	f, err := conflist.Open(o.Features.Schema(), o.config)
	return []*conflist.File{f}, sources, err
}

// networkOf returns nil if the file does not use this plugin, or if Nomad ignores it. A file
// that is too faulty to tell is an error.
func networkOf(f *conflist.File) (*clusteripam.Config, error) {
	if f.Has(conflist.Ignored) {
		return nil, nil
	}
	if len(f.Plugins) == 0 && f.MayMention(clusteripam.PluginName) {
		return nil, f.Explain(f.Faults[len(f.Faults)-1])
	}
	ipam := f.IPAMOfType(clusteripam.PluginName)
	if ipam == nil {
		return nil, nil
	}
	input := config.Object{}
	config.Set(input, "name", f.Name)
	config.Set(input, "ipam", ipam)
	c, err := clusteripam.ParseConfig(config.Marshal(input))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", f.Path, err)
	}
	return c, nil
}
