package model

import "strings"

// IsAllocation reports whether a container ID has the form of a Nomad allocation's.
func IsAllocation(id string) bool {
	const form = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx"
	for i := range min(len(id), len(form)) {
		if id[i] == '-' != (form[i] == '-') || !strings.ContainsRune("-0123456789abcdef", rune(id[i])) {
			return false
		}
	}
	return len(id) == len(form)
}

// InNomadsNetns reports whether Nomad itself has made the attachment's namespace, as it
// does for every task driver but Docker.
func (a *Attachment) InNomadsNetns() bool {
	id, named := strings.CutPrefix(strings.TrimPrefix(a.Sandbox.Path, "/var"), "/run/netns/")
	return named && IsAllocation(id)
}
