package config

import (
	"maps"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/cnierr"
)

// DropInFile holds the settings that a conflist built into Nomad has no place for.
const DropInFile = "/etc/nomad-bridge-cni/drop-in.json"

// DropInSteps are the plugins that this binary can stand in for, in the order of
// Nomad's built-in conflist.
var DropInSteps = []string{TypeLoopback, TypeBridge, TypeFirewall, TypePortmap}

// ParseSettings validates the content of DropInFile, which may be empty.
func ParseSettings(data []byte) (Object, error) {
	text := strings.TrimSpace(strings.TrimPrefix(string(data), "\ufeff"))
	if text == "" {
		return Object{}, nil
	}
	settings, err := ParseObject([]byte(text))
	if err != nil {
		return nil, cnierr.Config.Errorf("%s: %w", DropInFile, err)
	}
	for _, key := range slices.Concat([]string{"delegates", "bridge", "subnets", "advertise", "hostAccess", "capabilities"}, runtimeKeys) {
		if settings.Has(key) {
			return nil, cnierr.Config.Errorf("%s: %s: comes from the runtime's own conflist; remove it here", DropInFile, key)
		}
	}
	sample := maps.Clone(settings)
	Set(sample, "name", "nomad")
	Set(sample, "cniVersion", "1.0.0")
	if _, err := FromObject(sample); err != nil {
		return nil, cnierr.Config.Errorf("%s: %w", DropInFile, err)
	}
	return settings, nil
}

// Type returns the plugin type of an entry.
func (o Object) Type() string {
	var err error
	return read(reader{o, "", &err}, "type", "")
}

// Name returns the network name in a plugin's input, or "" if it has no valid one.
func (o Object) Name() string {
	var err error
	if name := read(reader{o, "", &err}, "name", ""); isName(name, maxName) {
		return name
	}
	return ""
}

// WithStep returns the entries of a drop-in list with that of input in its place.
// The bridge entry is always first. The others lose what differs between calls.
func WithStep(entries []Object, input Object) []Object {
	entry := maps.Clone(input)
	entry.Delete("name", "cniVersion", "prevResult", "cni.dev/valid-attachments", "cni.dev/attachments")
	if entry.Type() != TypeBridge {
		entry.Delete("runtimeConfig", "args")
	}
	entries = append(slices.DeleteFunc(slices.Clone(entries), func(o Object) bool { return o.Type() == entry.Type() }), entry)
	slices.SortFunc(entries, func(a, b Object) int {
		return slices.Index(DropInSteps, a.Type()) - slices.Index(DropInSteps, b.Type())
	})
	return entries
}

// Assemble returns the network that a drop-in list amounts to, as if its entries
// stood under "delegates" and input were the call for our own entry.
func Assemble(settings Object, entries []Object, input Object) (*Network, error) {
	o := Object{}
	maps.Copy(o, settings)
	for _, key := range []string{"name", "cniVersion", "prevResult", "args", "cni.dev/valid-attachments", "cni.dev/attachments"} {
		if value, ok := input.Lookup(key); ok {
			o[key] = value
		}
	}
	runtime := Object{}
	for _, source := range []Object{entries[0], input} {
		raw, _ := source.Lookup("runtimeConfig")
		capabilities, _ := ParseObject(raw)
		if source.Type() != TypePortmap {
			capabilities.Delete("portMappings")
		}
		maps.Copy(runtime, capabilities)
	}
	Set(o, "runtimeConfig", runtime)
	Set(o, "delegates", entries)
	n, err := FromObject(o)
	if n != nil {
		n.Stepwise = true
	}
	return n, err
}
