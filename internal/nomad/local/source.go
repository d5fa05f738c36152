package local

import (
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Source is a feature whose own settings describe ways to Nomad, which other features may use too.
type Source interface {
	NomadConfigs(files []*conflist.File, where conflist.Locations) []nomad.Config
}
