package model_test

import (
	"net/netip"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/model"
)

// accesses returns each ingress with each list of up to two prefixes, which nest,
// adjoin, lie apart or differ in family.
func accesses() (all []model.Access) {
	lists := [][]netip.Prefix{nil}
	var prefixes []netip.Prefix
	for _, text := range []string{"0.0.0.0/0", "10.0.0.0/8", "10.0.0.0/9", "10.128.0.0/9", "192.0.2.0/24", "::/0", "2001:db8::/32"} {
		prefix := netip.MustParsePrefix(text)
		lists = append(lists, []netip.Prefix{prefix})
		for _, earlier := range prefixes {
			lists = append(lists, []netip.Prefix{prefix, earlier})
		}
		prefixes = append(prefixes, prefix)
	}
	for _, ingress := range []model.Ingress{"", model.IngressOpen, model.IngressPublished} {
		for _, list := range lists {
			all = append(all, model.Access{Ingress: ingress, AllowFrom: list})
		}
	}
	return all
}

// clients is a set of clients, a bit for each.
type clients uint

// portClients returns who may use a mapped port, of one source from each range that the
// lists tell apart.
func portClients(a model.Access) (set clients) {
	for i, text := range []string{"10.0.0.1", "10.128.0.1", "192.0.2.1", "203.0.113.1", "2001:db8::1", "fd00::1"} {
		source := netip.MustParseAddr(text)
		if len(a.AllowFrom) == 0 || slices.ContainsFunc(a.AllowFrom, func(p netip.Prefix) bool { return p.Contains(source) }) {
			set |= 1 << i
		}
	}
	return set
}

// directClients returns who may connect to a container's own address: one whom the
// host's firewall admits, and one whom it does not.
func directClients(a model.Access) clients {
	return map[model.Ingress]clients{model.IngressPublished: 0b00, "": 0b01, model.IngressOpen: 0b11}[a.Ingress]
}

func TestNarrowedToLetsNobodyNewIn(t *testing.T) {
	all := accesses()
	for _, old := range all {
		for _, next := range all {
			got := old.NarrowedTo(next)
			for _, admitted := range []func(model.Access) clients{portClients, directClients} {
				if admitted(got)&^admitted(old) != 0 {
					t.Fatalf("%v narrowed to %v is %v, which admits a client that was refused", old, next, got)
				}
				if admitted(old)&admitted(next)&^admitted(got) != 0 {
					t.Fatalf("%v narrowed to %v is %v, which refuses a client that both admit", old, next, got)
				}
			}
		}
	}
}

func allowing(texts ...string) (a model.Access) {
	for _, text := range texts {
		a.AllowFrom = append(a.AllowFrom, netip.MustParsePrefix(text))
	}
	return a
}

func TestNarrowedToTakesNewLimitsAtOnce(t *testing.T) {
	open, published := model.Access{Ingress: model.IngressOpen}, model.Access{Ingress: model.IngressPublished}
	wide, narrow := allowing("10.0.0.0/8", "2001:db8::/32"), allowing("10.1.0.0/16")
	for name, c := range map[string]struct{ old, next, want model.Access }{
		"published":             {model.Access{}, published, published},
		"no longer open":        {open, model.Access{}, model.Access{}},
		"a first list":          {model.Access{}, wide, wide},
		"a narrower list":       {wide, narrow, narrow},
		"one limit for another": {wide, published, model.Access{Ingress: model.IngressPublished, AllowFrom: wide.AllowFrom}},
	} {
		if got := c.old.NarrowedTo(c.next); !got.Equal(c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestStrictestKeepsEitherSidesLimits(t *testing.T) {
	all := accesses()
	for _, a := range all {
		for _, b := range all {
			got, ingress := a.Strictest(b), a.Ingress
			if b.Ingress == model.IngressPublished {
				ingress = b.Ingress
			}
			isOneOfThem := slices.Equal(got.AllowFrom, a.AllowFrom) || slices.Equal(got.AllowFrom, b.AllowFrom)
			if got.Ingress != ingress || !isOneOfThem || (len(got.AllowFrom) == 0) != (len(a.AllowFrom)+len(b.AllowFrom) == 0) {
				t.Fatalf("the strictest of %v and %v is %v", a, b, got)
			}
			for _, either := range []clients{portClients(a), portClients(b)} {
				if either&^portClients(got) == 0 && either != portClients(got) {
					t.Fatalf("the strictest of %v and %v is %v, though the other list lies within it", a, b, got)
				}
			}
			if reversed := b.Strictest(a); !slices.Equal(got.AllowFrom, reversed.AllowFrom) {
				t.Fatalf("the strictest of %v and %v is %v, but %v in the other order", a, b, got, reversed)
			}
		}
	}
}
