package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/cnierr"
)

// DropInFile holds the settings that a conflist built into Nomad has no place for.
const DropInFile = "/etc/nomad-bridge-cni/drop-in.json"

// NomadAdminChain is where Nomad itself accepts traffic to its bridge.
const NomadAdminChain = "NOMAD-ADMIN"

// DropInSteps are the plugins that this binary can stand in for, in the order of
// Nomad's built-in conflist.
var DropInSteps = []string{TypeLoopback, TypeBridge, TypeFirewall, TypePortmap}

// settingKeys are those of our keys that the runtime's conflist does not decide.
var settingKeys = []string{"backend", "portConflict", "ingress", "allowFrom", "mtuFrom", "lockTimeout", "timeout", "logFile", "logLevel"}

// Settings is the content of DropInFile.
type Settings struct {
	// Options holds what can be read of them even if the file is faulty.
	Options
	MTUFrom string
	// Keys is nil if the file is faulty, for the reason Err.
	Keys Object
	Err  error
}

// ParseSettings validates the content of DropInFile, which may be empty.
func ParseSettings(data []byte) Settings {
	if len(bytes.TrimSpace(data)) == 0 {
		data = []byte("{}")
	}
	keys, sample, err := readSettings(data)
	if err != nil {
		return Settings{Options: OptionsOf(data), Err: cnierr.Config.Errorf("%s: %w", DropInFile, err)}
	}
	return Settings{Options: sample.Options, MTUFrom: sample.MTUFrom, Keys: keys}
}

// readSettings returns the file's keys, and the default network under them.
func readSettings(data []byte) (Object, *Network, error) {
	keys, err := ParseObject(data)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok { // its own message blames a conflist
		line, column := Position(data, int(syntax.Offset)-1)
		err = fmt.Errorf("malformed JSON at line %d, column %d: %w", line, column, syntax)
	}
	if err != nil {
		return nil, nil, err
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		meant := Suggest(key)
		if among(runtimeKeys, key) || among(delegateKeys, key) || (meant != "" && !slices.Contains(settingKeys, meant)) {
			return nil, nil, fmt.Errorf("%s: cannot be set here; the file takes %s", key, strings.Join(settingKeys, ", "))
		}
	}
	sample := maps.Clone(keys)
	Set(sample, "name", "nomad")
	Set(sample, "cniVersion", "1.0.0")
	n, err := FromObject(sample)
	return keys, n, err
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
