package config

import "net/netip"

// NomadSubnet is the subnet of `mode = "bridge"`, unless Nomad's client block names another.
const NomadSubnet = "172.26.64.0/20"

// PrivateSubnets says which masqueraded subnets answer only at their mapped ports when
// the configuration has no "ingress". It is not a key: whoever parses the configuration sets it.
type PrivateSubnets int

const (
	// AllPrivate is for a conflist that names this plugin.
	AllPrivate PrivateSubnets = iota
	// NomadsDefaultPrivate is for a conflist that Nomad has written. Those always masquerade, so that
	// says nothing of the operator's wishes. Only NomadSubnet is private, since whoever chose another
	// subnet may have done so in order to route it.
	NomadsDefaultPrivate
	// NonePrivate is for a network that we only prepare for the stock plugins.
	NonePrivate
)

// PrivateByDefault reports whether a masqueraded subnet is among the private ones.
func (n *Network) PrivateByDefault(subnet netip.Prefix) bool {
	if n.Private == NomadsDefaultPrivate {
		return subnet == netip.MustParsePrefix(NomadSubnet)
	}
	return n.Private == AllPrivate
}
