package conflist

import (
	"slices"

	"nomad-bridge-cni/internal/model/config"
)

// ShapedLater reports whether a network's conflist chains the bandwidth plugin after this one, in a way
// that may limit what a container sends. known is false if no conflist of that network is found.
func (l Locations) ShapedLater(network string) (shaped, known bool) {
	files, _ := l.Conflists() // After an error there are none.
	at := slices.IndexFunc(files, func(f *File) bool { return f.Name == network && f.Own() >= 0 })
	if at < 0 {
		return false, false
	}
	later := files[at].Plugins[files[at].Own()+1:]
	return slices.ContainsFunc(later, func(plugin config.Object) bool {
		return plugin.Type() == "bandwidth" && (plugin.Has("egressRate") || plugin.Has("capabilities"))
	}), true
}
