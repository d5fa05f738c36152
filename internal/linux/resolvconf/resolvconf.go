package resolvconf

import (
	"iter"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"
)

// Host is the host's own file.
const Host = "/etc/resolv.conf"

// Parse adds up repeated lines as host-local does.
func Parse(text string) (dns types.DNS) {
	for keyword, values := range settings(text) {
		switch keyword {
		case "nameserver":
			dns.Nameservers = append(dns.Nameservers, values[0])
		case "domain":
			dns.Domain = values[0]
		case "search":
			dns.Search = append(dns.Search, values...)
		case "options":
			dns.Options = append(dns.Options, values...)
		}
	}
	return dns
}

// SearchList returns the domains that libc would search: those of the last "search" or "domain" line.
func SearchList(text string) (domains []string) {
	for keyword, values := range settings(text) {
		switch keyword {
		case "search":
			domains = values
		case "domain":
			domains = values[:1]
		}
	}
	startsComment := func(word string) bool { return strings.ContainsAny(word[:1], "#;") }
	if comment := slices.IndexFunc(domains, startsComment); comment >= 0 {
		domains = domains[:comment]
	}
	// systemd-resolved writes the root for an empty list.
	return slices.DeleteFunc(domains, func(domain string) bool { return domain == "." })
}

// settings yields the first word and the others of each line that has several.
func settings(text string) iter.Seq2[string, []string] {
	return func(yield func(string, []string) bool) {
		for line := range strings.Lines(text) {
			words := strings.Fields(line)
			if len(words) >= 2 && !yield(words[0], words[1:]) {
				return
			}
		}
	}
}
