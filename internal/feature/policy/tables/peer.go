package tables

import (
	"slices"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/nft"
)

// peerKindNames are parts of chain names.
var peerKindNames = [spec.PeerKinds]string{spec.AnyPeer: "any", spec.JobPeer: "job", spec.CIDRPeer: "cidr", spec.HostPeer: "host"}

// checkpoint is a place in the inet table where a limited container's packet is compared with the
// entries of the policy.
type checkpoint struct {
	direction spec.Direction
	// remote means that the other end is a container of another node.
	remote bool
	// kinds are the kinds of peer that can name the other end there, in the order in which they are tried.
	kinds []spec.PeerKind
}

// The checkpoints. They must agree with Peer.matches in package spec.
var (
	toHost      = checkpoint{direction: spec.Egress, kinds: []spec.PeerKind{spec.HostPeer, spec.AnyPeer}}
	toForwarded = checkpoint{direction: spec.Egress, kinds: []spec.PeerKind{spec.JobPeer, spec.CIDRPeer, spec.AnyPeer}}
	toOtherNode = checkpoint{direction: spec.Egress, remote: true, kinds: []spec.PeerKind{spec.JobPeer, spec.AnyPeer}}

	// A client meets "isolateNamespaces" between the two checkpoints of each pair.
	fromBeforeIsolation = checkpoint{direction: spec.Ingress, kinds: []spec.PeerKind{spec.JobPeer}}
	fromAfterIsolation  = checkpoint{direction: spec.Ingress, kinds: []spec.PeerKind{spec.AnyPeer, spec.CIDRPeer}}

	fromRemoteBeforeIsolation = checkpoint{direction: spec.Ingress, remote: true, kinds: []spec.PeerKind{spec.JobPeer}}
	fromRemoteAfterIsolation  = checkpoint{direction: spec.Ingress, remote: true, kinds: []spec.PeerKind{spec.AnyPeer}}

	// This node's own host needs no checkpoint, because it may always connect in.
	fromOtherHost = checkpoint{direction: spec.Ingress, kinds: []spec.PeerKind{spec.HostPeer, spec.AnyPeer, spec.CIDRPeer}}
)

// mayBeOfKind returns what the other end must satisfy for any peer of a kind to name it. A CIDR
// never names a container of the domain.
func mayBeOfKind(kind spec.PeerKind, f nft.Family, other nft.Field) nft.Exprs {
	if kind == spec.CIDRPeer {
		return nft.NotIn(f.Set(setContainers), other)
	}
	return nil
}

// matches returns alternatives, any one of which shows that a packet is between the grant's two ends.
// prefix begins the name of the set in which a selector's containers are looked up.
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
	case spec.AnyPeer, spec.HostPeer: // The checkpoint has already shown who the other end is.
		return []nft.Exprs{subject}
	default: // A kind that is not known here allows nothing.
		return nil
	}
}
