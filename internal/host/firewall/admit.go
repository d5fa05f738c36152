package firewall

import "nomad-bridge-cni/internal/model"

// admitRules take the subnet's traffic past the default of the host's own firewall. They
// see only what the stage Guard has not dropped.
func (s subnet) admitRules() []Rule {
	switch {
	case s.Part:
		return s.directRules()
	case !s.Outbound:
		return []Rule{s.from("mapped ports", Mapped, Accept), s.to("mapped ports", Mapped, Accept)}
	case s.Ingress == model.IngressOpen && !s.Private:
		return []Rule{s.from("outbound", AnyConn, Accept), s.to("ingress open", AnyConn, Accept)}
	}
	rules := []Rule{s.from("outbound", AnyConn, Accept), s.to("replies and mapped ports", Solicited, Accept)}
	return append(rules, s.directRules()...)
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
	if !s.Routed {
		// The bridge may hold other machines, which have no rule of their own.
		bridged := s.to("from the same bridge", AnyConn, Accept)
		bridged.In = is(s.Link)
		rules = append(rules, bridged)
	}
	return rules
}

// spanRules admit the neighbours on other hosts, and those hosts, as if they were on the
// bridge. Whoever gives a subnet a Span must drop forged sources in that range beforehand.
func (s subnet) spanRules() []Rule {
	if s.Part || !s.Span.IsValid() {
		return nil
	}
	if s.Outbound {
		return []Rule{s.fromSpan(Accept)} // The rule "outbound" admits the other direction.
	}
	out := s.from("to the span", AnyConn, Accept)
	out.Dst = is(s.Span)
	return []Rule{s.fromSpan(Accept), out}
}
