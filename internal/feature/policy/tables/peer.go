package tables

import (
	"slices"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// peerKindNames are parts of chain names.
var peerKindNames = [spec.PeerKinds]string{
	spec.AnyPeer: "any", spec.JobPeer: "job", spec.CIDRPeer: "cidr", spec.HostPeer: "host", spec.DomainPeer: "domain",
}

// checkpoint is a place in the inet table where a limited container's packet is compared with the
// entries of the policy.
type checkpoint struct {
	direction spec.Direction
	// ownHost means that the other end is this node's host.
	ownHost bool
	// kinds are the kinds of peer that can name the other end there, in the order in which they are tried.
	kinds []spec.PeerKind
}

// The checkpoints. They must agree with Peer.matches in package spec.
var (
	toOwnHost   = checkpoint{direction: spec.Egress, ownHost: true, kinds: []spec.PeerKind{spec.HostPeer, spec.AnyPeer}}
	toForwarded = checkpoint{direction: spec.Egress, kinds: []spec.PeerKind{spec.JobPeer, spec.CIDRPeer, spec.AnyPeer, spec.HostPeer, spec.DomainPeer}}

	// A client meets "isolateNamespaces" between these two. This node's own host meets neither, because
	// it may always connect in.
	fromBeforeIsolation = checkpoint{direction: spec.Ingress, kinds: []spec.PeerKind{spec.JobPeer}}
	fromAfterIsolation  = checkpoint{direction: spec.Ingress, kinds: []spec.PeerKind{spec.AnyPeer, spec.CIDRPeer, spec.HostPeer}}
)

// mayBeOfKind returns what the other end must satisfy for any peer of a kind to name it at a
// checkpoint. possible is false if none can.
func (b *builder) mayBeOfKind(kind spec.PeerKind, f nft.Family, at checkpoint) (condition nft.Exprs, possible bool) {
	switch {
	case kind == spec.HostPeer && !at.ownHost:
		return isOtherHost(f, at.direction), b.spansNodes()
	case kind == spec.CIDRPeer, kind == spec.DomainPeer:
		return b.mayBeInCIDR(f, at.direction), true
	}
	return nil, true
}

// isOtherHost matches if the other end is another node, and is known to be none of its containers.
func isOtherHost(f nft.Family, d spec.Direction) nft.Exprs {
	_, other := ends(f, d)
	condition := nft.In(f.Set(setNodes), other)
	if d == spec.Egress {
		condition = append(condition, nft.NotIn(f.Set(setPortsUnknown), other)...)
	}
	return condition
}

// mayBeInCIDR matches if the other end is no container of the realm, nor a node that is connected to.
func (b *builder) mayBeInCIDR(f nft.Family, d spec.Direction) nft.Exprs {
	_, other := ends(f, d)
	condition := nft.NotIn(f.Set(setContainers), other)
	if !b.spansNodes() {
		return condition
	}
	condition = append(condition, noRemoteContainer(f, other)...)
	if d == spec.Egress {
		condition = append(condition, nft.NotIn(f.Set(setNodes), other)...)
	}
	return condition
}

// matches returns alternatives, any one of which shows that a packet is between the grant's two ends.
func (g grant) matches(f nft.Family, d spec.Direction) (alternatives []nft.Exprs) {
	own, peer := ends(f, d)
	subject := nft.In(f.Set(g.subject.set), own)
	switch g.peer.Kind {
	case spec.JobPeer:
		return []nft.Exprs{slices.Concat(subject, nft.In(f.Set(g.peers.set), peer))}
	case spec.CIDRPeer:
		for _, r := range g.peer.Ranges {
			if nft.FamilyOf(r.From()) == f {
				alternatives = append(alternatives, slices.Concat(peer.Within(r), subject))
			}
		}
		return alternatives
	case spec.DomainPeer:
		return []nft.Exprs{slices.Concat(subject, g.domains.wasGiven(f))}
	case spec.AnyPeer, spec.HostPeer: // The checkpoint has already shown who the other end is.
		return []nft.Exprs{subject}
	default: // A kind that is not known here allows nothing.
		return nil
	}
}
