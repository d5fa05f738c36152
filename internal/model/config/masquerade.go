package config

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"nomad-bridge-cni/internal/model"
)

// Masquerade is the keys masquerade and noMasquerade.
type Masquerade struct {
	// Families takes the place of ipMasq for those that it has.
	Families map[model.Family]bool
	// Except are the destinations that see a container's own address, merged and sorted.
	Except []netip.Prefix
}

// Key returns one of the two keys that is set, or "".
func (m Masquerade) Key() string {
	switch {
	case len(m.Families) > 0:
		return "masquerade"
	case len(m.Except) > 0:
		return "noMasquerade"
	}
	return ""
}

// Of reports whether an entry's addresses of a family are masqueraded, and except towards what.
func (m Masquerade) Of(d *Delegate, family model.Family) (on bool, except []netip.Prefix) {
	on, set := m.Families[family]
	if !set || !d.masquerades() {
		on = d.Link.Masquerade
	}
	for _, prefix := range m.Except {
		if model.FamilyOf(prefix.Addr()) == family {
			on, except = on && prefix.Bits() > 0, append(except, prefix)
		}
	}
	if !on {
		return false, nil
	}
	return true, except
}

// masquerades reports whether the plugin has the key ipMasq.
func (d Delegate) masquerades() bool { return d.Type == TypeBridge || d.Type == TypePTP }

func readMasquerade(r Reader) (m Masquerade) {
	const key = "masquerade"
	var both bool
	var each Object
	switch raw, ok := r.Lookup(key); {
	case !ok:
	case json.Unmarshal(raw, &both) == nil:
		m.Families = map[model.Family]bool{model.IPv4: both, model.IPv6: both}
	case json.Unmarshal(raw, &each) == nil:
		m.Families = map[model.Family]bool{}
		for _, family := range model.Families {
			name := fmt.Sprint("ipv", family)
			if each.Has(name) {
				m.Families[family] = Read(r.Child(key, each), name, false)
			}
			each.Delete(name)
		}
		for _, other := range slices.Sorted(maps.Keys(each)) {
			r.Child(key, each).Failf(fmt.Sprintf("%.60s", other), "unknown key").Fixf(`use "ipv4" or "ipv6"`)
		}
	default:
		r.Failf(key, "%.60s is not true, false or an object", raw).Fixf(`write it like {"ipv4": true, "ipv6": false}`)
	}

	list := Read[[]string](r, "noMasquerade", nil)
	if len(list) > MaxPrefixes {
		r.Failf("noMasquerade", "exceeds the limit of %d CIDRs", MaxPrefixes).Fixf("use fewer, larger ones")
		return m
	}
	var builder netipx.IPSetBuilder
	for _, prefix := range parsePrefixes(r, "noMasquerade", list) {
		builder.AddPrefix(prefix)
	}
	set, _ := builder.IPSet() // an invalid prefix has been reported
	m.Except = set.Prefixes()
	return m
}
