package model

import (
	"cmp"
	"net/netip"
	"slices"

	"go4.org/netipx"
)

// Ingress says whether routed hosts may connect straight to a container.
type Ingress string

// The values of the ingress key.
const (
	IngressOpen      Ingress = "open"
	IngressPublished Ingress = "published"
)

// Access says who may connect to a network's containers.
type Access struct {
	// Ingress is empty if the configuration leaves it to each subnet's default.
	Ingress Ingress `json:"ingress,omitempty"`
	// AllowFrom is empty if anyone may use the mapped ports.
	AllowFrom []netip.Prefix `json:"allowFrom,omitempty"`
}

// Equal reports whether both admit the same clients by the same rules.
func (a Access) Equal(o Access) bool {
	return a.Ingress == o.Ingress && slices.Equal(a.AllowFrom, o.AllowFrom)
}

// Strictest returns a's access under o's limits as well.
//
// Two AllowFrom lists cannot be intersected, since the result may be empty, and an empty list admits
// everyone. So it picks one of them, the same in either order: that which lies within the other, if
// one does.
func (a Access) Strictest(o Access) Access {
	if o.Ingress == IngressPublished {
		a.Ingress = IngressPublished
	}
	if len(o.AllowFrom) == 0 {
		return a
	}
	if len(a.AllowFrom) == 0 || compareLists(o.AllowFrom, a.AllowFrom) < 0 {
		a.AllowFrom = o.AllowFrom
	}
	return a
}

// compareLists orders lists of prefixes so that one which lies within another comes first. It looks
// at the lowest address that only one of them has, and puts the list without it first.
func compareLists(a, b []netip.Prefix) int {
	if slices.Equal(a, b) {
		return 0
	}
	byAddrs := slices.CompareFunc(rangesOf(a), rangesOf(b), func(x, y netipx.IPRange) int {
		return cmp.Or(y.From().Compare(x.From()), x.To().Compare(y.To()))
	})
	return cmp.Or(byAddrs, slices.CompareFunc(a, b, netip.Prefix.Compare))
}

func rangesOf(list []netip.Prefix) []netipx.IPRange {
	var builder netipx.IPSetBuilder
	for _, prefix := range list {
		builder.AddPrefix(prefix)
	}
	set, _ := builder.IPSet() // an invalid prefix is left out, and admits nobody anyway
	return set.Ranges()
}

// NarrowedTo returns as much of the change from a to next as lets nobody new in.
func (a Access) NarrowedTo(next Access) Access {
	if next.Ingress == IngressPublished || a.Ingress == IngressOpen {
		a.Ingress = next.Ingress
	}
	if a.allowsAllOf(next.AllowFrom) {
		a.AllowFrom = next.AllowFrom
	}
	return a
}

// allowsAllOf reports whether a's AllowFrom admits every client that the other list does.
func (a Access) allowsAllOf(allowFrom []netip.Prefix) bool {
	if len(a.AllowFrom) == 0 {
		return true
	}
	for _, source := range allowFrom {
		holdsSource := func(p netip.Prefix) bool { return p.Bits() <= source.Bits() && p.Contains(source.Addr()) }
		if !slices.ContainsFunc(a.AllowFrom, holdsSource) {
			return false
		}
	}
	return len(allowFrom) > 0
}
