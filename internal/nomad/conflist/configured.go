package conflist

import (
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// Provider is a feature that configures networks without a conflist, from a file of its own.
type Provider interface {
	ReadSettings(config.Schema) Settings
}

// Settings is what a Provider's file says.
type Settings struct {
	File string
	// Keys has the file's keys, in a network that has the defaults for all else. It is nil if
	// the file is faulty, for the reason Err.
	Keys *config.Network
	Err  error
	// Absent means that the file is missing or empty, so that Keys has only defaults.
	Absent bool
	// Serves reports whether a stored network was configured from the file.
	Serves func(model.Network) bool
	// BuiltIn describes Nomad's built-in network under Keys. It must not be called after Err.
	BuiltIn func(Locations) (*config.Network, error)
}

// Configuration is everything on disk that configures this plugin's networks.
type Configuration struct {
	Files    []*File
	Settings []Settings
	where    Locations
}

// Conflists loads those in ConflistDirs.
func (l Locations) Conflists() ([]*File, error) { return Load(l.Schema, l.ConflistDirs) }

// Configuration adds the providers' settings to conflists that have been loaded.
func (l Locations) Configuration(files []*File) Configuration {
	c := Configuration{Files: files, where: l}
	for _, provider := range l.Providers {
		c.Settings = append(c.Settings, provider.ReadSettings(l.Schema))
	}
	return c
}

// Configured is a network, with the place where the operator has configured it.
type Configured struct {
	*config.Network
	// File is its conflist, or a provider's settings.
	File string
	// BuiltIn means that this is Nomad's own network, which has no conflist.
	BuiltIn bool
}

// NetworksWith returns the networks that use one of this plugin's keys, as uses tells. faults
// has, by path, what is wrong with each file that may describe such a network.
func (c Configuration) NetworksWith(key string, uses func(*config.Network) bool) (networks []Configured, faults map[string]error) {
	faults = map[string]error{}
	for _, f := range c.Files {
		switch {
		case f.InForce() && f.Network != nil && uses(f.Network):
			networks = append(networks, Configured{Network: f.Network, File: f.Path})
		case !f.InForce() && f.mayHave(key):
			faults[f.Path] = f.Explain(f.Faults[0])
		}
	}
	for _, s := range c.Settings {
		if s.Err != nil {
			faults[s.File] = s.Err
			continue
		}
		if !uses(s.Keys) {
			continue
		}
		n, err := s.BuiltIn(c.where)
		if err != nil {
			faults[s.File] = err
			continue
		}
		networks = append(networks, Configured{Network: n, File: s.File, BuiltIn: true})
	}
	return networks, faults
}

// mayHave reports whether this plugin's entry has a key, or the file is too damaged to tell.
func (f *File) mayHave(key string) bool {
	if len(f.Plugins) == 0 {
		return true
	}
	return f.Own() >= 0 && f.Plugins[f.Own()].Has(key)
}

// SettingsOf returns those that a stored network was configured from, or nil for a conflist's network.
func (c Configuration) SettingsOf(stored model.Network) *Settings {
	for i, s := range c.Settings {
		if s.Serves(stored) {
			return &c.Settings[i]
		}
	}
	return nil
}
