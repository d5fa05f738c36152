package model

// SysctlChange is a sysctl of the whole host, or of a link that is not ours, that we have
// changed. Only `reset` turns it back.
type SysctlChange struct {
	Key  string `json:"key"`
	From string `json:"from"`
	To   string `json:"to"`
}
