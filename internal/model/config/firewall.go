package config

import (
	"cmp"
	"slices"
)

// Firewall is a firewall entry.
type Firewall struct {
	AdminChain string
	// OpenByDefault means that ingress is open unless the configuration says otherwise.
	OpenByDefault bool
	// Zone is where it puts containers if firewalld runs. It may be empty.
	Zone string
	// Opaque means that it asks for what only the stock plugin does.
	Opaque bool
	// FiltersNeighbours means that its rules judge the packets between the ports of one bridge.
	FiltersNeighbours bool
}

func readFirewall(r Reader) *Firewall {
	backend := Read(r, "backend", "")
	ingress := Read(r, "ingressPolicy", "")
	otherBackend := backend != "" && backend != "iptables"
	isolates := ingress != "" && ingress != "open"
	return &Firewall{
		AdminChain:        readAdminChain(r),
		OpenByDefault:     true,
		FiltersNeighbours: ingress == "isolated",
		Zone:              FirewalldZone(r.Object),
		Opaque:            otherBackend || isolates || r.Has("firewalldZone"),
	}
}

func readAdminChain(r Reader) string {
	const (
		key     = "iptablesAdminChainName"
		longest = 28
	)
	name := cmp.Or(Read(r, key, ""), DefaultAdminChain)
	reserved := []string{"INPUT", "FORWARD", "OUTPUT", "ACCEPT", "DROP", "RETURN", "CNI-FORWARD", "NOMAD-CNI-FORWARD"}
	if !isName(name, longest) || slices.Contains(reserved, name) {
		r.Failf(key, "%.60q cannot be an admin chain", name).
			Fixf("use up to %d letters, digits, dashes and underscores, as in %q", longest, DefaultAdminChain)
	}
	return name
}

// FirewalldZone returns the zone in which a firewall entry puts its containers where
// firewalld runs, as the stock plugin reads it. It is empty if the entry wants none.
func FirewalldZone(entry Object) string {
	if entry.text("backend") == "iptables" {
		return ""
	}
	return cmp.Or(entry.text("firewalldZone"), "trusted")
}
