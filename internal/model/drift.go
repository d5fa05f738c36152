package model

import (
	"fmt"
	"strings"
)

// DriftKind is the way in which the host differs from the desired state.
type DriftKind string

// The kinds of drift in rules.
const (
	Missing    DriftKind = "missing"
	Duplicated DriftKind = "duplicated"
	Stale      DriftKind = "stale"
	Shadowed   DriftKind = "shadowed"
	// OrderDrift is an accept of ours that comes before another program's drops.
	OrderDrift DriftKind = "order"
)

// The other kinds of drift.
const (
	LinkDrift       DriftKind = "link"
	SysctlDrift     DriftKind = "sysctl"
	LeaseDrift      DriftKind = "lease"
	UnfinishedDrift DriftKind = "unfinished"
	FirewalldDrift  DriftKind = "firewalld"
	// NamespaceDrift is an allocation that a restart of dockerd has put in a new namespace.
	NamespaceDrift DriftKind = "namespace"
)

// DriftKinds lists the kinds that the core reports. A feature may have more.
var DriftKinds = []DriftKind{
	Missing, Duplicated, Stale, Shadowed, OrderDrift,
	LinkDrift, SysctlDrift, LeaseDrift, UnfinishedDrift, FirewalldDrift, NamespaceDrift,
}

// Drift is one difference between the host and the desired state.
type Drift struct {
	Kind DriftKind `json:"kind"`
	What string    `json:"what"`
}

// Summarize describes the first few differences on one line.
func Summarize(drift []Drift) string {
	const most = 3
	var texts []string
	for _, d := range drift[:min(len(drift), most)] {
		texts = append(texts, string(d.Kind)+": "+d.What)
	}
	if len(drift) > most {
		texts = append(texts, fmt.Sprintf("and %d more", len(drift)-most))
	}
	return strings.Join(texts, "; ")
}

// CountKinds returns how many differences there are of each kind.
func CountKinds(drift []Drift) map[DriftKind]int {
	counts := map[DriftKind]int{}
	for _, d := range drift {
		counts[d.Kind]++
	}
	return counts
}
