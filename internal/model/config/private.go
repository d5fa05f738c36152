package config

import "net/netip"

// NomadSubnet is that of `mode = "bridge"` unless Nomad's client block names another.
const NomadSubnet = "172.26.64.0/20"

// PrivateSubnets says which masqueraded subnets answer only at their mapped ports when
// the configuration has no "ingress". It is no key, but follows from who serves the network.
type PrivateSubnets int

const (
	// AllPrivate is for a conflist that names this plugin.
	AllPrivate PrivateSubnets = iota
	// NomadsDefaultPrivate is for a stock conflist that we serve. Nomad masquerades
	// whatever its subnet, so only the choice of another shows a wish to route it.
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
