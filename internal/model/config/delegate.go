package config

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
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
	// Unimplemented is, under Builtin, the field of a bridge or portmap entry that only
	// its stock plugin can serve, if any.
	Unimplemented string
	// openRanges means that the entry gets its subnets from Network.OnSubnets.
	openRanges bool

	// At most one of these is set, after Type.
	Link     *Link
	Portmap  *Portmap
	Firewall *Firewall
	Sysctls  map[string]string
}

// Stock reports whether the plugin is one of containernetworking/plugins.
func (d Delegate) Stock() bool {
	return slices.Contains(linkTypes, d.Type) || slices.Contains(metaTypes, d.Type)
}

// Portmap is a portmap entry.
type Portmap struct {
	SNAT    portmap.SNAT
	MarkBit int
	// Mappings are those written in the entry, unless the runtime has replaced them.
	Mappings []portmap.Mapping
	// Backend is empty if the entry leaves it open.
	Backend model.Backend
	// Opaque means that it has raw rule text, which only the stock plugin can use.
	Opaque bool
}

// Firewall is a firewall entry.
type Firewall struct {
	AdminChain string
	// OpenByDefault means that ingress is open unless the configuration says otherwise.
	OpenByDefault bool
	// Zone is where it puts containers if firewalld runs. It may be empty.
	Zone string
	// Opaque means that it asks for what only the stock plugin does.
	Opaque bool
}

// Find returns the first delegate of a type, or nil.
func (n *Network) Find(pluginType string) *Delegate {
	if i := slices.IndexFunc(n.Delegates, func(d Delegate) bool { return d.Type == pluginType }); i >= 0 {
		return &n.Delegates[i]
	}
	return nil
}

// Routed reports whether the host is the router of any of the container's links.
func (n *Network) Routed() bool {
	return slices.ContainsFunc(n.Delegates, func(d Delegate) bool { return d.Link != nil && d.Link.Gateway })
}

func readDelegates(r Reader, n *Network) []Delegate {
	entries := Read[[]Object](r, "delegates", nil)
	if !r.Has("delegates") {
		entries = defaultList(r, n)
	} else {
		for _, key := range []string{"bridge", "subnets"} {
			if r.Has(key) {
				r.Failf(key, `is shorthand for the default list and cannot stand beside "delegates"`).Fixf("set it in the bridge entry")
			}
		}
	}
	if len(entries) == 0 || len(entries) > MaxDelegates {
		r.Failf("delegates", "give 1 to %d plugin entries, or leave the key out for a bridge network", MaxDelegates)
		return nil
	}
	delegates := make([]Delegate, len(entries))
	for i, entry := range entries {
		field := fmt.Sprintf("delegates[%d]", i)
		// Until the host's own subnets are known, the whole ranges stand in for them.
		open := n.Spans != nil && leavesRangesOpen(entry)
		if open {
			entry = withSubnets(entry, n.Spans)
		}
		delegates[i] = readDelegate(r.Child(field, entry), n)
		delegates[i].Field, delegates[i].openRanges = field, open
	}
	return delegates
}

// defaultList spells out the shorthand.
func defaultList(r Reader, n *Network) []Object {
	texts := Read(r, "subnets", []string{DefaultSubnet})
	if len(texts) == 0 {
		r.Failf("subnets", "is empty").Fixf("give an IPv4 subnet, an IPv6 subnet or one of each")
	}
	var subnets []netip.Prefix
	for _, text := range texts {
		subnet := ParseSubnet(r, "subnets", text)
		if slices.ContainsFunc(subnets, func(o netip.Prefix) bool { return o.Addr().Is4() == subnet.Addr().Is4() }) {
			r.Failf("subnets", "has two IPv%d subnets", model.FamilyOf(subnet.Addr())).Fixf("give at most one of each family")
		}
		subnets = append(subnets, subnet)
	}
	bridge := cmp.Or(n.DefaultBridge, DefaultBridge)
	ipam := HostLocalOn(subnets)
	if n.Spans != nil {
		ipam = Object{"type": Marshal(HostLocal)}
	}
	yes := Marshal(true)
	return []Object{
		{"type": Marshal(TypeLoopback)},
		{
			"type": Marshal(TypeBridge), "bridge": Marshal(ReadLinkName(r, "bridge", bridge)), "isGateway": yes, "ipMasq": yes,
			"capabilities": Marshal(Object{"ips": yes, "mac": yes}),
			"ipam":         Marshal(ipam),
		},
		{"type": Marshal(TypeFirewall)},
		{"type": Marshal(TypePortmap)},
	}
}

func readDelegate(r Reader, n *Network) Delegate {
	r.checkDepth(3) // our entry, its list of delegates, and this one
	r.Object = withPlainChoices(r.Object)
	d := Delegate{
		Type:         pluginType(r),
		IfName:       ReadLinkName(r, "ifName", ""),
		Entry:        r.Object,
		Capabilities: Read[map[string]bool](r, "capabilities", nil),
	}
	switch {
	case d.Type == "":
		r.Failf("type", "is missing").Fixf(`name a plugin, such as "bridge"`)
	case d.Type == TypePortmap:
		d.Portmap = readPortmap(r)
		written, _ := d.written(r, n)
		d.Portmap.Mappings = readMappings(written)
	case d.Type == TypeFirewall:
		d.Firewall = readFirewall(r)
	case d.Type == TypeTuning:
		d.Sysctls = Read[map[string]string](r, "sysctl", nil)
	case slices.Contains(linkTypes, d.Type), !d.Stock() && r.Has("ipam"):
		d.Link = readLink(r, d, n)
	}
	if n.Builtin {
		d.readBuiltin(r, n)
	}
	return d
}

// choices are the stock plugins' keys that have a fixed set of values.
var choices = map[string][]string{
	TypeBridge: {"ipMasqBackend"}, TypePTP: {"ipMasqBackend"}, TypeMacvlan: {"mode"}, TypeIPvlan: {"mode"},
	TypePortmap: {"backend"}, TypeFirewall: {"backend", "ingressPolicy"},
}

// withPlainChoices returns the entry with those values as its plugin needs them: in
// lower case, and left out if empty.
func withPlainChoices(entry Object) Object {
	for _, key := range choices[entry.Type()] {
		var value string
		raw, ok := entry.Lookup(key)
		if !ok || json.Unmarshal(raw, &value) != nil {
			continue
		}
		entry = maps.Clone(entry)
		if entry.Delete(key); value != "" {
			Set(entry, key, strings.ToLower(value))
		}
	}
	return entry
}

func pluginType(r Reader) string {
	name := Read(r, "type", "")
	switch {
	case name == PluginName:
		r.Failf("type", "%s cannot be its own delegate", PluginName).Fixf("put that entry's delegates in this list")
	case strings.ContainsAny(name, "/\x00"):
		r.Failf("type", "%.60q is a path", name).Fixf("give the name of a file in CNI_PATH")
	}
	return name
}

func readPortmap(r Reader) *Portmap {
	p := &Portmap{
		SNAT:    portmap.SNATHairpin,
		MarkBit: Read(r, "markMasqBit", portmap.DefaultMarkBit),
		Backend: readBackend(r, "backend"),
		Opaque: len(Read[[]string](r, "conditionsV4", nil))+len(Read[[]string](r, "conditionsV6", nil)) > 0 ||
			r.Has("externalSetMarkChain"),
	}
	if !Read(r, "snat", true) {
		p.SNAT = portmap.SNATNone
	} else if Read(r, "masqAll", false) {
		p.SNAT = portmap.SNATAll
	}
	if p.MarkBit < 0 || p.MarkBit > 31 {
		r.Failf("markMasqBit", "%d is not a bit of the packet mark", p.MarkBit).Fixf("use 0 to 31")
	}
	return p
}

func readFirewall(r Reader) *Firewall {
	const key, longest = "iptablesAdminChainName", 28
	backend, ingress := Read(r, "backend", ""), Read(r, "ingressPolicy", "")
	f := &Firewall{
		AdminChain:    Read(r, key, ""),
		OpenByDefault: true,
		Zone:          FirewalldZone(r.Object),
		Opaque:        (backend != "" && backend != "iptables") || (ingress != "" && ingress != "open") || r.Has("firewalldZone"),
	}
	if f.AdminChain == "" {
		f.AdminChain = DefaultAdminChain
	}
	reserved := []string{"INPUT", "FORWARD", "OUTPUT", "ACCEPT", "DROP", "RETURN", "CNI-FORWARD", "NOMAD-CNI-FORWARD"}
	if !isName(f.AdminChain, longest) || slices.Contains(reserved, f.AdminChain) {
		r.Failf(key, "%.60q cannot be an admin chain", f.AdminChain).
			Fixf("use up to %d letters, digits, dashes and underscores, as in %q", longest, DefaultAdminChain)
	}
	return f
}

// crossCheck finds faults that involve more than one entry or key.
func (n *Network) crossCheck(r Reader) {
	var linked, sibling bool
	for _, d := range n.Delegates {
		switch {
		case d.Portmap != nil && d.Field != n.Find(TypePortmap).Field:
			r.Failf(d.Field, "is a second portmap entry").Fixf("keep one")
		case d.Portmap != nil && !linked:
			r.Failf(d.Field, "portmap needs an address to forward to").Fixf("move it after the interface plugin")
		case d.Link != nil && d.Link.Sibling(d.Type) && n.HostAccess != nil:
			sibling = true
			n.checkHostAccess(r, d)
		}
		linked = linked || d.Link != nil || !d.Stock()
	}
	switch {
	case !linked:
		r.Failf("delegates", "no entry gives the container an interface").Fixf("add one, such as bridge or macvlan")
	case n.HostAccess != nil && !sibling:
		r.Failf("hostAccess", "applies to macvlan and ipvlan links on the host, and this network has none").Fixf("remove the key")
	case n.Masquerade.Key() != "" && !slices.ContainsFunc(n.Delegates, Delegate.masquerades):
		r.Failf(n.Masquerade.Key(), "applies to bridge and ptp entries, and this network has none").Fixf("remove the key")
	case n.Ingress == model.IngressPublished && !n.Routed():
		r.Failf("ingress", `"published" needs traffic that the host routes`).
			Fixf(`use ptp or a bridge with "isGateway": true, or remove the key`)
	}
}

func (n *Network) checkHostAccess(r Reader, d Delegate) {
	link := d.Link
	if d.Type == TypeMacvlan && link.Mode != "bridge" {
		r.Failf(d.Field+".mode", `hostAccess needs macvlan mode "bridge", not %q`, link.Mode).Fixf("change the mode or remove hostAccess")
	}
	if len(n.HostAccess.Addrs) == 0 && (link.IPAM.Type == "" || link.IPAM.Type == Static) {
		r.Failf("hostAccess", "%s has no IPAM that can lease an address to the host", d.Field).
			Fixf(`set one, as in {"address": "192.0.2.9"}`)
	}
	for _, addr := range n.HostAccess.Addrs {
		if slices.ContainsFunc(link.IPAM.Ranges, func(r model.Range) bool { return r.Gateway == addr }) {
			r.Failf("hostAccess.address", "%s is the subnet's gateway", addr).Fixf("give a free address")
		}
	}
}
