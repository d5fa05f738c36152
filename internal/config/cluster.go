package config

import "nomad-bridge-cni/internal/model"

// Cluster is the "cluster" key, with its defaults filled in.
type Cluster struct {
	model.Cluster
	// Interface is empty for the link of the default route.
	Interface string
	Nomad     NomadAPI
	// PolicyVariable is the path of the Nomad Variable whose text the agent keeps in the
	// network's policy file, or empty.
	PolicyVariable string
}

// NomadAPI says how the agent reaches Nomad.
type NomadAPI struct {
	Address, TokenFile, Namespace         string
	CAFile, CertFile, KeyFile, ServerName string
}
