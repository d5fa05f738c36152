package iptables

import (
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// Nomad keeps a rule in its admin chain that accepts everything to its bridge, and writes it
// again before each ADD. Admin chains come early in FORWARD, so that rule would overrule the
// operator's drops. For a subnet that we serve, a RETURN goes just before it, which leaves
// the packet to the rest of FORWARD and then to our own accepts.

var nomadAdminChain = Chain{"filter", config.NomadAdminChain}

// returnEnd ends our RETURN, which begins as Nomad's accept does.
const returnEnd = `-m comment --comment "NOMAD-CNI-FORWARD admits this later" -j RETURN`

func isBypass(spec string) bool { return strings.HasSuffix(spec, returnEnd) }

// nomadRules maps the accept that Nomad would write for each subnet that we serve to our
// RETURN for it.
type nomadRules map[string]string

func nomadRulesFor(want firewall.Target) nomadRules {
	rules := nomadRules{}
	for _, subnet := range want.Subnets {
		if subnet.Routed && subnet.Outbound {
			match := fmt.Sprintf("-d %s -o %s ", subnet.Prefix, subnet.Link)
			rules[match+"-j ACCEPT"] = match + returnEnd
		}
	}
	return rules
}

// has reports whether a rule of an admin chain is Nomad's accept or our RETURN, and so not the operator's.
func (n nomadRules) has(chain, spec string) bool {
	return chain == nomadAdminChain.Name && (isBypass(spec) || n[spec] != "")
}

// leaveOut returns the operator's own rules among those of an admin chain.
func (n nomadRules) leaveOut(chain string, specs []string) []string {
	return slices.DeleteFunc(slices.Clone(specs), func(spec string) bool { return n.has(chain, spec) })
}

// diffNomadBypass keeps a RETURN before each of Nomad's accepts whose work we do, and no other.
func diffNomadBypass(s *script, have Listing, want firewall.Target) {
	present := have[nomadAdminChain].Rules
	bypassOf := nomadRulesFor(want)
	var wanted []string
	for _, spec := range slices.DeleteFunc(slices.Clone(present), isBypass) {
		if bypass := bypassOf[spec]; bypass != "" {
			wanted = append(wanted, bypass)
		}
		wanted = append(wanted, spec)
	}
	if slices.Equal(present, wanted) {
		return
	}

	if len(wanted) < len(present) {
		s.Note(model.Stale, "rules in "+nomadAdminChain.String())
	} else {
		s.Note(model.OrderDrift, "Nomad's own accept in "+nomadAdminChain.String()+" comes before the drops of "+filterForward.String())
	}
	length := len(present)
	for _, spec := range present {
		if isBypass(spec) {
			s.edit("-D", nomadAdminChain, spec)
			length--
		}
	}
	for i, spec := range wanted {
		if isBypass(spec) {
			s.insert(nomadAdminChain, i, length, spec)
			length++
		}
	}
}
