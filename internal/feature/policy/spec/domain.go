package spec

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"unicode"
)

// Domain is a DNS name in lower case, with no final dot. If it starts with "*.", it stands for all
// names below the rest, at any depth, and not for the rest itself.
type Domain string

const wildcard = "*."

// The limits of RFC 1035.
const (
	maxDomain = 253
	maxLabel  = 63
)

// Matches reports whether the domain stands for a name, which must be in the same form.
func (d Domain) Matches(name string) bool {
	// In an escaped name a dot may be part of a label: "evil\.example.com" lies right below "com".
	if strings.Contains(name, `\`) {
		return false
	}
	if suffix, isWildcard := strings.CutPrefix(string(d), "*"); isWildcard {
		return strings.HasSuffix(name, suffix)
	}
	return name == string(d)
}

// ParseDomain accepts any case, and a final dot. Its error reads on from the text, in quotes.
func ParseDomain(text string) (Domain, error) {
	if strings.ContainsFunc(text, func(c rune) bool { return c > unicode.MaxASCII }) {
		return "", errors.New(`is not ASCII; write it as DNS has it, like "xn--mnchen-3ya.example", which the program idn2 prints`)
	}
	domain := strings.ToLower(strings.TrimSuffix(text, "."))
	name := strings.TrimPrefix(domain, wildcard)
	switch {
	case isAddress(domain):
		return "", errors.New(`is an address; give it as a "cidr"`)
	case strings.ContainsAny(name, "/:"):
		return "", errors.New(`is more than a name; leave out the scheme and the path, and give the port in "ports"`)
	case domain == "*":
		return "", errors.New(`is every name; to allow any address, use {"cidr": "0.0.0.0/0"}`)
	case strings.Contains(name, "*"):
		return "", errors.New(`has a misplaced *; it can only be the whole first label, as in "*.example.com"`)
	case strings.HasPrefix(domain, ".") && len(domain) > 1:
		return "", fmt.Errorf("starts with a dot; write %.60q for the names below it", "*"+domain)
	case len(domain) > maxDomain:
		return "", fmt.Errorf("is longer than the %d characters that a name may have", maxDomain)
	}
	for label := range strings.SplitSeq(name, ".") {
		if err := checkLabel(label); err != nil {
			return "", err
		}
	}
	return Domain(domain), nil
}

func isAddress(text string) bool {
	addr, _, _ := strings.Cut(text, "/")
	_, err := netip.ParseAddr(addr)
	return err == nil
}

func checkLabel(label string) error {
	if label == "" || len(label) > maxLabel {
		return fmt.Errorf("is not a name; put 1 to %d characters between its dots", maxLabel)
	}
	for _, c := range label {
		if !unicode.IsLetter(c) && !unicode.IsDigit(c) && c != '-' && c != '_' {
			return fmt.Errorf("has a %q; write one name, of letters, digits, hyphens and underscores", c)
		}
	}
	return nil
}

// Domains returns those among the entry's peers.
func (e *Entry) Domains() (domains []Domain) {
	for _, peer := range e.Peers {
		if peer.Kind == DomainPeer {
			domains = append(domains, peer.Domain)
		}
	}
	return domains
}

// Domains returns those to which the party's rules let it connect, in order.
func (p Party) Domains() (domains []Domain) {
	for _, rule := range p.rules[Egress] {
		for i := range rule.Entries[Egress] {
			if entry := &rule.Entries[Egress][i]; len(entry.Ports) > 0 {
				domains = append(domains, entry.Domains()...)
			}
		}
	}
	slices.Sort(domains)
	return slices.Compact(domains)
}

// firstDomain returns the first peer that is a domain, and reports whether there is one.
func (p *Policy) firstDomain() (first Peer, found bool) {
	p.eachPeer(func(peer Peer) {
		if peer.Kind == DomainPeer && !found {
			first, found = peer, true
		}
	})
	return first, found
}
