package spec

import (
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/model"
)

// Lookup says that the agent's resolver has given a container an address for a name. If its rules list
// that name, the container may connect to the address.
type Lookup struct {
	Name string
	Addr netip.Addr
	// Left is for how long it may open new connections. Those that are open outlast that.
	Left time.Duration
}

// Refusal says that a container has asked for a name that it may not look up.
type Refusal struct {
	Name string
	// Age is the time since it last did.
	Age time.Duration
}

// ResolverPorts returns those at which a query reaches the agent's resolver, before or after translation.
func ResolverPorts() []Port {
	return []Port{PortOf(UDP, model.DNSPort), PortOf(TCP, model.DNSPort), PortOf(TCP, model.ResolverTCPPort)}
}

// NeverByName returns the addresses that no name opens on any host, since whoever owns a name chooses
// its addresses. They are a host's or a link's own, multicast, or those of clouds' metadata services.
func NeverByName() (prefixes []netip.Prefix) {
	for _, text := range []string{
		"0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3",
		"::/64", "fe80::/10", "ff00::/8",
	} {
		prefixes = append(prefixes, netip.MustParsePrefix(text))
	}
	for _, addr := range model.RoutedMetadataAddrs() {
		prefixes = append(prefixes, model.HostPrefix(addr))
	}
	return prefixes
}

// Named returns a machine outside that is known only by a name.
func Named(name string) Party { return Party{Names: []string{name}} }

// Lists reports whether the party's rules let it connect to a name, at any port.
func (p Party) Lists(name string) bool {
	server := Named(name)
	namesIt := func(q Peer) bool { return q.Kind == DomainPeer && q.matches(Egress, server) }
	for _, rule := range p.rules[Egress] {
		for _, entry := range rule.Entries[Egress] {
			if len(entry.Ports) > 0 && slices.ContainsFunc(entry.Peers, namesIt) {
				return true
			}
		}
	}
	return false
}

// MayLookUp reports whether the agent's resolver may ask upstream for a name on the party's behalf. Any
// other name would be a way to send data out, unless the party may use a resolver on its host anyway.
func (p Party) MayLookUp(name string) bool {
	host := Party{Endpoint: Endpoint{Kind: Host}}
	return Judge(p, host, PortOf(UDP, model.DNSPort)).Allowed() || p.Lists(name)
}

// LookupRefusal is the party's answer for a name that it may not look up.
func (p Party) LookupRefusal() Consent {
	return Consent{Direction: Egress, Reason: NameNotListed, Rules: p.rules[Egress]}
}

// UsesResolver reports whether any of the realm's containers ask the agent for names.
func (d Realm) UsesResolver() bool { return len(d.Resolvers) > 0 }

// NamesOf returns the names for which a container has been given an address, in order.
func (d *Evaluator) NamesOf(client, addr netip.Addr) (names []string) {
	for _, l := range d.lookupsOf(client, addr) {
		names = append(names, l.Name)
	}
	slices.Sort(names)
	return names
}

func (d *Evaluator) lookupsOf(client, addr netip.Addr) []Lookup {
	m := d.members[client]
	if m == nil || len(m.Lookups) == 0 {
		return nil
	}
	if d.lookups[m] == nil {
		d.lookups[m] = map[netip.Addr][]Lookup{}
		for _, l := range m.Lookups {
			d.lookups[m][l.Addr] = append(d.lookups[m][l.Addr], l)
		}
	}
	return d.lookups[m][addr]
}

// serverAt is At for the server of a connection, with the names by which the client may reach it.
func (d *Evaluator) serverAt(from, to netip.Addr, age age) Party {
	server := d.At(to)
	if server.Kind != Outside {
		return server
	}
	for _, l := range d.lookupsOf(from, to) {
		if (age == established || l.Left > 0) && d.OpensByName(to) {
			server.Names = append(server.Names, l.Name)
		}
	}
	return server
}

// OpensByName reports whether a listed name that resolves to an address lets a container connect to it.
func (d *Evaluator) OpensByName(addr netip.Addr) bool {
	contains := func(p netip.Prefix) bool { return p.Contains(addr) }
	return d.UsesResolver() && d.At(addr).Kind == Outside && !slices.ContainsFunc(d.NotByName, contains)
}

// IsResolver reports whether the agent's resolver listens at a port of an address.
func (d *Evaluator) IsResolver(addr netip.Addr, port Port) bool {
	return slices.Contains(ResolverPorts(), port) && slices.Contains(d.Resolvers, addr)
}

// Unresolved returns a warning for each network on which the policy's domains allow nothing.
func (d *Evaluator) Unresolved() (warnings []*Error) {
	peer, found := d.firstDomain()
	if !found {
		return nil
	}
	for _, network := range d.WithoutResolver {
		warnings = append(warnings, errorAt(d.Text, peer.Offset, `a "domain" allows nothing on network `+network+
			`, whose containers do not ask the agent for names; add "services": {} to its settings, and run the agent`))
	}
	return warnings
}
