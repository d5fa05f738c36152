package tables

import (
	"slices"
	"testing"

	"nomad-bridge-cni/internal/feature/policy/spec"
)

// A kind that spec parses and no checkpoint tries would be allowed by `policy explain`, and dropped by the kernel.
func TestEveryKindOfPeerIsNamedAndTried(t *testing.T) {
	egress := slices.Concat(toOwnHost.kinds, toForwarded.kinds)
	ingress := slices.Concat(fromBeforeIsolation.kinds, fromAfterIsolation.kinds)
	for kind := range spec.PeerKinds {
		name := peerKindNames[kind]
		if name == "" || slices.Index(peerKindNames[:], name) != int(kind) {
			t.Errorf("kind %d has no name of its own for its chains", kind)
		}
		mayBeClient := kind != spec.DomainPeer
		if !slices.Contains(egress, kind) || slices.Contains(ingress, kind) != mayBeClient {
			t.Errorf("kind %d (%s) is not tried in the directions that it can have", kind, name)
		}
	}
}
