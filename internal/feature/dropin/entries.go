package dropin

import (
	"encoding/json"
	"maps"
	"slices"

	"nomad-bridge-cni/internal/model/config"
)

// entries is a drop-in list as far as separate calls have shown it. A record's Note
// holds all of them. A network's holds those after the bridge entry, so that the next
// container's bridge step describes the same shared state.
type entries []config.Object

func entriesIn(note json.RawMessage) (list entries) {
	_ = json.Unmarshal(note, &list) // a missing note has none
	return list
}

// with returns the entries with that of input in its place. The bridge entry is
// always first. The others lose what differs between calls.
func (list entries) with(input config.Object) entries {
	entry := maps.Clone(input)
	entry.Delete("name", "cniVersion", "prevResult", "cni.dev/valid-attachments", "cni.dev/attachments")
	if entry.Type() != config.TypeBridge {
		entry.Delete("runtimeConfig", "args")
	}
	list = append(list.without(entry.Type()), entry)
	slices.SortFunc(list, func(a, b config.Object) int { return slices.Index(Steps, a.Type()) - slices.Index(Steps, b.Type()) })
	return list
}

func (list entries) without(pluginType string) entries {
	return slices.DeleteFunc(slices.Clone(list), func(o config.Object) bool { return o.Type() == pluginType })
}

// assemble returns the network that the entries amount to, as if they stood under
// "delegates" and input were the call for our own entry.
func (list entries) assemble(schema config.Schema, settings, input config.Object) (*config.Network, error) {
	o := config.Object{}
	if maps.Copy(o, settings); input.Name() != nomadNetwork {
		o.Delete("cluster") // its ranges can serve one network only
	}
	for _, key := range []string{"name", "cniVersion", "prevResult", "args", "cni.dev/valid-attachments", "cni.dev/attachments"} {
		if value, ok := input.Lookup(key); ok {
			o[key] = value
		}
	}
	runtime := config.Object{}
	for _, source := range []config.Object{list[0], input} {
		raw, _ := source.Lookup("runtimeConfig")
		capabilities, _ := config.ParseObject(raw)
		if source.Type() != config.TypePortmap {
			capabilities.Delete("portMappings")
		}
		maps.Copy(runtime, capabilities)
	}
	config.Set(o, "runtimeConfig", runtime)
	config.Set(o, "delegates", list)
	n, err := schema.FromObject(o)
	if n == nil {
		return nil, err
	}
	n.AttachmentNote, n.NetworkNote = config.Marshal(list), config.Marshal(list[1:])
	n.Private = config.NomadsDefaultPrivate
	n.AdminChain = "" // the firewall step, if there is one, will name it
	if d := n.Find(config.TypeFirewall); d != nil {
		// A conflist that merely lies in the drop-in's path has not asked for more than
		// stock admits. Nomad opens its own bridge.
		d.Firewall.OpenByDefault = d.Firewall.AdminChain == config.NomadAdminChain
	}
	return n, err
}

// runOnly leaves every entry but that of one type to its own call.
func runOnly(n *config.Network, pluginType string) {
	for i := range n.Delegates {
		n.Delegates[i].Deferred = n.Delegates[i].Type != pluginType
	}
}
