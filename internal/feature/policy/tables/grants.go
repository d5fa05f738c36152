package tables

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// ends returns the address of the container that a direction is about, and its peer's.
func ends(f nft.Family, d spec.Direction) (own, peer nft.Field) {
	if d == spec.Ingress {
		return f.Dst(), f.Src()
	}
	return f.Src(), f.Dst()
}

// grants adds rules that accept what the policy's entries list, for each kind of peer that is tried
// at a checkpoint. Every container may also ask the agent's resolver.
func (b *builder) grants(rule nft.AddRule, f nft.Family, at checkpoint) {
	for _, kind := range at.kinds {
		condition, possible := b.mayBeOfKind(kind, f, at)
		switch {
		case kind == spec.DomainPeer:
			b.byName(rule, f, condition)
		case possible:
			b.grantsOfKind(rule, f, at.direction, kind, condition)
		}
	}
	if at.ownHost {
		b.toResolver(rule, f)
	}
}

// grantsOfKind does that for one kind, and for the packets that meet a condition. Each bucket gets a
// chain, which a packet enters only if it concerns one of the bucket's subjects.
func (b *builder) grantsOfKind(rule nft.AddRule, f nft.Family, d spec.Direction, kind spec.PeerKind, condition nft.Exprs) {
	own, _ := ends(f, d)
	for i, bucket := range b.buckets[d][kind] {
		name := f.Set(fmt.Sprintf("%s%s_%s%d", b.prefix, d, peerKindNames[kind], i))
		rule(f.Packet(), nft.In(f.Set(bucket.subjects.set), own), condition, nft.Jump(name))
		if b.HasChain(name) {
			continue
		}
		listed := b.Chain(name)
		for _, g := range bucket.grants {
			for _, match := range g.matches(f, d) {
				listed(f.Packet(), match, b.acceptPorts(g.ports))
			}
		}
	}
}

// acceptPorts returns the end of a rule. Several ranges get a chain, so that the number
// of rules is the sum of peers and ports and not their product.
func (b *builder) acceptPorts(ports spec.Ports) nft.Exprs {
	switch {
	case ports.All():
		return nft.Accept()
	case len(ports) == 1:
		return acceptRange(ports[0])
	}
	name := "ports_" + shortHash(ports.String())
	if !b.HasChain(name) {
		rule := b.Chain(name)
		for _, r := range ports {
			rule(acceptRange(r))
		}
	}
	return nft.Jump(name)
}

func acceptRange(r spec.PortRange) nft.Exprs {
	return slices.Concat(
		nft.Protocol().Is(byte(r.First.Protocol())),
		nft.DstPort().Between(nft.Big16(r.First.Number()), nft.Big16(r.Last.Number())),
		nft.Accept(),
	)
}
