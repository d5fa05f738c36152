package config

import (
	"encoding/json"
	"fmt"
	"net/netip"

	"go4.org/netipx"

	"nomad-bridge-cni/internal/model"
)

// Masquerade is the keys masquerade and noMasquerade.
type Masquerade struct {
	// Families says whether to masquerade each family. For one that it lacks, an entry's ipMasq decides.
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

// Of reports whether an entry's addresses of a family are masqueraded. If they are, except has the
// destinations that see the container's own address even so.
func (m Masquerade) Of(d *Delegate, family model.Family) (on bool, except []netip.Prefix) {
	on, set := m.Families[family]
	if !set || !d.MakesVeth() {
		on = d.Link.Masquerade
	}
	if !on {
		return false, nil
	}
	for _, prefix := range m.Except {
		if model.FamilyOf(prefix.Addr()) != family {
			continue
		}
		if prefix.Bits() == 0 { // every destination is an exception
			return false, nil
		}
		except = append(except, prefix)
	}
	return true, except
}

func readMasquerade(r Reader) Masquerade {
	return Masquerade{Families: readMasqueradeFamilies(r), Except: readNoMasquerade(r)}
}

// readMasqueradeFamilies reads the key masquerade, which is one value for both families or an object
// with a value for each.
func readMasqueradeFamilies(r Reader) map[model.Family]bool {
	const key = "masquerade"
	raw, ok := r.Lookup(key)
	if !ok {
		return nil
	}
	var both bool
	if err := json.Unmarshal(raw, &both); err == nil {
		return map[model.Family]bool{model.IPv4: both, model.IPv6: both}
	}
	each := r.Child(key, r.Nested(key))
	if each.Object == nil {
		r.Failf(key, "%.60s is not true, false or an object", raw).Fixf(`write it like {"ipv4": true, "ipv6": false}`)
		return nil
	}
	families := map[model.Family]bool{}
	for _, family := range model.Families {
		name := fmt.Sprint("ipv", family)
		if each.Has(name) {
			families[family] = Read(each, name, false)
		}
	}
	for _, name := range each.sortedKeys() {
		if !among([]string{"ipv4", "ipv6"}, name) {
			each.Failf(shortened(name), "unknown key").Fixf(`use "ipv4" or "ipv6"`)
		}
	}
	return families
}

func readNoMasquerade(r Reader) []netip.Prefix {
	const key = "noMasquerade"
	list := Read[[]string](r, key, nil)
	if len(list) > MaxPrefixes {
		r.Failf(key, "exceeds the limit of %d CIDRs", MaxPrefixes).Fixf("use fewer, larger ones")
		return nil
	}
	var builder netipx.IPSetBuilder
	for _, prefix := range parsePrefixes(r, key, list) {
		builder.AddPrefix(prefix)
	}
	set, _ := builder.IPSet() // an invalid prefix has been reported
	return set.Prefixes()
}
