package cluster

import (
	"fmt"
	"time"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
)

// noHandshake is the kind of finding about peers with which WireGuard has no session. The value is a public promise.
const noHandshake survey.Code = "no-handshake"

// checkHandshakes names the peers with which WireGuard has no session. Even idle nodes keep one up, so
// this sends nothing.
func (e *examination) checkHandshakes(m topology.Mesh) {
	handshakes, _ := overlay.LastHandshakes(m.Membership) // The comparison reports a link that cannot be read.
	for _, peer := range m.Peers {
		last, isConfigured := handshakes[peer.PublicKey]
		age := time.Since(last)
		if !isConfigured || age <= overlay.SessionLife {
			continue
		}
		when := "never"
		if !last.IsZero() {
			when = "last " + age.Round(time.Second).String() + " ago"
		}
		e.Report(survey.Finding{
			Severity: survey.Warning,
			Code:     noHandshake,
			Network:  m.Network,
			Cause: fmt.Sprintf("these nodes have had no WireGuard handshake with this one, "+
				"so they are down, do not know its key, or get nothing on UDP port %d", m.Port),
			Details: []string{fmt.Sprintf("node %q at %s: %s", peer.Name, peer.Endpoint(), when)},
			Fix:     "run `nomad-bridge-cni doctor --probe` here and there, which looks for the cause",
		})
	}
}
