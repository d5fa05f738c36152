package iptables

import (
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

// Exemptions are rules at the top of CNI-HOSTPORT-DNAT that return before any container's
// chain sees the packet. Other programs' NAT rules still apply to it.

// ipv6Localhost is always exempt. Linux does not route ::1 off the host, so a translated
// client would hang. Left alone it is refused at once, and moves on to 127.0.0.1.
var ipv6Localhost = "-d ::1/128 " + commentSpec("IPv6 "+firewall.ExemptionPurpose) + " -j RETURN"

func isExemption(spec string) bool {
	return strings.HasSuffix(spec, firewall.ExemptionPurpose+`" -j RETURN`)
}

// diffExemptions keeps the exemptions at the top of CNI-HOSTPORT-DNAT. It must run after
// diffPorts, which may move a container's jump there.
func diffExemptions(s *script, have Listing, want firewall.Target, family model.Family) {
	exists := have.has(dnatChain) || slices.Contains(s.shared, dnatChain)
	if !exists || s.removes(dnatChain) {
		return
	}
	wanted := renderAll(firewall.Target{Rules: model.Rules{Exemptions: want.Exemptions}}, family)[firewall.Exempt]
	if family == model.IPv6 && want.Uses(model.IPTables, family) {
		wanted = slices.Insert(wanted, 0, ipv6Localhost)
	}
	present := slices.DeleteFunc(slices.Clone(have[dnatChain].Rules), func(spec string) bool { return !isExemption(spec) })
	wanted = s.withOrphans(want, wanted, present)
	if len(wanted)+len(present) == 0 {
		return
	}

	what := "exemptions in " + dnatChain.String()
	switch {
	case len(wanted) < len(present):
		s.Note(model.Stale, what)
	case !slices.Equal(wanted, present):
		s.Note(model.Missing, what)
	case !slices.Equal(wanted, s.preview(have, dnatChain)[:len(wanted)]):
		s.Note(model.Shadowed, what)
	default:
		return
	}
	for _, spec := range present {
		s.edit("-D", dnatChain, spec)
	}
	for _, spec := range slices.Backward(wanted) {
		s.edit("-I", dnatChain, spec)
	}
}
