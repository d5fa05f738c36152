package config

import (
	"net/netip"

	"github.com/containernetworking/cni/pkg/types"
)

// readDNS reads the specification's dns key. As in the stock plugins, a doubtful value
// is passed on.
func (n *Network) readDNS(entry Reader) {
	r := entry.readChild("dns")
	n.DNS = types.DNS{
		Nameservers: Read[[]string](r, "nameservers", nil),
		Domain:      Read(r, "domain", ""),
		Search:      Read[[]string](r, "search", nil),
		Options:     Read[[]string](r, "options", nil),
	}
	known := []string{"nameservers", "domain", "search", "options"}
	for _, key := range r.sortedKeys() {
		if !among(known, key) {
			n.warnf(`the key %.60q of "dns" is none of %q, and is ignored`, key, known)
		}
	}
	for _, server := range n.DNS.Nameservers {
		if _, err := netip.ParseAddr(server); err != nil {
			n.warnf("dns.nameservers: %.60q is not an IP address, so resolvers will ignore it", server)
		}
	}
}
