package model

import "slices"

// Area is a part of the host's state.
type Area int

// The areas in which something can fail.
const (
	// InFirewall is the networks' own rules, on either backend.
	InFirewall Area = iota
	// InAdminChains is the operator's rules, which we put back after a flush.
	InAdminChains
	// InDelegates is the rules that only a stock plugin can write.
	InDelegates
	// InFirewalld is what we keep in firewalld's configuration.
	InFirewalld
	// InLinks is bridges, veths, routes and sysctls, and the rules that limit forwarding.
	InLinks
	// InFeatureRules is a feature's nftables tables, and the connections that they judge.
	InFeatureRules
	// InFeatureLinks is whatever else a feature keeps on the host.
	InFeatureLinks
)

// Failure is something that a Syncer could not do, and who depends on it. A call fails only for
// the failures that concern its own network, so that one broken network cannot stop the rest.
type Failure struct {
	Err  error
	Area Area
	// LeavesRules means that the rules of a removed container may still be in place.
	LeavesRules bool

	// The fields below say which networks are concerned: those that Networks names, and those that
	// match the first of the other fields that is set.

	Networks []string
	Backend  Backend
	Family   Family
	Link     string
	// Forwarding stands for every network that needs the host to forward packets.
	Forwarding bool
}

// Concerns reports whether the failure keeps a network from working.
func (f Failure) Concerns(n Network) bool {
	switch {
	case slices.Contains(f.Networks, n.Name):
		return true
	case f.Backend != "":
		return f.Backend == n.Backend
	case f.Family != 0:
		return n.Serves(f.Family)
	case f.Link != "":
		return slices.Contains(n.Links.SharedNames(), f.Link)
	}
	return f.Forwarding && n.Links.NeedForwarding()
}
