package conflist

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/transform"

	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
)

// Migration is a conflist for this plugin, made from another.
type Migration struct {
	// Conflist is indented JSON in UTF-8.
	Conflist json.RawMessage `json:"conflist"`
	// Notes say what differs from the original besides the wrapping, and what is left to do.
	Notes []string `json:"notes"`
}

// Migrate moves the file's plugins under this plugin's delegates. The name and
// the entries stay as they are, and with them the leases and the rules' names.
func (f *File) Migrate() (*Migration, error) {
	if !f.Understood() {
		return nil, f.Explain(f.Faults[len(f.Faults)-1])
	}
	if _, at, err := transform.Bytes(encoding.UTF8Validator, f.doc.text); err != nil {
		return nil, f.Explain(Fault{Position: f.doc.position(at), Cause: "the text is not UTF-8", Fix: "save the file as UTF-8"})
	}
	if fault := f.doc.repeatedKey(); fault != nil {
		return nil, f.Explain(*fault)
	}
	m := &Migration{Notes: []string{}}
	for _, flaw := range f.doc.flaws {
		m.notef("%s: %s; the output is plain JSON in UTF-8", f.Place(flaw.Position), flaw.Cause)
	}
	list := f.doc.members()
	if f.Own() >= 0 {
		m.notef("network %s already uses %s, so nothing is wrapped", f.Name, config.PluginName)
	} else {
		entry := f.wrap(m)
		cfg, err := f.parseEntry(entry)
		if err != nil {
			return nil, f.explainWrapped(config.FaultOf(err))
		}
		if err := f.advise(m, cfg); err != nil {
			return nil, err
		}
		list = f.listAround(m, entry)
	}
	var out bytes.Buffer
	err := json.Indent(&out, object(list), "", "  ")
	m.Conflist = out.Bytes()
	return m, err
}

// Wrapped returns an understood stock file's network as if it had been migrated.
// If it cannot be, the error names a field of our entry.
func (f *File) Wrapped() (*config.Network, error) { return f.parseEntry(f.wrap(&Migration{})) }

func (m *Migration) notef(format string, args ...any) {
	m.Notes = append(m.Notes, fmt.Sprintf(format, args...))
}

// version returns the file's, unless that is from before lists of plugins existed.
func (f *File) version() string {
	if f.CNIVersion < chain.Versions()[0] {
		return "0.4.0"
	}
	return f.CNIVersion
}

// wrap returns our entry. A runtime sends only what that entry declares, so it
// declares whatever a delegate does. It always declares ips: to fix an address, podman
// replaces all capabilities of a first entry that lacks that one.
func (f *File) wrap(m *Migration) json.RawMessage {
	capabilities := map[string]bool{"ips": true}
	for _, plugin := range f.Plugins {
		for name, declared := range valueOf[map[string]bool](plugin, "capabilities") {
			capabilities[name] = capabilities[name] || declared
		}
	}
	maps.DeleteFunc(capabilities, func(_ string, declared bool) bool { return !declared })
	hasPortmap := slices.ContainsFunc(f.Plugins, func(p config.Object) bool { return p.Type() == config.TypePortmap })
	if hasPortmap && !capabilities["portMappings"] {
		capabilities["portMappings"] = true
		m.notef("portmap did not declare the portMappings capability, so the runtime's ports were never mapped; the output declares it")
	}
	entry := []member{{"type", config.Marshal(config.PluginName)}, {"capabilities", config.Marshal(capabilities)}}
	members := f.doc.members()
	if f.single {
		return object(append(entry, member{"delegates", fmt.Appendf(nil, "[%s]", object(slices.DeleteFunc(members, ofList)))}))
	}
	for _, top := range slices.Backward(members) {
		if top.key == "plugins" {
			return object(append(entry, member{"delegates", top.value}))
		}
	}
	return nil
}

// ofList reports whether a key of a single plugin's file belongs to the network.
func ofList(m member) bool { return m.key == "name" || m.key == "cniVersion" || m.key == "cniVersions" }

func (f *File) parseEntry(entry json.RawMessage) (*config.Network, error) {
	o, err := config.ParseObject(entry)
	if err != nil {
		return nil, err
	}
	return f.schema.FromObject(f.entry(o, f.version()))
}

// explainWrapped points to the place in the original, which has no "delegates".
func (f *File) explainWrapped(fault *config.Error) error {
	unwrapped := strings.NewReplacer("delegates", "plugins").Replace
	fault = &config.Error{Field: unwrapped(fault.Field), Cause: unwrapped(fault.Cause), Fix: unwrapped(fault.Fix)}
	if f.single {
		fault.Field = strings.TrimPrefix(fault.Field, "plugins[0].")
	}
	return fmt.Errorf("%s: %w", f.Place(f.Locate(fault.Field)), fault)
}

func (f *File) listAround(m *Migration, entry json.RawMessage) []member {
	plugins := member{"plugins", fmt.Appendf(nil, "[%s]", entry)}
	list := f.doc.members()
	if f.single {
		list = append(slices.DeleteFunc(list, func(m member) bool { return !ofList(m) }), plugins)
	}
	if version := f.version(); version != f.CNIVersion {
		m.notef("cniVersion is raised to %s, since %q has no lists of plugins", version, f.CNIVersion)
		list = slices.DeleteFunc(list, func(m member) bool { return m.key == "cniVersion" })
		list = slices.Insert(list, 0, member{"cniVersion", config.Marshal(version)})
	}
	list[slices.IndexFunc(list, func(m member) bool { return m.key == "plugins" })] = plugins
	return list
}

// advise notes what the operator should still do, and refuses what no ADD could serve.
func (f *File) advise(m *Migration, cfg *config.Network) error {
	if extension := filepath.Ext(f.Path); f.single || (extension != ".conflist" && extension != "") {
		m.notef("save the output under a name that ends in .conflist, and move %s out of the directory", f.Path)
	}
	m.adviseOnIngress(cfg)
	names := map[string]string{}
	for _, d := range cfg.Delegates {
		if d.Link == nil || !d.Stock() {
			continue
		}
		if earlier := names[d.IfName]; earlier != "" {
			return f.explainWrapped(config.Faultf(d.Field, "%s and %s would create the same interface", earlier, d.Type).
				Fixf(`give one of them its own "ifName", such as "net1"`))
		}
		names[d.IfName] = d.Type
		if d.Link.Sibling(d.Type) {
			m.notef(`the host cannot reach its own %s containers; `+
				`for health checks and mapped ports, add "hostAccess": {} beside "delegates"`, d.Type)
		}
	}
	return nil
}

// adviseOnIngress says where routed hosts will reach more, or less, than on the stock plugins.
func (m *Migration) adviseOnIngress(cfg *config.Network) {
	hasGateway := func(masqueraded bool) bool {
		return slices.ContainsFunc(cfg.Delegates, func(d config.Delegate) bool {
			return d.Link != nil && d.Link.Gateway && d.Link.Masquerade == masqueraded
		})
	}
	if hasGateway(true) {
		m.notef(`other machines and networks will reach only the containers' mapped ports; ` +
			`if you route to their own addresses, add "ingress": "open" beside "delegates"`)
	}
	if entry := cfg.Find(config.TypeFirewall); hasGateway(false) && entry != nil && !entry.Firewall.Opaque {
		m.notef(`without ipMasq, hosts with a route to the containers will reach all their ports, ` +
			`even if iptables' FORWARD policy is to drop; ` +
			`to admit only mapped ports, add "ingress": "published" beside "delegates"`)
	}
}
