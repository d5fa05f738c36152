package config

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// The stock plugins that we know more of than their name.
const (
	TypeLoopback = "loopback"
	TypeBridge   = "bridge"
	TypeMacvlan  = "macvlan"
	TypeIPvlan   = "ipvlan"
	TypePTP      = "ptp"
	TypeVLAN     = "vlan"
	TypePortmap  = "portmap"
	TypeFirewall = "firewall"
	TypeTuning   = "tuning"
)

var (
	// linkTypes are the stock plugins that give a container an interface, and metaTypes the rest.
	linkTypes = []string{TypeBridge, TypeMacvlan, TypeIPvlan, TypePTP, TypeVLAN, "host-device", "tap", "dummy"}
	metaTypes = []string{TypeLoopback, TypePortmap, TypeFirewall, TypeTuning, "bandwidth", "sbr", "vrf"}
)

// The defaults of the shorthand, and of the stock firewall plugin.
const (
	DefaultBridge     = "nomad-cni0"
	DefaultSubnet     = "172.26.80.0/20"
	DefaultAdminChain = "CNI-ADMIN"
)

// NomadAdminChain is where Nomad itself accepts traffic to its bridge.
const NomadAdminChain = "NOMAD-ADMIN"

// Delegate is one entry of the delegates list.
type Delegate struct {
	// Field names the entry in messages, as in "delegates[1]".
	Field string
	Type  string
	// IfName is empty if the entry uses CNI_IFNAME.
	IfName string
	// Entry is the entry as written, but with its choices in lower case.
	Entry Object
	// Capabilities is nil if the entry declares none.
	Capabilities map[string]bool
	// Deferred means that the entry shapes the network, and is run by another call.
	Deferred bool
	// Unimplemented names a field of a bridge, ptp or portmap entry that the builtin driver does not
	// implement, so that the entry goes to its stock plugin. It is set only under Network.Builtin.
	Unimplemented string
	// openRanges means that the entry gets its subnets from Network.OnSubnets.
	openRanges bool

	// At most one of these is set, depending on Type. Sysctls are those of a tuning entry.
	Link     *Link
	Portmap  *Portmap
	Firewall *Firewall
	Sysctls  map[string]string
}

// Stock reports whether the plugin is one of containernetworking/plugins.
func (d Delegate) Stock() bool {
	return slices.Contains(linkTypes, d.Type) || slices.Contains(metaTypes, d.Type)
}

// MakesVeth reports whether the plugin joins the container to the host by a veth pair.
func (d Delegate) MakesVeth() bool { return makesVeth(d.Type) }

func makesVeth(pluginType string) bool { return pluginType == TypeBridge || pluginType == TypePTP }

func readDelegates(r Reader, n *Network) []Delegate {
	entries := readEntries(r, n)
	if len(entries) == 0 || len(entries) > MaxDelegates {
		r.Failf("delegates", "give 1 to %d plugin entries, or leave the key out for a bridge network", MaxDelegates)
		return nil
	}
	return readList(r, n, entries)
}

func readList(r Reader, n *Network, entries []Object) []Delegate {
	delegates := make([]Delegate, len(entries))
	for i, entry := range entries {
		field := fmt.Sprintf("delegates[%d]", i)
		// Until the host's own subnets are known, the whole ranges stand in for them.
		openRanges := n.Spans != nil && leavesRangesOpen(entry)
		if openRanges {
			entry = withSubnets(entry, n.Spans)
		}
		d := readDelegate(r.Child(field, entry), n)
		d.Field = field
		d.openRanges = openRanges
		delegates[i] = d
	}
	return delegates
}

// readEntries returns the list under "delegates", or the default list if that key is absent.
func readEntries(r Reader, n *Network) []Object {
	if !r.Has("delegates") {
		n.Shorthand = readShorthand(r, n)
		return n.Shorthand.entries()
	}
	entries := Read[[]Object](r, "delegates", nil)
	for _, key := range []string{"bridge", "subnets"} {
		if r.Has(key) {
			r.Failf(key, `is shorthand for the default list and cannot stand beside "delegates"`).Fixf("set it in the bridge entry")
		}
	}
	if Read(r, "routed", false) {
		r.Failf("routed", `is shorthand for the default list and cannot stand beside "delegates"`).Fixf(`use an entry of type "ptp"`)
	}
	return entries
}

func readDelegate(r Reader, n *Network) Delegate {
	r.checkDepth(3) // our entry, its list of delegates, and this one
	r.Object = withPlainChoices(r.Object)
	d := Delegate{
		Type:         readPluginType(r),
		IfName:       ReadLinkName(r, "ifName", ""),
		Entry:        r.Object,
		Capabilities: Read[map[string]bool](r, "capabilities", nil),
	}
	// An unknown plugin is taken to make an interface if it has an ipam key.
	makesLink := slices.Contains(linkTypes, d.Type) || (!d.Stock() && r.Has("ipam"))
	switch {
	case d.Type == "":
		r.Failf("type", "is missing").Fixf(`name a plugin, such as "bridge"`)
	case d.Type == TypePortmap:
		d.Portmap = readPortmap(r)
		d.Portmap.Mappings = readMappings(d.ownRuntimeConfig(r, n))
	case d.Type == TypeFirewall:
		d.Firewall = readFirewall(r)
	case d.Type == TypeTuning:
		d.Sysctls = Read[map[string]string](r, "sysctl", nil)
	case makesLink:
		d.Link = readLink(r, d, n)
	}
	if n.Builtin {
		d.readBuiltin(r, n)
	}
	return d
}

// choices has for each stock plugin the keys that take one of a fixed set of values.
var choices = map[string][]string{
	TypeBridge:   {"ipMasqBackend"},
	TypePTP:      {"ipMasqBackend"},
	TypeMacvlan:  {"mode"},
	TypeIPvlan:   {"mode"},
	TypePortmap:  {"backend"},
	TypeFirewall: {"backend", "ingressPolicy"},
}

// withPlainChoices returns the entry with the values of its choices as its plugin needs them: in
// lower case, and left out if empty.
func withPlainChoices(entry Object) Object {
	for _, key := range choices[entry.Type()] {
		raw, ok := entry.Lookup(key)
		if !ok {
			continue
		}
		var value string
		if err := json.Unmarshal(raw, &value); err != nil {
			continue // it is reported when the key is read
		}
		entry = maps.Clone(entry)
		entry.Delete(key)
		if value != "" {
			Set(entry, key, strings.ToLower(value))
		}
	}
	return entry
}

func readPluginType(r Reader) string {
	name := Read(r, "type", "")
	switch {
	case name == PluginName:
		r.Failf("type", "%s cannot be its own delegate", PluginName).Fixf("put that entry's delegates in this list")
	case strings.ContainsAny(name, "/\x00"):
		r.Failf("type", "%.60q is a path", name).Fixf("give the name of a file in CNI_PATH")
	}
	return name
}
