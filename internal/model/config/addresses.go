package config

import (
	"net/netip"
	"strings"

	"nomad-bridge-cni/internal/model"
)

// ParseSubnet parses a subnet for containers, which is the value of key. It returns a valid one even
// after a fault, so that callers can go on.
func ParseSubnet(r Reader, key, text string) netip.Prefix {
	subnet, err := netip.ParsePrefix(text)
	addr := subnet.Addr()
	mostBits := addr.BitLen() - 2
	switch {
	case err != nil || addr.Is4In6():
		r.Failf(key, "%.60q is not a subnet", text).Fixf("write it in CIDR form, like %q", DefaultSubnet)
	case subnet != subnet.Masked():
		r.Failf(key, "%s has host bits set", subnet).Fixf("write %s", subnet.Masked())
	case subnet.Bits() > mostBits:
		r.Failf(key, "%s has no room for a gateway and a container", subnet).Fixf("use /%d or larger", mostBits)
	case addr.IsLoopback() || addr.IsMulticast() || addr.IsUnspecified():
		r.Failf(key, "%s is reserved", subnet).Fixf("choose a private range, like %q", DefaultSubnet)
	default:
		return subnet
	}
	return netip.MustParsePrefix(DefaultSubnet)
}

// parsePrefixes parses the list that is the value of key. It clears host bits.
func parsePrefixes(r Reader, key string, texts []string) (prefixes []netip.Prefix) {
	for _, text := range texts {
		prefix, ok := parseAddrOrPrefix(text)
		if !ok {
			r.Failf(key, "%.60q is not a CIDR", text).Fixf(`write it like "192.0.2.0/24"`)
		}
		prefixes = append(prefixes, prefix.Masked())
	}
	return prefixes
}

// readIPs returns the addresses in the list "ips".
func readIPs(r Reader) []netip.Addr {
	texts := Read[[]string](r, CapIPs, nil)
	return parseAddrs(r, CapIPs, texts)
}

// parseAddrs parses the list that is the value of key. It ignores prefix lengths.
func parseAddrs(r Reader, key string, texts []string) (addrs []netip.Addr) {
	if len(texts) > MaxPrefixes {
		r.Failf(key, "exceeds the limit of %d addresses", MaxPrefixes).Fixf("ask for fewer")
		return nil
	}
	for _, text := range texts {
		prefix, ok := parseAddrOrPrefix(text)
		if !ok {
			r.Failf(key, "%.60q is not an IP address", text).Fixf(`write it like "172.26.80.5"`)
			continue
		}
		addrs = append(addrs, prefix.Addr())
	}
	return addrs
}

// parseAddrOrPrefix takes a bare address for the prefix that holds it alone.
func parseAddrOrPrefix(text string) (netip.Prefix, bool) {
	text = strings.TrimSpace(text)
	if addr, err := netip.ParseAddr(text); err == nil {
		return model.HostPrefix(addr.Unmap()), addr.Zone() == ""
	}
	prefix, err := netip.ParsePrefix(text)
	return prefix, err == nil && !prefix.Addr().Is4In6()
}

// distinct returns the lists' addresses in order, each once.
func distinct(lists ...[]netip.Addr) (addrs []netip.Addr) {
	for _, list := range lists {
		addrs = model.Union(addrs, list...)
	}
	return addrs
}
