package model

// NSID is the host namespace's number for another network namespace. The kernel
// answers requests that name one for as long as anything holds that namespace,
// with or without a path to it.
type NSID int32

// NoNSID is the number of a namespace that has none.
const NoNSID NSID = -1

// Sandbox identifies a container's network namespace until the next boot.
type Sandbox struct {
	// Path is where the namespace was. It may since have been removed or reused.
	Path string `json:"path"`
	NSID NSID   `json:"nsid"`
	// Cookie tells apart the namespaces that had one reusable NSID in turn.
	Cookie uint64 `json:"cookie,omitempty"`
}

// NoSandbox stands for a namespace that is unknown or gone.
var NoSandbox = Sandbox{NSID: NoNSID}

// Is reports whether both are the same namespace, by whatever path.
func (s Sandbox) Is(o Sandbox) bool {
	return s.NSID != NoNSID && s.NSID == o.NSID && s.Cookie == o.Cookie
}
