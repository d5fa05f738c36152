package firewall

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Rules returns the rules that backend holds, in order within each stage.
func Rules(s model.Rules, backend model.Backend) []Rule {
	var all, allowFrom, ingress, last []Rule
	for _, guard := range s.Guards {
		if guard.Backend == backend {
			all = append(all, guardRules(guard.Link)...)
		}
	}
	for _, exemption := range s.Exemptions {
		if exemption.Backend == backend {
			all = append(all, exemptionRule(exemption))
		}
	}
	everyLink := slices.Contains(s.Guards, model.Guard{Backend: backend, Link: model.EveryLink})
	for _, wanted := range s.Subnets {
		subnet := subnet(wanted)
		if backend == model.IPTables {
			all = append(all, subnet.own(Admit, append(subnet.admitRules(), subnet.clusterRules()...))...)
		}
		if subnet.Backend != backend {
			continue
		}
		// A rule that returns ends the chain for the other subnets too. So the rules of
		// allowFrom follow the rest, then those of ingress, and then the exceptions of noMasquerade.
		masquerade := &all
		if len(subnet.NoMasquerade) > 0 {
			masquerade = &last
		}
		if slices.Contains(s.Sealed, model.FamilyOf(subnet.Prefix.Addr())) {
			all = append(all, subnet.own(Guard, subnet.sealRules())...)
		}
		if !everyLink {
			all = append(all, subnet.own(Guard, subnet.loopbackRules())...)
		}
		all = append(all, subnet.own(Guard, subnet.mssRules())...)
		*masquerade = append(*masquerade, subnet.own(Guard, subnet.invalidRules())...)
		all = append(all, subnet.own(Guard, subnet.markRules())...)
		all = append(all, subnet.own(SourceNAT, subnet.mappedRules())...)
		*masquerade = append(*masquerade, subnet.own(SourceNAT, subnet.outboundRules())...)
		allowFrom = append(allowFrom, subnet.own(Guard, subnet.exceptCluster(subnet.allowFromRules()))...)
		ingress = append(ingress, subnet.own(Guard, subnet.exceptCluster(subnet.ingressRules(policyPartners(s, wanted))))...)
	}
	var rules []Rule
	seen := map[Rule]bool{}
	for _, rule := range slices.Concat(all, allowFrom, ingress, last) {
		if !seen[rule] {
			seen[rule] = true
			rules = append(rules, rule)
		}
	}
	return rules
}

// ExemptionPurpose ends the comment of every rule that keeps clients from mapped ports.
const ExemptionPurpose = "leaves this address to the host"

// exemptionRule belongs to the container's address, so it stays for as long as the
// container's ports do if its record is lost.
func exemptionRule(e model.Exemption) Rule {
	return Rule{
		Stage: Exempt, Subnet: model.HostPrefix(e.Container), Purpose: ExemptionPurpose,
		Dst: is(model.HostPrefix(e.At.Addr())), Protocol: e.Protocol, Port: e.At.Port(), Action: Return,
	}
}

// subnet builds the rules of a model.Subnet.
type subnet model.Subnet

func (s subnet) own(stage Stage, rules []Rule) []Rule {
	for i := range rules {
		if rules[i].Stage, rules[i].Subnet = stage, s.Prefix; s.Part {
			rules[i].Subnet = s.Peers
		}
	}
	return rules
}

func (s subnet) to(purpose string, conn Conn, action Action) Rule {
	return Rule{Purpose: purpose, Dst: is(s.Prefix), Out: is(s.Link), Conn: conn, Action: action}
}

func (s subnet) from(purpose string, conn Conn, action Action) Rule {
	return Rule{Purpose: purpose, Src: is(s.Prefix), In: is(s.Link), Conn: conn, Action: action}
}

// outside narrows r to packets that do not come from the subnet. The link is
// the better witness, since a source address can be forged.
func (s subnet) outside(r Rule) Rule {
	switch {
	case s.Link != "":
		r.In = not(s.Link)
	case s.Part:
		r.Src = not(s.Peers)
	default:
		r.Src = not(s.Prefix)
	}
	return r
}

// neighbours returns the destinations that always see a container's own address.
func (s subnet) neighbours() netip.Prefix { return cmp.Or(s.Span, s.Peers, s.Prefix) }

// loopbackRules close a port that is mapped on 127.0.0.1 to clients on other links than
// the guarded ones. DNAT comes before the kernel's own check of that address, and the
// host's own clients are never forwarded.
func (s subnet) loopbackRules() []Rule {
	if s.Part || !s.Prefix.Addr().Is4() {
		return nil
	}
	return []Rule{s.to("localhost ports stay on this host", MappedLoopback, Drop)}
}

func (s subnet) mssRules() []Rule {
	if s.Part && s.Routed {
		return nil // those of the whole subnet do
	}
	conn := Mapped
	if s.Routed {
		conn = AnyConn
	}
	return []Rule{s.from("MSS fits the route", conn, ClampMSS), s.to("MSS fits the route", conn, ClampMSS)}
}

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

func (s subnet) markRules() []Rule {
	if s.KeepSourceOn == "" {
		return nil
	}
	mark := s.to("replies would bypass the host", MappedInbound, SetMark)
	mark.In, mark.OtherMark = not(s.KeepSourceOn), s.Mark
	return []Rule{mark}
}

// mappedRules masquerade the clients of mapped ports that need it.
func (s subnet) mappedRules() []Rule {
	var rules []Rule
	mapped := func(purpose string, narrow func(*Rule)) {
		rule := s.to(purpose, MappedInbound, Masquerade)
		narrow(&rule)
		rules = append(rules, rule)
	}
	switch {
	case s.KeepSourceOn != "":
		mapped("replies would bypass the host", func(r *Rule) { r.Marked, r.OtherMark = true, s.Mark })
		// These two pass the output hook, and so miss the mark.
		mapped("the host's own clients", func(r *Rule) { r.FromHost = true })
		mapped("hairpin", func(r *Rule) { r.Src = is(cmp.Or(s.Peers, s.Prefix)) })
	case s.Indirect:
		mapped("replies would bypass the host", func(*Rule) {})
	case s.Backend == model.IPTables && !s.Unmarked:
		// Each container's own chain marks what CNI-HOSTPORT-MASQ masquerades.
	case s.SNAT == portmap.SNATAll:
		mapped("masqAll", func(*Rule) {})
	case s.SNAT == portmap.SNATHairpin:
		// No link: a packet that is bridged back has none in postrouting.
		mapped("hairpin", func(r *Rule) { r.Src, r.Out = is(cmp.Or(s.Peers, s.Prefix)), Match[string]{} })
		if s.Prefix.Addr().Is4() {
			mapped("localhost", func(r *Rule) { r.Src = is(model.Loopback) })
		}
	}
	for _, clients := range s.Bypass {
		mapped("replies would bypass the host", func(r *Rule) { r.Src = is(clients) })
	}
	return rules
}

func (s subnet) outboundRules() []Rule {
	if !s.Masquerade {
		return nil
	}
	group := model.FamilyOf(s.Prefix.Addr()).Multicast()
	outbound := Rule{Purpose: "ipMasq", Src: is(s.Prefix), Dst: not(s.neighbours()), Action: Masquerade}
	if s.Routed {
		outbound.Out = not(s.Link) // or bridged broadcasts would match
	}
	return slices.Concat([]Rule{{Purpose: "multicast keeps its source", Src: is(s.Prefix), Dst: is(group), Action: Return}},
		s.exceptions(Rule{Purpose: "noMasquerade", Src: is(s.Prefix), Action: Return}), []Rule{outbound})
}
