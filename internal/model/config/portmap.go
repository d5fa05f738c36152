package config

import (
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Portmap is a portmap entry.
type Portmap struct {
	SNAT    portmap.SNAT
	MarkBit int
	// Mappings are those written in the entry, unless the runtime has replaced them.
	Mappings []portmap.Mapping
	// Backend is empty if the entry leaves it open.
	Backend model.Backend
	// Opaque means that it has raw rule text, which only the stock plugin can use.
	Opaque bool
}

func readPortmap(r Reader) *Portmap {
	p := &Portmap{
		MarkBit: Read(r, "markMasqBit", portmap.DefaultMarkBit),
		Backend: readBackend(r, "backend"),
		Opaque:  hasRuleText(r),
		SNAT:    readSNAT(r),
	}
	if p.MarkBit < 0 || p.MarkBit > 31 {
		r.Failf("markMasqBit", "%d is not a bit of the packet mark", p.MarkBit).Fixf("use 0 to 31")
	}
	return p
}

func hasRuleText(r Reader) bool {
	conditions4 := Read[[]string](r, "conditionsV4", nil)
	conditions6 := Read[[]string](r, "conditionsV6", nil)
	return len(conditions4) > 0 || len(conditions6) > 0 || r.Has("externalSetMarkChain")
}

func readSNAT(r Reader) portmap.SNAT {
	snat := Read(r, "snat", true)
	if !snat {
		return portmap.SNATNone
	}
	masqAll := Read(r, "masqAll", false)
	if masqAll {
		return portmap.SNATAll
	}
	return portmap.SNATHairpin
}

// readMappings returns the portMappings of a runtimeConfig.
func readMappings(r Reader) []portmap.Mapping {
	raw, ok := r.Lookup(CapPortMappings)
	if !ok {
		return nil
	}
	mappings, err := portmap.Parse(raw)
	if err != nil {
		// Package portmap words its errors as "field: cause; fix" too.
		field, problem, _ := strings.Cut(err.Error(), ": ")
		cause, fix, _ := strings.Cut(problem, "; ")
		r.Failf(field, "%s", cause).Fixf("%s", fix)
	}
	return mappings
}

// mergeMappings returns the mappings that the runtime has sent, and those written in the entry whose
// host port it has left free. As in portmap.Parse, those for one address come before the rest.
func mergeMappings(sent, written []portmap.Mapping) []portmap.Mapping {
	if len(written) == 0 {
		return sent
	}
	all := slices.Clone(sent)
	for _, m := range written {
		if !slices.ContainsFunc(sent, m.Conflicts) {
			all = append(all, m)
		}
	}
	var specific, wildcards []portmap.Mapping
	for _, m := range all {
		if m.Specific() {
			specific = append(specific, m)
		} else {
			wildcards = append(wildcards, m)
		}
	}
	return append(specific, wildcards...)
}
