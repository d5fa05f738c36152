package admin

// Feature is the drop-in, as the programs list it.
type Feature struct{}
