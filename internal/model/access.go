package model

import (
	"cmp"
	"net/netip"
	"slices"

	"go4.org/netipx"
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

// Strictest returns a's access under o's limits as well. Of two different lists it
// picks the same one in either order, since no list can stand for neither: the one that
// lies within the other, if one does.
func (a Access) Strictest(o Access) Access {
	if o.Ingress == IngressPublished {
		a.Ingress = IngressPublished
	}
	if len(o.AllowFrom) > 0 && (len(a.AllowFrom) == 0 || compareLists(o.AllowFrom, a.AllowFrom) < 0) {
		a.AllowFrom = o.AllowFrom
	}
	return a
}

// compareLists puts that list first which lacks the lowest address that only one has.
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
	allowed := func(source netip.Prefix) bool {
		return slices.ContainsFunc(a.AllowFrom, func(p netip.Prefix) bool { return p.Bits() <= source.Bits() && p.Contains(source.Addr()) })
	}
	if len(a.AllowFrom) == 0 || (len(next.AllowFrom) > 0 && !slices.ContainsFunc(next.AllowFrom, func(p netip.Prefix) bool { return !allowed(p) })) {
		a.AllowFrom = next.AllowFrom
	}
	return a
}
