// Package firewall describes the packet rules that the host should have, as
// data. Its subpackages iptables and nftables make the kernel match.
package firewall

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/pkg/portmap"
)

// Backend is a way to write rules.
type Backend string

// The values of the backend key.
const (
	IPTables Backend = "iptables"
	NFTables Backend = "nftables"
)

// Family is an IP version.
type Family int

// The two families.
const (
	IPv4 Family = 4
	IPv6 Family = 6
)

// Families lists both.
var Families = [2]Family{IPv4, IPv6}

// FamilyOf returns the family of addr.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

// Unspecified returns 0.0.0.0 or ::.
func (f Family) Unspecified() netip.Addr {
	if f == IPv4 {
		return netip.IPv4Unspecified()
	}
	return netip.IPv6Unspecified()
}

// Multicast returns the family's multicast range.
func (f Family) Multicast() netip.Prefix {
	if f == IPv4 {
		return netip.MustParsePrefix("224.0.0.0/4")
	}
	return netip.MustParsePrefix("ff00::/8")
}

// State is everything that the firewall should hold.
type State struct {
	Bases    []Base
	Segments []Segment
	// Publications are ordered newest first: the first to name a port gets it.
	Publications []Publication
	// Departures are containers whose rules must go, whoever wrote them.
	Departures []Departure
	// Orphaned reports whether a running container of which there is no record
	// has an address in the prefix. Rules of ours that serve one are kept.
	Orphaned func(netip.Prefix) bool
}

// Base is what a network needs before its first container: the shared chains.
type Base struct {
	Backend Backend `json:"backend"`
	Family  Family  `json:"family"`
	MarkBit int     `json:"markBit"`
	// AdminChain is the operator's chain, consulted before our accepts, if any.
	AdminChain string `json:"adminChain"`
}

// Segment is one subnet of a network, and the policy for its traffic. Where no
// link tells the containers from the rest of a LAN, each is a segment by itself.
type Segment struct {
	Backend Backend      `json:"backend"`
	Subnet  netip.Prefix `json:"subnet"`
	// Peers is the subnet around a segment that is a single container.
	Peers netip.Prefix `json:"peers,omitzero"`
	// Link is the host's interface to the subnet; empty if there are many.
	Link string `json:"link,omitempty"`
	// Routed means that the host is the subnet's gateway, so the subnet holds
	// containers alone. Otherwise it may be a LAN, which we must not open.
	Routed     bool `json:"routed,omitempty"`
	Outbound   bool `json:"outbound,omitempty"`
	Masquerade bool `json:"masquerade,omitempty"`
	// Ingress is empty if direct connections are left to the host's firewall.
	Ingress   Ingress        `json:"ingress,omitempty"`
	AllowFrom []netip.Prefix `json:"allowFrom,omitempty"`
	SNAT      portmap.SNAT   `json:"snat"`
	// Unmarked means that no container's own iptables chain serves SNAT.
	Unmarked bool `json:"unmarked,omitempty"`
	// Indirect means that replies would bypass the host, so clients of mapped
	// ports are masqueraded, except those that arrive on the link KeepSourceOn.
	Indirect     bool   `json:"indirect,omitempty"`
	KeepSourceOn string `json:"keepSourceOn,omitempty"`
	// Bypass are the clients that a container answers through another interface.
	// They are masqueraded even if the segment is not Indirect.
	Bypass []netip.Prefix `json:"bypass,omitempty"`
}

// Ingress says whether routed hosts may connect straight to a container.
type Ingress string

// The values of the ingress key.
const (
	IngressOpen      Ingress = "open"
	IngressPublished Ingress = "published"
)

// Publication is the port mappings of one attachment.
type Publication struct {
	Owner    portmap.Owner
	Backend  Backend
	Mappings []portmap.Mapping
	// Targets holds at most one container address of each family.
	Targets []netip.Prefix
	SNAT    portmap.SNAT
	// Opaque means that only the stock portmap plugin can write these rules.
	Opaque bool
}

// Departure is a container that is leaving or dead.
type Departure struct {
	Owner portmap.Owner
	// Stock means that stock plugins may have written masquerade rules for the
	// owner, and forward rules for Addrs.
	Stock bool
	Addrs []netip.Addr
}

// Mode says whether a Sync changes the kernel or only compares.
type Mode bool

// The two modes.
const (
	Apply  Mode = true
	DryRun Mode = false
)

// Problem is the way in which a rule differs from the desired state.
type Problem string

// The problems that a Sync mends.
const (
	Missing    Problem = "missing"
	Duplicated Problem = "duplicated"
	Stale      Problem = "stale"
	Shadowed   Problem = "shadowed"
)

// Change is one difference that a Sync found.
type Change struct {
	Problem Problem
	What    string
}

// Report is what a Sync found.
type Report struct {
	Changes []Change
	// Rewired lists container addresses whose port mappings changed.
	Rewired []netip.Addr
	// Flushed means that shared rules were missing, so any flow may have gone
	// untranslated and stock plugins may have lost rules too.
	Flushed bool
}

// Note adds a change.
func (r *Report) Note(problem Problem, what string) {
	r.Changes = append(r.Changes, Change{problem, what})
}

// Merge adds everything in o.
func (r *Report) Merge(o Report) {
	r.Changes = append(r.Changes, o.Changes...)
	r.Rewired = append(r.Rewired, o.Rewired...)
	r.Flushed = r.Flushed || o.Flushed
}

// Keeps reports whether an undesired rule of ours for subnet has to stay.
func (s State) Keeps(subnet netip.Prefix) bool {
	for _, segment := range s.Segments {
		if segment.Subnet == subnet {
			return false
		}
	}
	return subnet.IsValid() && s.Orphaned != nil && s.Orphaned(subnet)
}

// Same reports whether both segments are the same subnet on the same link,
// whatever their policies.
func (s Segment) Same(o Segment) bool { return s.Subnet == o.Subnet && s.Link == o.Link }

// Accommodate widens the masquerading to what o's container needs as well. That
// depends on a container's own routes, and so differs within one subnet.
func (s *Segment) Accommodate(o Segment) {
	if s.SNAT == portmap.SNATNone {
		return
	}
	if o.Indirect && o.KeepSourceOn == "" {
		s.Indirect, s.KeepSourceOn = true, ""
	}
	for _, clients := range o.Bypass {
		if !slices.Contains(s.Bypass, clients) {
			s.Bypass = append(slices.Clone(s.Bypass), clients)
		}
	}
	s.Bypass = slices.SortedFunc(slices.Values(s.Bypass), netip.Prefix.Compare)
}
