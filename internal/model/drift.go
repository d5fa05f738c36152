package model

// DriftKind is the way in which the host differs from the desired state.
type DriftKind string

// The kinds of drift. The first five concern rules.
const (
	Missing    DriftKind = "missing"
	Duplicated DriftKind = "duplicated"
	Stale      DriftKind = "stale"
	Shadowed   DriftKind = "shadowed"
	// OrderDrift is an accept of ours that comes before another program's drops.
	OrderDrift DriftKind = "order"

	LinkDrift       DriftKind = "link"
	SysctlDrift     DriftKind = "sysctl"
	LeaseDrift      DriftKind = "lease"
	UnfinishedDrift DriftKind = "unfinished"
	FirewalldDrift  DriftKind = "firewalld"
	// PolicyDrift is a policy file that has changed since it was read.
	PolicyDrift DriftKind = "policy"
)

// DriftKinds lists them all.
var DriftKinds = []DriftKind{Missing, Duplicated, Stale, Shadowed, OrderDrift, LinkDrift, SysctlDrift, LeaseDrift, UnfinishedDrift, FirewalldDrift, PolicyDrift}

// Drift is one difference between the host and the desired state.
type Drift struct {
	Kind DriftKind `json:"kind"`
	What string    `json:"what"`
}
