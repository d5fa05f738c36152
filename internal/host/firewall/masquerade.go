package firewall

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// neighbours returns the destinations that always see a container's own address.
func (s subnet) neighbours() netip.Prefix { return cmp.Or(s.Span, s.Peers, s.Prefix) }

// invalidRules drop what NAT would pass over, and so let out with the private source.
// Where there is no NAT, such a packet may be half of a connection whose other half
// takes another way.
func (s subnet) invalidRules() []Rule {
	drop := s.from("invalid packets", Invalid, Drop)
	drop.Out = not(s.Link)
	switch {
	case !s.Routed && s.Indirect && s.Link != "":
		return []Rule{drop}
	case !s.Routed || !s.Masquerade:
		return nil
	case s.Link == "" || s.Span.IsValid():
		drop.Dst = not(s.neighbours())
	}
	return append(s.exceptions(s.from("noMasquerade", Invalid, Return)), drop)
}

// exceptions returns r for each destination that is not masqueraded.
func (s subnet) exceptions(r Rule) (rules []Rule) {
	for _, destination := range s.NoMasquerade {
		r.Dst = is(destination)
		rules = append(rules, r)
	}
	return rules
}

// markRules mark the clients of mapped ports that mappedRules must masquerade, since
// postrouting cannot see on which link a packet arrived.
func (s subnet) markRules() []Rule {
	if s.KeepSourceOn == "" {
		return nil
	}
	mark := s.to(bypassPurpose, MappedInbound, SetMark)
	mark.In = not(s.KeepSourceOn)
	mark.OtherMark = s.Mark
	return []Rule{mark}
}

const bypassPurpose = "replies would bypass the host"

// mappedRules masquerade the clients of mapped ports that need it.
func (s subnet) mappedRules() []Rule {
	var rules []Rule
	switch {
	case s.KeepSourceOn != "":
		rules = s.markedClientRules()
	case s.Indirect:
		rules = []Rule{s.masqueradeClients(bypassPurpose)}
	case s.Backend == model.IPTables && !s.Unmarked:
		// Each container's own chain marks what CNI-HOSTPORT-MASQ masquerades.
	case s.SNAT == portmap.SNATAll:
		rules = []Rule{s.masqueradeClients("masqAll")}
	case s.SNAT == portmap.SNATHairpin:
		rules = s.hairpinRules()
	}
	for _, clients := range s.Bypass {
		rules = append(rules, s.masqueradeClientsIn(clients, bypassPurpose))
	}
	return rules
}

// markedClientRules masquerade the clients that markRules have marked, and two kinds that
// pass the output hook and so miss the mark.
func (s subnet) markedClientRules() []Rule {
	marked := s.masqueradeClients(bypassPurpose)
	marked.Marked = true
	marked.OtherMark = s.Mark
	host := s.masqueradeClients("the host's own clients")
	host.FromHost = true
	return []Rule{marked, host, s.masqueradeClientsIn(cmp.Or(s.Peers, s.Prefix), "hairpin")}
}

// hairpinRules masquerade the clients in the subnet itself, and those at 127.0.0.0/8.
func (s subnet) hairpinRules() []Rule {
	hairpin := s.masqueradeClientsIn(cmp.Or(s.Peers, s.Prefix), "hairpin")
	hairpin.Out = Match[string]{} // A packet that is bridged back has no link in postrouting.
	if !s.Prefix.Addr().Is4() {
		return []Rule{hairpin}
	}
	return []Rule{hairpin, s.masqueradeClientsIn(model.Loopback, "localhost")}
}

func (s subnet) masqueradeClients(purpose string) Rule {
	return s.to(purpose, MappedInbound, Masquerade)
}

func (s subnet) masqueradeClientsIn(clients netip.Prefix, purpose string) Rule {
	rule := s.masqueradeClients(purpose)
	rule.Src = is(clients)
	return rule
}

// outboundRules masquerade the connections that leave the subnet.
func (s subnet) outboundRules() []Rule {
	if !s.Masquerade {
		return nil
	}
	multicast := Rule{Purpose: "multicast keeps its source", Src: is(s.Prefix), Dst: is(s.family().Multicast()), Action: Return}
	exceptions := s.exceptions(Rule{Purpose: "noMasquerade", Src: is(s.Prefix), Action: Return})
	outbound := Rule{Purpose: "ipMasq", Src: is(s.Prefix), Dst: not(s.neighbours()), Action: Masquerade}
	if s.Routed {
		outbound.Out = not(s.Link) // Otherwise bridged broadcasts would match.
	}
	return slices.Concat([]Rule{multicast}, exceptions, []Rule{outbound})
}
