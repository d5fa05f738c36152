package admin

import "nomad-bridge-cni/internal/feature/policy"

// Feature is the network policy, as the programs list it.
type Feature struct{ policy.Feature }
