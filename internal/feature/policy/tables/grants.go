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

// grants adds rules that accept what the entries list for one kind of peer.
func (b *builder) grants(rule nft.AddRule, f nft.Family, d spec.Direction, kind spec.PeerKind) {
	b.grantsAmong("", rule, f, d, kind)
}

// peerKindNames are parts of chain names.
var peerKindNames = [...]string{spec.AnyPeer: "any", spec.JobPeer: "job", spec.CIDRPeer: "cidr", spec.HostPeer: "host"}

// grantsAmong is grants with a prefix for the sets in which jobs are looked up as peers. Each
// bucket gets a chain, which a packet enters only if it concerns one of the bucket's subjects.
func (b *builder) grantsAmong(prefix string, rule nft.AddRule, f nft.Family, d spec.Direction, kind spec.PeerKind) {
	own, peer := ends(f, d)
	var notContainer nft.Exprs
	if kind == spec.CIDRPeer {
		notContainer = nft.NotIn(f.Set(setContainers), peer)
	}
	for i, bucket := range b.buckets[d][kind] {
		name := f.Set(fmt.Sprintf("%s%s_%s%d", prefix, d, peerKindNames[kind], i))
		rule(f.Packet(), nft.In(f.Set(bucket.subjects.set), own), notContainer, nft.Jump(name))
		if b.HasChain(name) {
			continue
		}
		listed := b.Chain(name)
		for _, g := range bucket.grants {
			for _, match := range g.matches(prefix, f, d) {
				listed(f.Packet(), match, b.acceptPorts(g.ports))
			}
		}
	}
}

// matches returns alternatives, any one of which shows that a packet is between the grant's two ends.
func (g grant) matches(prefix string, f nft.Family, d spec.Direction) (alternatives []nft.Exprs) {
	own, peer := ends(f, d)
	subject := nft.In(f.Set(g.subject.set), own)
	switch g.peer.Kind {
	case spec.JobPeer:
		return []nft.Exprs{slices.Concat(subject, nft.In(f.Set(prefix+g.peers.set), peer))}
	case spec.CIDRPeer:
		for _, r := range g.peer.Ranges {
			if nft.FamilyOf(r.From()) == f {
				alternatives = append(alternatives, slices.Concat(peer.Within(r), subject))
			}
		}
		return alternatives
	default:
		return []nft.Exprs{subject}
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
