package firewall

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// The purposes of the rules that also end running connections.
const (
	sealPurpose       = "closed until the admin chain is whole"
	notAllowedPurpose = "not in allowFrom"
)

// sealRules close the subnet while the operator's own rules are lost, since those may have
// closed anything.
func (s subnet) sealRules() []Rule {
	if s.Part {
		return nil
	}
	conn := Mapped
	if s.Routed || s.Outbound {
		conn = AnyConn
	}
	return []Rule{s.from(sealPurpose, conn, Drop), s.to(sealPurpose, conn, Drop)}
}

// loopbackRules close a port that is mapped on 127.0.0.1 to clients on other links than
// the guarded ones. DNAT comes before the kernel's own check of that address, and the
// host's own clients are never forwarded.
func (s subnet) loopbackRules() []Rule {
	if s.Part || !s.Prefix.Addr().Is4() {
		return nil
	}
	return []Rule{s.to("localhost ports stay on this host", MappedLoopback, Drop)}
}

// allowFromRules close the mapped ports to the clients that allowFrom does not list.
func (s subnet) allowFromRules() []Rule {
	if s.Part || len(s.AllowFrom) == 0 {
		return nil
	}
	rules := s.spanIsExempt()
	for _, source := range s.AllowFrom {
		if model.FamilyOf(source.Addr()) != s.family() {
			continue
		}
		allow := s.to("allowFrom", MappedInbound, Return)
		if source.Bits() > 0 {
			allow.Src = is(source)
		}
		rules = append(rules, allow)
	}
	refuse := s.to(notAllowedPurpose, MappedInbound, Drop)
	if s.Routed {
		refuse = s.outside(refuse) // Neighbours can connect directly anyway.
	}
	return append(rules, refuse)
}

// ingressRules keep routed hosts from the ports that are not mapped. A subnet that is cut
// into parts is published as a whole, but private part by part. joined are the subnets whose
// containers may connect to it although it is private.
//
// Mapped ports get a rule of their own, since `nft list ruleset` loses the negation of
// "DNAT" in an iptables rule. A saved copy would then drop just their clients.
func (s subnet) ingressRules(joined []model.Subnet) []Rule {
	published := s.Ingress == model.IngressPublished && !s.Part
	if !s.Private && !published {
		return nil
	}
	rules := append(s.spanIsExempt(), s.to("mapped ports", Mapped, Return))
	drop := s.to("ingress published", Unanswered, Drop)
	if s.Private {
		rules = slices.Concat(rules, s.fromUnmasqueraded(Return), s.fromJoined(joined))
		drop.Purpose = "private unless ingress is open"
	}
	if s.Link == "" {
		// On ptp a neighbour is known only by its address, which counts only on a veth.
		forged := drop
		forged.In = not(string(model.PTPLinks))
		rules = append(rules, forged)
	}
	for _, sibling := range s.Siblings {
		neighbour := s.to("from the same network", AnyConn, Return)
		neighbour.Src = is(sibling)
		rules = append(rules, neighbour)
	}
	return append(rules, s.outside(drop))
}

// spanIsExempt returns the rule that takes the neighbours on other hosts past the limits
// that follow it, if the subnet has such neighbours.
func (s subnet) spanIsExempt() []Rule {
	if !s.Span.IsValid() {
		return nil
	}
	return []Rule{s.fromSpan(Return)}
}

func (s subnet) fromSpan(action Action) Rule {
	rule := s.to("from the span", AnyConn, action)
	rule.Src = is(s.Span)
	return rule
}

// relayRules keep an outsider's invalid packets from passing through this host to the neighbours on
// other hosts. Whoever gives a subnet a Span refuses the valid ones, in a NAT chain that sees only those.
func (s subnet) relayRules() []Rule {
	if s.Part || !s.Span.IsValid() {
		return nil
	}
	drop := Rule{Purpose: "no relay to the span", Src: not(s.Span), Dst: is(s.Span), Conn: Invalid, Action: Drop}
	drop.Out = not(cmp.Or(s.Link, string(model.PTPLinks)))
	return []Rule{drop}
}

// fromUnmasqueraded returns a rule for each network that sees the containers' own
// addresses, and so must have a route to them.
func (s subnet) fromUnmasqueraded(action Action) []Rule {
	var rules []Rule
	for _, source := range s.NoMasquerade {
		rule := s.to("from noMasquerade", AnyConn, action)
		rule.Src = is(source)
		rules = append(rules, rule)
	}
	return rules
}

func (s subnet) fromJoined(joined []model.Subnet) []Rule {
	var rules []Rule
	for _, other := range joined {
		rule := s.to("from a joined subnet", AnyConn, Return)
		rule.Src = is(other.Prefix)
		rule.In = is(cmp.Or(other.Link, string(model.PTPLinks)))
		rules = append(rules, rule)
	}
	return rules
}

// joinedWith returns the other subnets of own's family that want.Joined puts in one group with it.
func joinedWith(want model.Rules, own subnet) []model.Subnet {
	addr := own.Prefix.Addr()
	at := slices.IndexFunc(want.Joined, func(group []netip.Prefix) bool { return covers(group, addr) })
	if at < 0 {
		return nil
	}
	var joined []model.Subnet
	for _, other := range want.Subnets {
		inGroup := other.Routed && !other.Part && covers(want.Joined[at], other.Prefix.Addr())
		sameFamily := subnet(other).family() == own.family()
		if inGroup && sameFamily && !other.Prefix.Contains(addr) {
			joined = append(joined, other)
		}
	}
	return joined
}

func covers(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(prefix netip.Prefix) bool { return prefix.Contains(addr) })
}
