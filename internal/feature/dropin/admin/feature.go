package admin

import "nomad-bridge-cni/internal/feature/dropin"

// Feature is the drop-in, as the programs list it.
type Feature struct{ dropin.Feature }
