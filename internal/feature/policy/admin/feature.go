package admin

// Feature is the network policy, as the programs list it.
type Feature struct{}
