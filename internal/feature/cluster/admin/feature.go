package admin

import "nomad-bridge-cni/internal/feature/cluster"

// Feature is the cluster network, as the programs list it.
type Feature struct{ cluster.Feature }
