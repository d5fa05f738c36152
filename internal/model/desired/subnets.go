package desired

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// subnets returns how every subnet is treated, in an order that does not depend on
// which container came last.
func subnets(s Snapshot) (all []model.Subnet) {
	var groups []*group
	groupOf := func(subnet model.Subnet) *group {
		at := slices.IndexFunc(groups, func(g *group) bool { return g.Same(subnet) })
		if at < 0 {
			at, groups = len(groups), append(groups, &group{Subnet: subnet, variants: map[string]*variant{}})
		}
		groups[at].add(subnet)
		return groups[at]
	}
	for _, n := range s.Networks {
		for _, subnet := range n.Subnets {
			groupOf(subnet.InForce(n.Access)).stored = true
		}
	}
	// Containers that have the same address stay in this order.
	running := s.In(model.Attached)
	slices.SortFunc(running, func(a, b *model.Attachment) int {
		return cmp.Or(strings.Compare(a.ContainerID, b.ContainerID), strings.Compare(a.IfName, b.IfName))
	})
	for _, rec := range running {
		access := s.accessOf(rec)
		for _, subnet := range rec.Network.Subnets {
			subnet.Private = subnet.Private || (subnet.Masquerade && s.isPrivate(rec.Network.Name, subnet))
			subnet = subnet.InForce(access)
			groupOf(subnet).addMember(subnet, rec)
		}
		for _, subnet := range rec.Subnets {
			all = append(all, subnet.InForce(access))
		}
	}
	for _, g := range groups {
		all = append(all, g.subnets()...)
	}
	slices.SortStableFunc(all, func(a, b model.Subnet) int {
		return cmp.Or(a.Prefix.Compare(b.Prefix), strings.Compare(a.Link, b.Link), cmp.Compare(a.Backend, b.Backend))
	})
	return all
}

// isPrivate reports whether the stored network of that name has the subnet as a private
// one. That closes all of its masqueraded containers, even those of a release that had no
// such default, just as an edit of its access would.
func (s Snapshot) isPrivate(network string, subnet model.Subnet) bool {
	stored := s.Network(network)
	return stored != nil && slices.ContainsFunc(stored.Subnets, func(o model.Subnet) bool { return o.Same(subnet) && o.Private })
}

// group is all who describe one prefix on one link.
type group struct {
	// Subnet is the first description. stored says that it is a stored network's.
	model.Subnet
	stored   bool
	backends []model.Backend
	// limits holds the strictest that any of them sets. A stored network counts even
	// with no container, since it may have one whose record is lost.
	limits   model.Access
	outbound bool
	// span is the widest range that any of them has, since other hosts route all of the subnet.
	span netip.Prefix
	// variants are the ways in which the running containers were started.
	variants map[string]*variant
}

type variant struct {
	model.Subnet
	addrs netipx.IPSetBuilder
}

func (g *group) add(subnet model.Subnet) {
	g.backends = model.Union(g.backends, subnet.Backend)
	if subnet.Span.IsValid() && (!g.span.IsValid() || subnet.Span.Bits() < g.span.Bits()) {
		g.span = subnet.Span
	}
	g.limits = g.limits.Strictest(model.Access{Ingress: subnet.Ingress, AllowFrom: subnet.AllowFrom})
}

func (g *group) addMember(subnet model.Subnet, rec *model.Attachment) {
	if g.outbound = g.outbound || subnet.Outbound; !subnet.Outbound && subnet.Ingress == model.IngressOpen {
		subnet.Ingress = "" // its stock firewall plugin decides
	}
	// That which the stored network would make sorts first.
	outdated := subnet.Masquerade != g.Masquerade || !slices.Equal(subnet.NoMasquerade, g.NoMasquerade) ||
		subnet.SNAT != g.SNAT || (subnet.Ingress == model.IngressOpen) != (g.Ingress == model.IngressOpen) || subnet.Private != g.Private
	key := fmt.Sprint(outdated && g.stored, !subnet.Private, subnet.Ingress == model.IngressOpen, subnet.Masquerade, subnet.SNAT,
		subnet.Unmarked, subnet.Indirect, subnet.KeepSourceOn, subnet.Bypass, subnet.NoMasquerade, subnet.Mark, subnet.Siblings)
	if g.variants[key] == nil {
		g.variants[key] = &variant{Subnet: subnet}
	}
	for _, addr := range rec.Addrs() {
		if g.Prefix.Contains(addr) {
			g.variants[key].addrs.Add(addr)
		}
	}
}

// subnets returns the group's subnet, once for each backend.
//
// If its containers were not all started alike, the subnet is cut into parts. The
// first variant gets every address that no other has, so that its containers can come
// and go without a change of rules.
func (g *group) subnets() (all []model.Subnet) {
	keys, whole := slices.Sorted(maps.Keys(g.variants)), g.Subnet
	// Addresses with no record keep the stored network's private default, even if every
	// running container is open.
	if g.stored && g.Private && len(keys) > 0 && !g.variants[keys[0]].Private {
		const first = ""
		g.variants[first] = &variant{Subnet: g.Subnet}
		keys = slices.Insert(keys, 0, first)
	}
	if len(keys) > 0 {
		whole = g.variants[keys[0]].Subnet
		whole.Outbound = g.outbound
	}
	var parts []model.Subnet
	if len(keys) > 1 {
		var rest netipx.IPSetBuilder
		rest.AddPrefix(g.Prefix)
		for _, key := range keys[1:] {
			addrs, _ := g.variants[key].addrs.IPSet() // every address is valid
			rest.RemoveSet(addrs)
			parts = append(parts, partsOf(g.variants[key].Subnet, addrs)...)
		}
		addrs, _ := rest.IPSet()
		parts = append(parts, partsOf(whole, addrs)...)
		whole = model.Subnet{Prefix: g.Prefix, Link: g.Link, Routed: whole.Routed, Outbound: g.outbound, SNAT: portmap.SNATNone}
	}
	for _, subnet := range append(parts, whole) {
		subnet.OpenByDefault, subnet.AllowFrom, subnet.Span = false, g.limits.AllowFrom, g.span
		if g.limits.Ingress == model.IngressPublished {
			subnet.Ingress, subnet.Private = model.IngressPublished, false
		}
		for _, subnet.Backend = range g.backends {
			all = append(all, subnet)
		}
	}
	return all
}

func partsOf(subnet model.Subnet, addrs *netipx.IPSet) (parts []model.Subnet) {
	subnet.Peers, subnet.Part, subnet.Outbound = subnet.Prefix, true, false
	for _, subnet.Prefix = range addrs.Prefixes() {
		parts = append(parts, subnet)
	}
	return parts
}
