package firewall

import (
	"cmp"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// This file has the rules that say who may connect to a subnet's containers. Those of the
// stage Guard drop the clients that may not. Those of Admit then take the rest past the
// default of the host's own firewall.

func (s subnet) admitRules() []Rule {
	switch {
	case s.Part:
		return s.directRules()
	case !s.Outbound:
		return []Rule{s.from("mapped ports", Mapped, Accept), s.to("mapped ports", Mapped, Accept)}
	case s.Ingress == model.IngressOpen && !s.Private:
		return []Rule{s.from("outbound", AnyConn, Accept), s.to("ingress open", AnyConn, Accept)}
	}
	return append([]Rule{s.from("outbound", AnyConn, Accept), s.to("replies and mapped ports", Solicited, Accept)}, s.directRules()...)
}

// directRules admit the clients that may connect straight to a container.
func (s subnet) directRules() []Rule {
	if s.Ingress != model.IngressOpen {
		return nil
	}
	if !s.Private {
		return []Rule{s.to("ingress open", AnyConn, Accept)}
	}
	rules := s.fromUnmasqueraded(Accept)
	if !s.Routed { // the bridge may hold other machines, which have no rule of their own
		bridged := s.to("from the same bridge", AnyConn, Accept)
		bridged.In = is(s.Link)
		rules = append(rules, bridged)
	}
	return rules
}

// fromUnmasqueraded returns a rule for each network that sees the containers' own
// addresses, and so must have a route to them.
func (s subnet) fromUnmasqueraded(action Action) (rules []Rule) {
	for _, source := range s.NoMasquerade {
		rule := s.to("from noMasquerade", AnyConn, action)
		rule.Src = is(source)
		rules = append(rules, rule)
	}
	return rules
}

// clusterRules admit the other nodes' containers, and their hosts, as if they were on the
// bridge. The network's own table has dropped any forged source in the range.
func (s subnet) clusterRules() []Rule {
	if s.Part || !s.Span.IsValid() {
		return nil
	}
	if s.Outbound { // that admits the way to the cluster too
		return []Rule{s.fromCluster(Accept)}
	}
	out := s.from("to the cluster", AnyConn, Accept)
	out.Dst = is(s.Span)
	return []Rule{s.fromCluster(Accept), out}
}

func (s subnet) fromCluster(action Action) Rule {
	rule := s.to("from the cluster", AnyConn, action)
	rule.Src = is(s.Span)
	return rule
}

// sealRules stand in for the operator's lost rules, which may have closed anything.
func (s subnet) sealRules() []Rule {
	const purpose = "closed until the admin chain is whole"
	if s.Part {
		return nil
	}
	conn := Mapped
	if s.Routed || s.Outbound {
		conn = AnyConn
	}
	return []Rule{s.from(purpose, conn, Drop), s.to(purpose, conn, Drop)}
}

// policyPartners returns the subnets of the other networks that are under the same policy
// file as own. The operator has made them one domain, in which the policy decides.
func policyPartners(all model.Rules, own model.Subnet) (partners []model.Subnet) {
	addr := own.Prefix.Addr()
	at := slices.IndexFunc(all.Policies, func(scope model.Domain) bool { return scope.Covers(addr) })
	if at < 0 {
		return nil
	}
	for _, other := range all.Subnets {
		inDomain := other.Routed && !other.Part && all.Policies[at].Covers(other.Prefix.Addr())
		if inDomain && other.Prefix.Addr().Is4() == addr.Is4() && !other.Prefix.Contains(addr) {
			partners = append(partners, other)
		}
	}
	return partners
}

// exceptCluster returns limits on access, which do not hold for a cluster network's nodes.
func (s subnet) exceptCluster(limits []Rule) []Rule {
	if len(limits) == 0 || !s.Span.IsValid() {
		return limits
	}
	return append([]Rule{s.fromCluster(Return)}, limits...)
}

// ingressRules keep routed hosts from the ports that are not mapped. A subnet that is cut
// into parts is published as a whole, but private part by part.
//
// Mapped ports get a rule of their own, since `nft list ruleset` loses the negation of
// "DNAT" in an iptables rule. A saved copy would then drop just their clients.
func (s subnet) ingressRules(partners []model.Subnet) []Rule {
	published := s.Ingress == model.IngressPublished && !s.Part
	if !s.Private && !published {
		return nil
	}
	rules := []Rule{s.to("mapped ports", Mapped, Return)}
	if s.Private {
		rules = slices.Concat(rules, s.fromUnmasqueraded(Return), s.fromPartners(partners))
	}
	drop := s.to("ingress published", Unanswered, Drop)
	if s.Link == "" { // on ptp a neighbour is known by its address, which only counts on a veth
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

func (s subnet) fromPartners(partners []model.Subnet) (rules []Rule) {
	for _, partner := range partners {
		rule := s.to("left to the policy", AnyConn, Return)
		rule.Src, rule.In = is(partner.Prefix), is(cmp.Or(partner.Link, string(model.PTPLinks)))
		rules = append(rules, rule)
	}
	return rules
}

func (s subnet) allowFromRules() (rules []Rule) {
	if s.Part || len(s.AllowFrom) == 0 {
		return nil
	}
	for _, source := range s.AllowFrom {
		if model.FamilyOf(source.Addr()) != model.FamilyOf(s.Prefix.Addr()) {
			continue
		}
		allow := s.to("allowFrom", MappedInbound, Return)
		if source.Bits() > 0 {
			allow.Src = is(source)
		}
		rules = append(rules, allow)
	}
	refuse := s.to("not in allowFrom", MappedInbound, Drop)
	if s.Routed {
		refuse = s.outside(refuse) // neighbours can connect directly anyway
	}
	return append(rules, refuse)
}
