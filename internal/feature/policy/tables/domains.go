package tables

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"github.com/google/nftables"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// Each list of domains has a set of pairs: a container, and an address that the resolver has given it for
// one of those names. Its elements time out, and are no part of a comparison.
//
// The container is there as a number, its Asker, and not by its address. So one element serves whichever
// address it connects from, and means nothing to the next holder of that address.
const (
	// setAskers maps the containers' addresses to their numbers.
	setAskers = "askers"
	// setNamed begins the names of those sets.
	setNamed = "named_"
)

// Asker identifies a container for as long as its veth exists. It follows from the veth's name, which is random.
type Asker [8]byte

// AskerOf returns a member's, and false if the member has no veth.
func AskerOf(m spec.Member) (Asker, bool) {
	if len(m.Veths) == 0 {
		return Asker{}, false
	}
	sum := sha256.Sum256([]byte(m.Veths[0].Veth + " " + m.Veths[0].MAC))
	return Asker(sum[:]), true
}

func (a Asker) String() string { return fmt.Sprintf("%x", a[:]) }

// number is as much of it as the kernel has room for. Two containers with one number would share only the
// addresses of names that both may reach.
func (a Asker) number() []byte { return a[:4] }

// domainList is the domains of one entry.
type domainList struct {
	domains []spec.Domain
	// set depends only on the domains, so no change of the policy changes what an element means.
	set string
}

func newDomainList(domains []spec.Domain) *domainList {
	slices.Sort(domains)
	return &domainList{domains, setNamed + shortHash(fmt.Sprint(domains))}
}

func (l *domainList) has(name string) bool {
	return slices.ContainsFunc(l.domains, func(d spec.Domain) bool { return d.Matches(name) })
}

// wasGiven matches a packet whose source has been given its destination for one of the domains. As in
// sameNamespace, the packet's priority carries the result of one lookup to the next.
func (l *domainList) wasGiven(f nft.Family) nft.Exprs {
	asker := f.Src().Through(f.Set(setAskers), nftables.TypeClassID)
	return slices.Concat(setPriority(asker), nft.In(f.Set(l.set), priority(), f.Dst()), clearPriority())
}

// domainSetNames returns each once, without its family.
func (l *layout) domainSetNames() (names []string) {
	for _, g := range l.domainGrants {
		names = append(names, g.domains.set)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// domainSets adds the sets of pairs in both families, so that whoever writes an element need not know the realm's.
func (b *builder) domainSets() {
	for _, f := range nft.Families() {
		if b.realm.UsesResolver() || len(b.domainGrants) > 0 {
			b.Set(f.Set(setAskers), f.AddrType()).Value = nftables.TypeClassID
		}
		for _, name := range b.domainSetNames() {
			b.Set(f.Set(name), nftables.TypeClassID, f.AddrType()).Timeout = time.Hour // Each element has its own.
		}
	}
}

// byName accepts what the entries list by a domain, among the packets that go outside. It must agree
// with Evaluator.OpensByName in package spec.
func (b *builder) byName(limited nft.AddRule, f nft.Family, outside nft.Exprs) {
	if len(b.buckets[spec.Egress][spec.DomainPeer]) == 0 {
		return
	}
	name := f.Set(b.prefix + "by_name")
	limited(f.Packet(), outside, nft.Jump(name))

	rule := b.Chain(name)
	for _, prefix := range b.realm.NotByName {
		if nft.FamilyOf(prefix.Addr()) == f {
			rule(f.Packet(), f.Dst().Inside(prefix), nft.Return())
		}
	}
	b.grantsOfKind(rule, f, spec.Egress, spec.DomainPeer, nil)
	rule(clearPriority())
}

// askerElements gives each container its number.
func askerElements(realm spec.Realm) (elements []nft.Element) {
	if !realm.UsesResolver() {
		return nil
	}
	for _, m := range realm.Members {
		asker, hasVeth := AskerOf(m)
		if !hasVeth {
			continue
		}
		for _, addr := range m.Addrs {
			set := nft.FamilyOf(addr).Set(setAskers)
			elements = append(elements, nft.Element{Set: set, Key: nft.Key(addr.AsSlice()), Value: nft.Key(asker.number()), Owner: ownerOf(m)})
		}
	}
	return elements
}
