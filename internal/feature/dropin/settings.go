package dropin

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// SettingsFile holds the settings that a conflist built into Nomad has no place for.
const SettingsFile = "/etc/nomad-bridge-cni/drop-in.json"

// nomadNetwork is the name of Nomad's built-in network.
const nomadNetwork = "nomad"

// settingKeys returns those of our keys that the runtime's conflist does not decide.
func settingKeys(schema config.Schema) []string {
	return slices.Concat(
		[]string{"backend", "portConflict", "ingress", "allowFrom"},
		schema.ExtensionKeys(),
		[]string{"masquerade", "noMasquerade", "mtuFrom", "builtin", "lockTimeout", "timeout", "logFile", "logLevel"})
}

// Settings is the content of SettingsFile.
type Settings struct {
	// Options holds what can be read of them even if the file is faulty.
	config.Options
	MTUFrom string
	Builtin bool
	// Sample is the default network under the file's keys. It is nil if the file is faulty.
	Sample *config.Network
	// Keys is nil if the file is faulty, for the reason Err.
	Keys config.Object
	Err  error
}

// ParseSettings validates the content of SettingsFile, which may be empty.
func ParseSettings(schema config.Schema, data []byte) Settings {
	if len(bytes.TrimSpace(data)) == 0 {
		data = []byte("{}")
	}
	keys, sample, err := readSettings(schema, data)
	if err != nil {
		return Settings{Options: config.OptionsOf(data), Err: cnierr.Config.Errorf("%s: %w", SettingsFile, err)}
	}
	return Settings{Options: sample.Options, MTUFrom: sample.MTUFrom, Builtin: sample.Builtin, Keys: keys, Sample: sample}
}

// readSettings returns the file's keys, and the default network under them.
func readSettings(schema config.Schema, data []byte) (config.Object, *config.Network, error) {
	keys, err := config.ParseObject(data)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok { // its own message blames a conflist
		line, column := config.Position(data, int(syntax.Offset)-1)
		err = fmt.Errorf("malformed JSON at line %d, column %d: %w", line, column, syntax)
	}
	if err != nil {
		return nil, nil, err
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		meant := schema.Suggest(key)
		if config.OthersKey(key) || (meant != "" && !slices.Contains(settingKeys(schema), meant)) {
			return nil, nil, fmt.Errorf("%s: cannot be set here; the file takes %s", key, strings.Join(settingKeys(schema), ", "))
		}
	}
	sample := maps.Clone(keys)
	config.Set(sample, "name", nomadNetwork)
	config.Set(sample, "cniVersion", "1.0.0")
	n, err := schema.FromObject(sample)
	return keys, n, err
}

// ReadSettings reads the settings file, which need not exist.
func ReadSettings(schema config.Schema) Settings {
	data, err := files.ReadText(SettingsFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return Settings{Options: config.DefaultOptions, Err: cnierr.IO.Wrap(err)}
	}
	return ParseSettings(schema, data)
}
