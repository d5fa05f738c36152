package conflist

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
)

// FaultKind says what becomes of a file.
type FaultKind string

// The kinds of fault.
const (
	// Invalid is a file that cannot be understood, or that an ADD would refuse.
	Invalid FaultKind = "invalid"
	// Unloadable is a file whose meaning is clear, but on which Nomad fails.
	Unloadable FaultKind = "unloadable"
	// Ignored is a file that Nomad passes over.
	Ignored FaultKind = "ignored"
	// Duplicate is a file whose network's name an earlier file has.
	Duplicate FaultKind = "duplicate"
)

// Fault is something wrong with a file.
type Fault struct {
	Kind FaultKind
	Position
	Cause, Fix string
}

// File is a conflist, or the configuration of a single plugin.
type File struct {
	Path             string
	Name, CNIVersion string
	Plugins          []config.Object
	// Network is this plugin's entry. It is nil if there is none, or no valid one.
	Network *config.Network
	Faults  []Fault

	doc    *document
	schema config.Schema
	// single means that the file is one plugin's configuration, not a list.
	single bool
}

// Parse never fails: what is wrong is in Faults.
func Parse(schema config.Schema, path string, data []byte) *File {
	f := &File{Path: path, schema: schema}
	if len(data) > config.MaxInput {
		f.fail(Invalid, "", fmt.Sprintf("the file exceeds the limit of %d MiB", config.MaxInput>>20), "make it smaller")
		return f
	}
	var fault *Fault
	f.doc, fault = parseDocument(data)
	if fault != nil {
		f.Faults = []Fault{*fault}
		return f
	}
	for _, flaw := range f.doc.flaws {
		flaw.Fix = "save it as plain JSON in UTF-8"
		f.Faults = append(f.Faults, flaw)
	}
	isList := f.readList()
	if !isList || f.Own() < 0 {
		return f
	}
	network, err := f.schema.FromObject(f.entry(f.Plugins[f.Own()], f.CNIVersion))
	if err != nil {
		f.refuse(config.FaultOf(err))
		return f
	}
	f.Network = network
	return f
}

func (f *File) fail(kind FaultKind, field, cause, fix string) {
	f.Faults = append(f.Faults, Fault{kind, f.Locate(field), cause, fix})
}

// refuse notes a fault in this plugin's entry.
func (f *File) refuse(fault *config.Error) {
	field := fault.Field
	if field != "name" && field != "cniVersion" {
		field = f.Field(f.Own()) + "." + field
	}
	f.fail(Invalid, field, fault.Problem(), cmp.Or(fault.Fix, "correct the file there"))
}

// readList reads the keys that a runtime reads, and reports whether they are valid. Unlike a
// plugin, a runtime matches keys exactly.
func (f *File) readList() bool {
	top := config.Object{}
	for _, m := range f.doc.members() {
		top[m.key] = json.RawMessage(strings.TrimSpace(string(m.value)))
	}
	var versions []string
	switch {
	case json.Unmarshal(top["name"], &f.Name) != nil || f.Name == "":
		f.fail(Invalid, "name", "the network has no name", `give it one, as in "name": "apps", with the key in lower case`)
		return false
	case top["cniVersion"] != nil && json.Unmarshal(top["cniVersion"], &f.CNIVersion) != nil:
		f.fail(Invalid, "cniVersion", "cniVersion is not a string", `write it like "1.0.0"`)
		return false
	case top["cniVersions"] != nil && json.Unmarshal(top["cniVersions"], &versions) != nil:
		f.fail(Invalid, "cniVersions", "cniVersions is not a list of strings", `write it like ["1.0.0"]`)
		return false
	case top["plugins"] == nil && top.Has("type"):
		f.single = true
		f.Plugins = []config.Object{top}
	case json.Unmarshal(top["plugins"], &f.Plugins) != nil || len(f.Plugins) == 0:
		f.Plugins = nil
		const fix = `give it one, as in "plugins": [{"type": "` + config.PluginName + `"}]`
		f.fail(Invalid, "plugins", "the network has no list of plugins", fix)
		return false
	}
	for _, version := range versions {
		if slices.Contains(chain.Versions(), version) {
			f.CNIVersion = max(f.CNIVersion, version)
		}
	}
	for i, plugin := range f.Plugins {
		if plugin.Type() == "" {
			f.fail(Invalid, f.Field(i)+".type", "a plugin has no type", `name its program, as in "type": "bridge"`)
			return false
		}
	}
	return true
}

// entry returns a plugin's configuration as a runtime would pass it.
func (f *File) entry(plugin config.Object, version string) config.Object {
	plugin = maps.Clone(plugin)
	config.Set(plugin, "name", f.Name)
	config.Set(plugin, "cniVersion", version)
	return plugin
}

// Own returns the index of this plugin's entry, or -1.
func (f *File) Own() int {
	return slices.IndexFunc(f.Plugins, func(p config.Object) bool { return p.Type() == config.PluginName })
}

// Field names a plugin's entry for Locate.
func (f *File) Field(plugin int) string {
	if f.single {
		return ""
	}
	return fmt.Sprintf("plugins[%d]", plugin)
}

// Locate returns where a field such as "plugins[0].ipam" is, or else the nearest
// thing around it.
func (f *File) Locate(field string) Position {
	if f.doc == nil {
		return Position{}
	}
	return f.doc.locate(field)
}

// Place writes a position as compilers do.
func (f *File) Place(at Position) string {
	if at.Line == 0 {
		return f.Path
	}
	return fmt.Sprintf("%s:%d:%d", f.Path, at.Line, at.Column)
}

// Explain returns a fault as an error.
func (f *File) Explain(fault Fault) error {
	return fmt.Errorf("%s: %s; %s", f.Place(fault.Position), fault.Cause, fault.Fix)
}

// InForce reports whether a runtime would serve the file's network from it.
func (f *File) InForce() bool { return len(f.Faults) == 0 }

// Has reports whether the file has a fault of that kind.
func (f *File) Has(kind FaultKind) bool {
	return slices.ContainsFunc(f.Faults, func(fault Fault) bool { return fault.Kind == kind })
}

// Understood reports whether the file's meaning is clear, whatever Nomad makes of it.
func (f *File) Understood() bool { return !f.Has(Invalid) && len(f.Plugins) > 0 }

// MayMention reports whether the file has a word in it, or cannot be read as a JSON object.
func (f *File) MayMention(word string) bool {
	return f.doc == nil || bytes.Contains(f.doc.text, []byte(word))
}

// EntryWithIPAM returns the first of the plugins and their delegates whose ipam has that type, or nil.
func (f *File) EntryWithIPAM(pluginType string) config.Object {
	return entryWithIPAM(f.Plugins, pluginType)
}

func entryWithIPAM(entries []config.Object, pluginType string) config.Object {
	for _, entry := range entries {
		if IPAMOf(entry).Type() == pluginType {
			return entry
		}
		if found := entryWithIPAM(valueOf[[]config.Object](entry, "delegates"), pluginType); found != nil {
			return found
		}
	}
	return nil
}

// LeaseDirs returns where host-local keeps the network's leases. It asks less of
// a stock file than Wrapped does.
func (f *File) LeaseDirs() (dirs []ipam.Dir) {
	if f.Network != nil {
		for _, d := range f.Network.Delegates {
			if d.Link != nil && d.Link.IPAM.LeaseDir != "" {
				dirs = append(dirs, ipam.Dir(d.Link.IPAM.LeaseDir))
			}
		}
	}
	for _, plugin := range f.Plugins {
		// Runtimes refuse a name that is not safe in a path.
		if entry := IPAMOf(plugin); entry.Type() == config.HostLocal && f.Name == config.SafeID(f.Name) {
			dirs = append(dirs, ipam.Dir(filepath.Join(cmp.Or(valueOf[string](entry, "dataDir"), config.DataDir), f.Name)))
		}
	}
	// A relative one depends on the runtime's working directory.
	return slices.DeleteFunc(dirs, func(dir ipam.Dir) bool { return !filepath.IsAbs(string(dir)) })
}

// IPAMOf returns an entry's ipam object, or nil.
func IPAMOf(entry config.Object) config.Object { return valueOf[config.Object](entry, "ipam") }

// Declares reports whether an entry asks the runtime for a capability.
func Declares(entry config.Object, capability string) bool {
	return valueOf[map[string]bool](entry, "capabilities")[capability]
}

// valueOf returns the zero value for a key that is absent or of another type.
func valueOf[T any](o config.Object, key string) (value T) {
	if raw, ok := o.Lookup(key); ok {
		_ = json.Unmarshal(raw, &value)
	}
	return value
}
