package conflist

import (
	"slices"
)

// Shaping says whether the bandwidth plugin is chained after this one, and limits what a container sends.
type Shaping int

const (
	// ShapingUnknown means that no conflist of the network has been found.
	ShapingUnknown Shaping = iota
	// Unshaped means that it does not.
	Unshaped
	// ShapedOnRequest means that it does so if the runtime asks for it.
	ShapedOnRequest
	// Shaped means that it does so for every container.
	Shaped
)

// ShapingOf looks it up in a network's conflist.
func (l Locations) ShapingOf(network string) Shaping {
	files, _ := l.Conflists() // After an error there are none.
	at := slices.IndexFunc(files, func(f *File) bool { return f.Name == network && f.Own() >= 0 })
	if at < 0 {
		return ShapingUnknown
	}
	for _, plugin := range files[at].Plugins[files[at].Own()+1:] {
		rate, hasRate := plugin.Lookup("egressRate")
		switch {
		case plugin.Type() != "bandwidth":
		case hasRate && string(rate) != "0":
			return Shaped
		case plugin.Has("capabilities"):
			return ShapedOnRequest
		}
	}
	return Unshaped
}
