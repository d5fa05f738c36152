package iptables

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/model"
)

// Nomad keeps a rule in its admin chain that accepts everything to its bridge, and writes it
// again before each ADD. Admin chains come early in FORWARD, so that rule would overrule the
// operator's drops. For a subnet that we serve, a RETURN goes just before it, which leaves
// the packet to the rest of FORWARD and then to our own accepts.

var nomadAdminChain = Chain{"filter", config.NomadAdminChain}

var nomadsAccept = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^-d \S+ -o \S+ -j ACCEPT$`) })

// bypassEnd ends our RETURN, which begins as Nomad's accept does.
const bypassEnd = `-m comment --comment "NOMAD-CNI-FORWARD admits this later" -j RETURN`

// belongsToNomad reports whether a rule of an admin chain is Nomad's accept or our way
// round it, and so not the operator's.
func belongsToNomad(chain, spec string) bool {
	return chain == nomadAdminChain.Name && (strings.HasSuffix(spec, bypassEnd) || nomadsAccept().MatchString(spec))
}

// diffNomadBypass keeps a RETURN before each of Nomad's accepts whose work we do, and no other.
func diffNomadBypass(s *script, have Listing, want model.Rules) {
	present := have[nomadAdminChain].Rules
	bypassOf := map[string]string{}
	for _, subnet := range want.Subnets {
		if subnet.Routed && subnet.Outbound {
			match := fmt.Sprintf("-d %s -o %s ", subnet.Prefix, subnet.Link)
			bypassOf[match+"-j ACCEPT"] = match + bypassEnd
		}
	}
	isBypass := func(spec string) bool { return strings.HasSuffix(spec, bypassEnd) }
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
