package spec

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/tailscale/hujson"
	"go4.org/netipx"

	"nomad-bridge-cni/internal/model"
)

// PeerKind is a way to name the other end of a connection.
type PeerKind int

// The kinds of peer.
const (
	// AnyPeer stands for a "from" or "to" that is left out.
	AnyPeer PeerKind = iota
	JobPeer
	CIDRPeer
	HostPeer
	DomainPeer
	// PeerKinds is the number of kinds. A new kind goes before it.
	PeerKinds
)

// BySelector reports whether such a peer names containers by its Selector. Only such a peer can
// admit a container of another namespace under "isolateNamespaces".
func (k PeerKind) BySelector() bool { return k == JobPeer }

// Peer is one item of a "from" or "to".
type Peer struct {
	Kind     PeerKind
	Offset   Offset
	Selector Selector
	// Ranges is a CIDR less its exceptions, and CIDR the same in words.
	CIDR   string
	Ranges []netipx.IPRange
	Domain Domain
}

// peer reads a peer, and tells its kind by the keys that it has.
func (r *parser) peer(v *hujson.Value, d Direction) Peer {
	f := r.object(v, "a peer", "namespace", "job", "group", "cidr", "except", "host", "domain")
	peer := Peer{Offset: Offset(v.StartOffset)}
	host := f.get("host")
	cidr := f.get("cidr")
	except := f.get("except")
	domain := f.get("domain")
	onlyCIDRKeys := len(f) == 1 || (len(f) == 2 && except != nil)
	switch {
	case host != nil && len(f) == 1:
		peer.Kind = HostPeer
		isTrue := r.bool(host, "host")
		if !isTrue {
			r.failf(host, `"host" can only be true; remove the peer`)
		}
	case cidr != nil && onlyCIDRKeys:
		peer.Kind = CIDRPeer
		peer.Ranges, peer.CIDR = r.ranges(cidr, except)
	case domain != nil && len(f) == 1:
		peer.Kind = DomainPeer
		peer.Domain = r.domain(domain, d)
	case host == nil && cidr == nil && except == nil && domain == nil:
		peer.Kind = JobPeer
		peer.Selector = r.selector(v, f)
	default:
		r.failf(v, `a peer is a selector, or a "cidr" with its "except", or "host", or a "domain"; give each a peer of its own`)
	}
	return peer
}

func (r *parser) domain(v *hujson.Value, d Direction) Domain {
	if d == Ingress {
		r.failf(v, `a "domain" can only be in the "to" of an egress entry, since a client has no name; give its "cidr"`)
	}
	text := r.string(v, "domain")
	domain, err := ParseDomain(text)
	if err != nil {
		r.failf(v, "%.60q %v", text, err)
	}
	return domain
}

// ranges reads a CIDR and its exceptions, which may be nil.
func (r *parser) ranges(cidr, except *hujson.Value) (ranges []netipx.IPRange, words string) {
	whole := r.prefix(cidr, "cidr")
	if except == nil {
		return []netipx.IPRange{netipx.RangeOfPrefix(whole)}, whole.String()
	}
	var b netipx.IPSetBuilder
	b.AddPrefix(whole)
	parts := []string{whole.String(), "except"}
	r.each(except, "except", func(v *hujson.Value) {
		part := r.prefix(v, "except")
		if !whole.Contains(part.Addr()) || part.Bits() <= whole.Bits() {
			r.failf(v, "%s is not a part of %s; remove it", part, whole)
		}
		b.RemovePrefix(part)
		parts = append(parts, part.String())
	})
	set, _ := b.IPSet() // prefix has reported any that is not valid
	return set.Ranges(), strings.Join(parts, " ")
}

// prefix reads a CIDR or a single address.
func (r *parser) prefix(v *hujson.Value, key string) netip.Prefix {
	text := r.string(v, key)
	prefix, _ := netip.ParsePrefix(text) // After an error it is not valid.
	if addr, err := netip.ParseAddr(text); err == nil && addr.Zone() == "" {
		prefix = model.HostPrefix(addr)
	}
	if !prefix.IsValid() || prefix.Addr().Is4In6() {
		r.failf(v, `%.60q is not a CIDR; write it like "192.0.2.0/24"`, text)
	} else if prefix != prefix.Masked() {
		r.failf(v, "%s has bits beyond its length; write %q for the network, or %q for the one address",
			prefix, prefix.Masked(), prefix.Addr())
	}
	return prefix
}

// matches reports whether the peer names e, in an entry of direction d.
//
// A CIDR names another node's host only as a client. As a server, a node is reached by the same
// entries wherever the client runs, and so only by those that name hosts. Those leave out a node whose
// mapped ports cannot be told from its own services.
func (p *Peer) matches(d Direction, e Party) bool {
	otherHostAsClient := e.Kind == OtherHost && d == Ingress
	switch p.Kind {
	case JobPeer:
		return e.Kind == Container && p.Selector.Matches(e.Job)
	case CIDRPeer:
		return (e.Kind == Outside || otherHostAsClient) && p.contains(e.Addr)
	case HostPeer:
		return e.Kind == Host || otherHostAsClient || (e.Kind == OtherHost && !e.PortsUnknown)
	case DomainPeer:
		return slices.ContainsFunc(e.Names, p.Domain.Matches)
	default:
		return p.Kind == AnyPeer
	}
}

func (p *Peer) contains(addr netip.Addr) bool {
	return slices.ContainsFunc(p.Ranges, func(r netipx.IPRange) bool { return r.Contains(addr) })
}

// clientWords names the clients that the peer admits, for Party.Admits. It returns "" for a peer
// that needs no mention: the host may always connect, and a list that admits anyone is not spelt out.
func (p *Peer) clientWords() string {
	switch p.Kind {
	case JobPeer:
		return p.Selector.String()
	case CIDRPeer:
		return p.CIDR
	default:
		return ""
	}
}
