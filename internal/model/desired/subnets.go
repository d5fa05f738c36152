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
	var shared groups
	for _, n := range s.Networks {
		for _, subnet := range n.Subnets {
			g := shared.add(subnet.InForce(n.Access))
			g.stored = true
		}
	}
	for _, rec := range runningByName(s) {
		access := s.accessOf(rec)
		for _, subnet := range rec.Network.Subnets {
			if subnet.Masquerade && s.storedAsPrivate(rec.Network.Name, subnet) {
				subnet.Private = true
			}
			subnet = subnet.InForce(access)
			g := shared.add(subnet)
			g.addContainer(subnet, rec)
		}
		for _, subnet := range rec.Subnets {
			all = append(all, subnet.InForce(access))
		}
	}
	for _, g := range shared {
		all = append(all, g.subnets()...)
	}
	// Containers that have the same address stay in the order of their names.
	slices.SortStableFunc(all, func(a, b model.Subnet) int {
		return cmp.Or(a.Prefix.Compare(b.Prefix), strings.Compare(a.Link, b.Link), cmp.Compare(a.Backend, b.Backend))
	})
	return all
}

func runningByName(s Snapshot) []*model.Attachment {
	running := s.In(model.Attached)
	slices.SortFunc(running, func(a, b *model.Attachment) int {
		return cmp.Or(strings.Compare(a.ContainerID, b.ContainerID), strings.Compare(a.IfName, b.IfName))
	})
	return running
}

// storedAsPrivate reports whether the stored network of that name has the subnet as a private
// one. That closes all of its masqueraded containers, even those of a release that had no
// such default, just as an edit of its access would.
func (s Snapshot) storedAsPrivate(network string, subnet model.Subnet) bool {
	stored := s.Network(network)
	if stored == nil {
		return false
	}
	return slices.ContainsFunc(stored.Subnets, func(o model.Subnet) bool { return o.Same(subnet) && o.Private })
}

// group merges all descriptions of one prefix on one link. They come from stored networks and from
// the copies that containers keep.
type group struct {
	// first is the first description, and stored says that it is a stored network's.
	first  model.Subnet
	stored bool

	backends []model.Backend
	// limits is the strictest access of any description. A stored network counts even with no
	// container, since it may have one whose record is lost.
	limits model.Access
	// span is the widest Span of any description, since other hosts route all of the subnet.
	span netip.Prefix

	// outbound means that some running container's description has Outbound.
	outbound bool
	// variants are the ways in which the running containers were started, by their variantKey.
	variants map[string]*variant
}

// variant is the containers of a group that were started with the same settings.
type variant struct {
	settings model.Subnet
	addrs    netipx.IPSetBuilder
}

type groups []*group

// add merges a description into its group, which it makes if need be, and returns that.
func (all *groups) add(subnet model.Subnet) *group {
	at := slices.IndexFunc(*all, func(g *group) bool { return g.first.Same(subnet) })
	if at < 0 {
		at = len(*all)
		*all = append(*all, &group{first: subnet, variants: map[string]*variant{}})
	}
	g := (*all)[at]
	g.backends = model.Union(g.backends, subnet.Backend)
	g.limits = g.limits.Strictest(model.Access{Ingress: subnet.Ingress, AllowFrom: subnet.AllowFrom})
	isWidest := !g.span.IsValid() || subnet.Span.Bits() < g.span.Bits()
	if subnet.Span.IsValid() && isWidest {
		g.span = subnet.Span
	}
	return g
}

// addContainer puts a running container's addresses in the variant for its description.
func (g *group) addContainer(subnet model.Subnet, rec *model.Attachment) {
	g.outbound = g.outbound || subnet.Outbound
	if !subnet.Outbound && subnet.Ingress == model.IngressOpen {
		subnet.Ingress = "" // its stock firewall plugin decides
	}
	key := g.variantKey(subnet)
	if g.variants[key] == nil {
		g.variants[key] = &variant{settings: subnet}
	}
	for _, addr := range rec.Addrs() {
		if g.first.Prefix.Contains(addr) {
			g.variants[key].addrs.Add(addr)
		}
	}
}

// variantKey is equal for descriptions that need the same rules. Keys sort so that the variant
// which the stored network would make comes first, and then a private one before an open one.
func (g *group) variantKey(s model.Subnet) string {
	outdated := g.stored && !sameSettings(s, g.first)
	return fmt.Sprint(
		outdated, !s.Private, s.Ingress == model.IngressOpen, s.Masquerade, s.SNAT,
		s.Unmarked, s.Indirect, s.KeepSourceOn, s.Bypass, s.NoMasquerade, s.Mark, s.Siblings,
	)
}

// sameSettings compares what a conflist decides, as opposed to a container's own routes.
func sameSettings(a, b model.Subnet) bool {
	return a.Masquerade == b.Masquerade &&
		slices.Equal(a.NoMasquerade, b.NoMasquerade) &&
		a.SNAT == b.SNAT &&
		(a.Ingress == model.IngressOpen) == (b.Ingress == model.IngressOpen) &&
		a.Private == b.Private
}

// subnets returns the group's subnet and any parts of it, once for each backend.
func (g *group) subnets() (all []model.Subnet) {
	for _, subnet := range g.cut() {
		subnet.OpenByDefault = false
		subnet.AllowFrom = g.limits.AllowFrom
		subnet.Span = g.span
		if g.limits.Ingress == model.IngressPublished {
			subnet.Ingress = model.IngressPublished
			subnet.Private = false
		}
		for _, backend := range g.backends {
			subnet.Backend = backend
			all = append(all, subnet)
		}
	}
	return all
}

// cut returns the subnet alone if its containers were all started alike, and else its parts and
// then the whole.
//
// The first variant gets every address that no other has, so that its containers can come and go
// without a change of rules.
func (g *group) cut() []model.Subnet {
	variants := g.sortedVariants()
	if len(variants) == 0 {
		return []model.Subnet{g.first}
	}
	usual := variants[0].settings
	usual.Outbound = g.outbound
	if len(variants) == 1 {
		return []model.Subnet{usual}
	}

	var parts []model.Subnet
	var rest netipx.IPSetBuilder
	rest.AddPrefix(g.first.Prefix)
	for _, v := range variants[1:] {
		addrs, _ := v.addrs.IPSet() // every address is valid
		rest.RemoveSet(addrs)
		parts = append(parts, partsOf(v.settings, addrs)...)
	}
	restAddrs, _ := rest.IPSet()
	parts = append(parts, partsOf(usual, restAddrs)...)

	whole := model.Subnet{
		Prefix:   g.first.Prefix,
		Link:     g.first.Link,
		Routed:   usual.Routed,
		Outbound: g.outbound,
		SNAT:     portmap.SNATNone,
	}
	return append(parts, whole)
}

func (g *group) sortedVariants() (variants []*variant) {
	for _, key := range slices.Sorted(maps.Keys(g.variants)) {
		variants = append(variants, g.variants[key])
	}
	// Addresses with no record keep the stored network's private default, even if every
	// running container is open.
	storedPrivate := g.stored && g.first.Private
	if storedPrivate && len(variants) > 0 && !variants[0].settings.Private {
		return slices.Insert(variants, 0, &variant{settings: g.first})
	}
	return variants
}

// partsOf returns a Part with the subnet's settings for each prefix of addrs.
func partsOf(subnet model.Subnet, addrs *netipx.IPSet) (parts []model.Subnet) {
	part := subnet
	part.Part = true
	part.Peers = subnet.Prefix
	part.Outbound = false
	for _, prefix := range addrs.Prefixes() {
		part.Prefix = prefix
		parts = append(parts, part)
	}
	return parts
}
