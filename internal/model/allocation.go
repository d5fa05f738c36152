package model

import "strings"

// IsAllocation reports whether a container ID has the form of a Nomad allocation's, which is a UUID
// in lower case.
func IsAllocation(id string) bool {
	const form = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx"
	if len(id) != len(form) {
		return false
	}
	for i := range len(form) {
		allowed := "0123456789abcdef"
		if form[i] == '-' {
			allowed = "-"
		}
		if strings.IndexByte(allowed, id[i]) < 0 {
			return false
		}
	}
	return true
}

// InNomadsNetns reports whether Nomad itself has made the attachment's namespace, as it
// does for every task driver but Docker.
func (a *Attachment) InNomadsNetns() bool {
	path := strings.TrimPrefix(a.Sandbox.Path, "/var")
	name, isNamed := strings.CutPrefix(path, "/run/netns/")
	return isNamed && IsAllocation(name)
}
