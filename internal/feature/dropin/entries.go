package dropin

import (
	"encoding/json"
	"maps"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// entries are those of the runtime's conflist, as far as separate calls have shown them. The bridge
// entry is always first.
//
// A record's Note holds all of them. A network's Note holds those after the bridge entry, so that
// the next container's bridge step describes the same shared state.
type entries []config.Object

// madeByDropIn reports whether a record is the drop-in's. No other call stores a Note.
func madeByDropIn(rec *model.Attachment) bool { return rec.Note != nil }

// servedByDropIn is madeByDropIn for a stored network.
func servedByDropIn(n model.Network) bool { return n.Note != nil }

func entriesIn(note json.RawMessage) (list entries) {
	_ = json.Unmarshal(note, &list) // A missing note has no entries.
	return list
}

// with returns the entries with a call's input in the place of the entry of its type. An entry after
// the bridge's is shared by all containers, so it loses the keys that differ between them.
func (list entries) with(input config.Object) entries {
	entry := maps.Clone(input)
	entry.Delete("name", "cniVersion", "prevResult", "cni.dev/valid-attachments", "cni.dev/attachments")
	if entry.Type() != config.TypeBridge {
		entry.Delete("runtimeConfig", "args")
	}
	list = append(list.without(entry.Type()), entry)
	slices.SortFunc(list, func(a, b config.Object) int {
		return slices.Index(stockPlugins, a.Type()) - slices.Index(stockPlugins, b.Type())
	})
	return list
}

func (list entries) has(pluginType string) bool {
	return slices.ContainsFunc(list, func(entry config.Object) bool { return entry.Type() == pluginType })
}

func (list entries) without(pluginType string) entries {
	return slices.DeleteFunc(slices.Clone(list), func(entry config.Object) bool { return entry.Type() == pluginType })
}

// assemble returns the network that the entries amount to, as if they stood under "delegates" in an
// entry of ours with these keys, and input were the call for that entry. It may return a network
// with an error, for a DEL or CHECK to go on with.
func (list entries) assemble(schema config.Schema, keys, input config.Object) (*config.Network, error) {
	n, err := schema.FromObject(list.ownEntry(keys, input))
	if n == nil {
		return nil, err
	}
	n.AttachmentNote = config.Marshal(list)
	n.NetworkNote = config.Marshal(list[1:])
	n.Private = config.NomadsDefaultPrivate
	n.AdminChain = "" // Only a firewall entry names one.
	if d := n.Find(config.TypeFirewall); d != nil {
		// Nomad opens its own bridge to direct connections. Any other conflist that lies in the
		// drop-in's path has not asked for more than the stock plugins admit.
		d.Firewall.OpenByDefault = d.Firewall.AdminChain == config.NomadAdminChain
	}
	return n, err
}

// ownEntry returns the input that our own plugin would get for the same call.
func (list entries) ownEntry(keys, input config.Object) config.Object {
	own := config.Object{}
	maps.Copy(own, keys)
	if input.Name() != nomadNetwork {
		own.Delete("cluster") // Its ranges can serve only one network.
	}
	for _, key := range []string{"name", "cniVersion", "prevResult", "args", "cni.dev/valid-attachments", "cni.dev/attachments"} {
		if value, ok := input.Lookup(key); ok {
			own[key] = value
		}
	}
	config.Set(own, "runtimeConfig", list.runtimeConfig(input))
	config.Set(own, "delegates", list)
	return own
}

// runtimeConfig joins what the runtime gave the bridge step with what it gives this one. Ports count
// only if they are given to portmap.
func (list entries) runtimeConfig(input config.Object) config.Object {
	joined := config.Object{}
	for _, source := range []config.Object{list[0], input} {
		raw, _ := source.Lookup("runtimeConfig")
		given, _ := config.ParseObject(raw)
		if source.Type() != config.TypePortmap {
			given.Delete("portMappings")
		}
		maps.Copy(joined, given)
	}
	return joined
}

// runOnly leaves every entry but that of one type to its own call.
func runOnly(n *config.Network, pluginType string) {
	for i := range n.Delegates {
		n.Delegates[i].Deferred = n.Delegates[i].Type != pluginType
	}
}
