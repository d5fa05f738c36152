package model

// LinkID identifies a link within its namespace.
type LinkID struct {
	Name  string `json:"name"`
	Index int    `json:"index,omitempty"`
	MAC   string `json:"mac,omitempty"`
}

// Link is a link as the kernel reports it.
type Link struct {
	LinkID
	Kind string
	// Alias is a text that the kernel keeps with the link.
	Alias string
	// Up is the administrator's switch. Running says that the link passes packets.
	Up, Running bool
	MTU         int
	// Master is the index of the bridge that the link is a port of.
	Master int
	// Parent is the index of a veth's other end, or of a macvlan's lower link.
	Parent int
	// ParentNS is the namespace of Parent, or NoNSID if that is the link's own.
	ParentNS NSID
}
