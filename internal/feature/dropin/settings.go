package dropin

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/textfile"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// settingsFile holds the keys that a conflist built into Nomad has no place for.
const settingsFile = "/etc/nomad-bridge-cni/drop-in.json"

// nomadNetwork is the name of Nomad's built-in network.
const nomadNetwork = "nomad"

// settingKeys returns those of our keys that the runtime's conflist does not decide.
func settingKeys(schema config.Schema) []string {
	return slices.Concat(
		[]string{"backend", "portConflict", "ingress", "allowFrom"},
		schema.ExtensionKeys(),
		[]string{"masquerade", "noMasquerade", "mtuFrom", "builtin", "lockTimeout", "timeout", "logFile", "logLevel"})
}

// settings is the content of settingsFile.
type settings struct {
	// options are read as far as possible even from a faulty file.
	options config.Options
	// keys are the file's own, and parsed is a network with those keys and defaults for all others.
	// Both are nil if the file is faulty, for the reason err.
	keys   config.Object
	parsed *config.Network
	err    error
	// absent means that the file is missing or empty.
	absent bool
}

func (s settings) builtin() bool { return s.parsed != nil && s.parsed.Builtin }

// loadSettings reads the settings file, which need not exist.
func loadSettings(schema config.Schema) settings {
	data, err := textfile.Read(settingsFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return settings{options: config.DefaultOptions, err: cnierr.IO.Wrap(err)}
	}
	return parseSettings(schema, data)
}

// parseSettings validates the content of the settings file, which may be empty.
func parseSettings(schema config.Schema, data []byte) settings {
	absent := len(bytes.TrimSpace(data)) == 0
	if absent {
		data = []byte("{}")
	}
	faulty := func(err error) settings {
		return settings{options: config.OptionsOf(data), err: cnierr.Config.Errorf("%s: %w", settingsFile, err)}
	}
	keys, err := parseKeys(schema, data)
	if err != nil {
		return faulty(err)
	}
	entry := maps.Clone(keys)
	config.Set(entry, "name", nomadNetwork)
	config.Set(entry, "cniVersion", "1.0.0")
	parsed, err := schema.FromObject(entry)
	if err != nil {
		return faulty(err)
	}
	return settings{options: parsed.Options, keys: keys, parsed: parsed, absent: absent}
}

// parseKeys returns the file's keys. It refuses those that the runtime's conflist decides.
func parseKeys(schema config.Schema, data []byte) (config.Object, error) {
	keys, err := config.ParseObject(data)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		// ParseObject's own message speaks of a conflist.
		line, column := config.Position(data, int(syntax.Offset)-1)
		return nil, fmt.Errorf("malformed JSON at line %d, column %d: %w", line, column, syntax)
	}
	if err != nil {
		return nil, err
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		meant := schema.Suggest(key)
		decidedByConflist := meant != "" && !slices.Contains(settingKeys(schema), meant)
		if config.OthersKey(key) || decidedByConflist {
			return nil, fmt.Errorf("%s: cannot be set here; the file takes %s", key, strings.Join(settingKeys(schema), ", "))
		}
	}
	return keys, nil
}

// keysInForce returns settings that describe a call's network as the ledger has it. They stand in
// for a faulty file: with the defaults, a CHECK or DEL would open a closed network or change its backend.
func keysInForce(h *reconcile.Host, input config.Object) config.Object {
	keys := config.Object{}
	contents, _ := h.Contents() // After an error, it holds whatever could be read.
	inForce := contents.InForce()
	i := slices.IndexFunc(inForce, func(n model.Network) bool { return n.Name == input.Name() })
	if i < 0 {
		return keys
	}
	n := inForce[i]
	config.Set(keys, "backend", n.Backend)
	config.Set(keys, "ingress", n.Access.Ingress)
	config.Set(keys, "allowFrom", n.Access.AllowFrom)
	// With "ipMasqBackend" the stock plugin may do the masquerading, and then our keys for it are an error.
	if !input.Has("ipMasqBackend") {
		setMasquerade(keys, n.Subnets)
	}
	for _, bridge := range n.Links.Bridges {
		if link, _ := rtnl.Host.LinkNamed(bridge.Name); link != nil {
			config.Set(keys, "mtuFrom", bridge.Name)
		}
	}
	return keys
}

// setMasquerade sets the keys that have traffic masqueraded as it is in these subnets.
func setMasquerade(keys config.Object, subnets []model.Subnet) {
	byFamily := map[string]bool{}
	except := []netip.Prefix{}
	for _, subnet := range subnets {
		family := fmt.Sprint("ipv", model.FamilyOf(subnet.Prefix.Addr()))
		byFamily[family] = subnet.Masquerade
		except = append(except, subnet.NoMasquerade...)
	}
	config.Set(keys, "masquerade", byFamily)
	config.Set(keys, "noMasquerade", except)
}

// blameSettings names the settings file in a fault that lies in one of its keys. A fault in
// "backend" says that the host lacks iptables, which it may do though the file names no backend.
func blameSettings(h *reconcile.Host, err error) error {
	fault, ok := errors.AsType[*config.Error](err)
	if !ok || fault.Field == "backend" {
		return err
	}
	if slices.Contains(settingKeys(h.Features.Schema()), fault.Field) {
		return cnierr.Config.Errorf("%s: %w", settingsFile, err)
	}
	return err
}
