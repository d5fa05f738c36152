package chain

import "encoding/json"

// Step is one plugin of a list.
type Step struct {
	// Type is the name of the plugin's binary.
	Type   string `json:"type"`
	IfName string `json:"ifName"`
	// Args is the plugin's CNI_ARGS.
	Args string `json:"args,omitempty"`
	// Config is the plugin's JSON configuration, with its name and
	// runtimeConfig. The Runner adds cniVersion and prevResult.
	Config json.RawMessage `json:"config"`
	// Fresh leaves out prevResult on ADD, for plugins that would mistake an
	// earlier interface or address for their own.
	Fresh bool `json:"fresh,omitempty"`
}

// Versions returns the specification versions that a Runner speaks, oldest
// first. They also sort that way as strings.
func Versions() []string {
	return []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"}
}
