package iptables

import (
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
)

var filterForward = Chain{"filter", "FORWARD"}

// dockerPrefix begins the name of every chain of Docker's. Which of them FORWARD jumps
// to differs between releases: DOCKER-USER in all, DOCKER-ISOLATION-STAGE-1 and DOCKER
// up to 28.0.0, and DOCKER-FORWARD since.
const dockerPrefix = "DOCKER"

// ensureBelowDocker is ensure for the rule of FORWARD that leads to the admin chains. It goes
// first, but after Docker's jumps, whose drops an accept in those chains must not undo.
// Docker puts those on top whenever it starts or creates a network, so this is the one
// order that both keep.
func (s *script) ensureBelowDocker(have Listing, spec string) {
	rules := have[filterForward].Rules
	others := 0       // Other programs' rules.
	above := 0        // Those of them down to Docker's last jump.
	bypassed := false // Whether our rule comes before that jump.
	for i, rule := range rules {
		if rule == spec {
			continue
		}
		others++
		if strings.HasPrefix(target(rule), dockerPrefix) {
			above = others
			bypassed = others <= i
		}
	}
	inPlace := !bypassed && slices.Contains(rules, spec)
	if above == 0 || inPlace {
		s.ensure(have, filterForward, spec, true)
		return
	}
	if bypassed {
		s.Note(model.OrderDrift, "jump to "+forwardChain.Name+" comes before Docker's chains in "+filterForward.String())
	} else {
		s.Note(model.Missing, "rule in "+filterForward.String()+": "+spec)
		s.Flushed = true
	}
	for range have.count(filterForward, spec) {
		s.edit("-D", filterForward, spec)
	}
	s.insert(filterForward, above, others, spec)
}
