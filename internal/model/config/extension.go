package config

// Extension is a feature's share of a conflist: some keys of our entry, and their validation. The
// package comment says how to write one.
type Extension interface {
	// Keys returns the names of its keys.
	Keys() []string
	// ReadKeys reads them, after the core's simple keys and before the delegates. It keeps what it
	// finds with n.AddSettings, and may set the fields of n that are meant for extensions.
	ReadKeys(r Reader, n *Network)
	// CheckKeys finds the faults that involve the delegates as well.
	CheckKeys(r Reader, n *Network)
}

// NoKeys is the Extension of a feature that has none.
type NoKeys struct{}

// Keys implements Extension.
func (NoKeys) Keys() []string { return nil }

// ReadKeys implements Extension.
func (NoKeys) ReadKeys(Reader, *Network) {}

// CheckKeys implements Extension.
func (NoKeys) CheckKeys(Reader, *Network) {}

// Schema parses configurations that may have the keys of these extensions. A nil one knows only
// the core's keys.
type Schema []Extension

// ExtensionKeys returns the keys of all the extensions.
func (schema Schema) ExtensionKeys() (keys []string) {
	for _, extension := range schema {
		keys = append(keys, extension.Keys()...)
	}
	return keys
}

// Settings is what an Extension has read from its keys.
type Settings interface {
	// Key returns the key that they come from.
	Key() string
}

// AddSettings keeps an extension's settings with the network.
func (n *Network) AddSettings(settings Settings) { n.settings = append(n.settings, settings) }

// SettingsOf returns the network's settings of type S, or the zero value if it has none.
func SettingsOf[S Settings](n *Network) (none S) {
	for _, settings := range n.settings {
		if found, ok := settings.(S); ok {
			return found
		}
	}
	return none
}
