package model

// DriftKind is the way in which the host differs from the desired state.
type DriftKind string

// The kinds of drift. The first four concern rules.
const (
	Missing    DriftKind = "missing"
	Duplicated DriftKind = "duplicated"
	Stale      DriftKind = "stale"
	Shadowed   DriftKind = "shadowed"

	LinkDrift       DriftKind = "link"
	SysctlDrift     DriftKind = "sysctl"
	LeaseDrift      DriftKind = "lease"
	UnfinishedDrift DriftKind = "unfinished"
)

// Drift is one difference between the host and the desired state.
type Drift struct {
	Kind DriftKind `json:"kind"`
	What string    `json:"what"`
}
