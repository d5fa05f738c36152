package survey

import (
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/trace"
)

// firewallOwner is a program that manages firewall rules, and has its own way to make an exception.
type firewallOwner string

const (
	ownerUnknown   firewallOwner = ""
	ownerUFW       firewallOwner = "ufw"
	ownerDocker    firewallOwner = "Docker"
	ownerFirewalld firewallOwner = "firewalld"
)

// ownerOf tells the program behind a drop by the names of its table or chains.
func ownerOf(stop trace.Stop) firewallOwner {
	if stop.Ruleset != nil {
		return ownerInIPTables(stop.Ruleset, stop.Fate)
	}
	_, name, _ := strings.Cut(stop.Drop.Table, " ")
	switch {
	case name == "firewalld":
		return ownerFirewalld
	case strings.HasPrefix(name, "docker"):
		return ownerDocker
	}
	return ownerUnknown
}

func ownerInIPTables(r *trace.Ruleset, end trace.Fate) firewallOwner {
	// A program owns its own chains, and the policy of a built-in chain that jumps to them.
	owns := func(prefix string) bool {
		jumpsThere := func(rule trace.Rule) bool { return strings.HasPrefix(rule.Target, prefix) }
		return strings.HasPrefix(end.Chain.Name, prefix) || (end.Spec == "" && slices.ContainsFunc(r.Rules[end.Chain], jumpsThere))
	}
	hasZones := r.Listing[iptables.Chain{Table: "filter", Name: "FORWARD_ZONES"}].Policy != ""
	switch {
	case owns("ufw"):
		return ownerUFW
	case owns("DOCKER"):
		return ownerDocker
	case owns("FORWARD_ZONES"), owns("FWD"), end.Chain.Name == "FORWARD" && hasZones:
		return ownerFirewalld
	}
	return ownerUnknown
}

// culpritOf says in words where a packet was dropped, and by which program if that is known.
func culpritOf(stop trace.Stop) string {
	place := fmt.Sprintf("chain %s of nftables table %s", stop.Drop.Chain, stop.Drop.Table)
	byDefault := stop.Drop.ByPolicy
	if stop.Ruleset != nil {
		place = fmt.Sprintf("%s chain %s", stop.Ruleset.Program, stop.Fate.Chain)
		byDefault = stop.Fate.Spec == ""
	}
	culprit := "a rule in " + place
	if byDefault {
		culprit = "the policy of " + place
	}
	if isStrictForwardPorts(stop) {
		return culprit + " (firewalld's StrictForwardPorts)"
	}
	if owner := ownerOf(stop); owner != ownerUnknown {
		return culprit + " (" + string(owner) + ")"
	}
	return culprit
}
