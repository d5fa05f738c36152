package admin

// Feature is the cluster network, as the programs list it.
type Feature struct{}
