package nomad

import "nomad-bridge-cni/internal/nomad/conflist"

// User is a feature of the agent that wants the way to Nomad which the agent's flags describe.
type User interface {
	// UseNomad is called once, before any duty starts. config is nil if there are no such flags.
	UseNomad(config *Config)
}

// Source is a feature whose own settings describe ways to Nomad, which other features may use too.
type Source interface {
	NomadConfigs(files []*conflist.File, where conflist.Locations) []Config
}
