package desired

import (
	"net/netip"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Part is a feature's share of a Snapshot: its files, as plain data that nobody changes. The core
// carries it along without looking into it, and asks only these two questions.
type Part interface {
	// Needs returns what the feature asks of the core's own rules and links.
	Needs(s Snapshot) Needs
	// AddTo adds what the feature knows of addresses and jobs.
	AddTo(directory *model.Directory, s Snapshot)
}

// Needs is what a feature can ask of the core's own rules and links.
type Needs struct {
	// Joined are groups of subnets whose containers may connect straight to each other, although
	// the subnets are private.
	Joined [][]netip.Prefix
	// Filtered names the bridges whose own traffic must pass the host's forward chains.
	Filtered []string
	// Watched names links that the feature relies on. If one is made anew, the next call compares
	// everything.
	Watched []string
}

// PartOf returns the snapshot's part of type P, or the zero value if it has none.
func PartOf[P Part](s Snapshot) (none P) {
	for _, part := range s.Parts {
		if found, ok := part.(P); ok {
			return found
		}
	}
	return none
}

// WithPart returns the snapshot with part in place of the one of its type.
func (s Snapshot) WithPart(part Part) Snapshot {
	s.Parts = slices.Clone(s.Parts)
	for i, old := range s.Parts {
		if reflect.TypeOf(old) == reflect.TypeOf(part) {
			s.Parts[i] = part
			return s
		}
	}
	s.Parts = append(s.Parts, part)
	return s
}

// Directory returns which job has which address.
func (s Snapshot) Directory() model.Directory {
	directory := model.Directory{Local: map[string][]model.Container{}}
	for _, rec := range s.In(model.Attached) {
		container := model.Container{Addrs: rec.Addrs(), Job: rec.Job.Identity()}
		directory.Local[rec.Network.Name] = append(directory.Local[rec.Network.Name], container)
	}
	for _, part := range s.Parts {
		part.AddTo(&directory, s)
	}
	return directory
}

// needs returns the Needs of all features together.
func (s Snapshot) needs() (all Needs) {
	for _, part := range s.Parts {
		needs := part.Needs(s)
		all.Joined = append(all.Joined, needs.Joined...)
		all.Filtered = model.Union(all.Filtered, needs.Filtered...)
		all.Watched = model.Union(all.Watched, needs.Watched...)
	}
	return all
}
