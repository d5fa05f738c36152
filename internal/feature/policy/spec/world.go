package spec

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"nomad-bridge-cni/internal/model"
)

// world is every address, in ranges within which some rules make no difference.
type world []netipx.IPRange

// worldOf cuts the families' addresses wherever a CIDR of the parties' rules for a direction begins or ends.
func worldOf(families []model.Family, d Direction, parties ...Party) (w world) {
	var starts []netip.Addr
	for _, party := range parties {
		for peer := range party.peers(d) {
			for _, r := range peer.Ranges {
				starts = append(starts, r.From(), r.To().Next())
			}
		}
	}
	slices.SortFunc(starts, netip.Addr.Compare)
	for _, family := range families {
		rest := netipx.RangeOfPrefix(netip.PrefixFrom(family.Unspecified(), 0))
		for _, start := range starts {
			if rest.Contains(start) && start != rest.From() {
				w = append(w, netipx.IPRangeFrom(rest.From(), start.Prev()))
				rest = netipx.IPRangeFrom(start, rest.To())
			}
		}
		w = append(w, rest)
	}
	return w
}

// group joins the ranges that have the same ports, and returns those ports by the name
// of each such group.
func (w world) group(portsOf func(netip.Addr) Ports) map[string]Ports {
	members, ports := map[string]world{}, map[string]Ports{}
	for _, r := range w {
		if open := portsOf(r.From()); len(open) > 0 {
			key := open.String()
			members[key] = append(members[key], r)
			ports[key] = open
		}
	}
	named := map[string]Ports{}
	for key, ranges := range members {
		named[w.name(ranges)] = ports[key]
	}
	return named
}

// name describes some of the ranges as briefly as it can.
func (w world) name(part world) string {
	if len(part) == len(w) {
		return "outside"
	}
	var in, out netipx.IPSetBuilder
	for _, r := range part {
		in.AddRange(r)
		out.AddPrefix(netip.PrefixFrom(model.FamilyOf(r.From()).Unspecified(), 0))
	}
	list := func(b *netipx.IPSetBuilder) string {
		set, _ := b.IPSet() // every range is valid
		return strings.Trim(fmt.Sprint(set.Prefixes()), "[]")
	}
	families := list(&out)
	for _, r := range part {
		out.RemoveRange(r)
	}
	if except := families + " except " + list(&out); len(except) < len(list(&in)) {
		return except
	}
	return list(&in)
}
