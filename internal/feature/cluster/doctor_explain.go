package cluster

import (
	"fmt"
	"strings"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// evidence is what a probe has seen of a whole network, besides its trials.
type evidence struct {
	// askErr is why no roll call could be held.
	askErr error
	// strays says whether the tunnel's guard dropped packets while the pings were out.
	strays bool
	// linkMTU is the greatest that was found to work towards the peers that lose large packets, or 0.
	linkMTU int
}

// explain returns the finding for a trial whose full-size ping got no answer. It names a cause only on
// evidence. A finding without a cause refers to one that has been reported.
func (e *examination) explain(m topology.Membership, t trial, seen evidence) survey.Finding {
	switch {
	case t.smallAnswered:
		return tooLarge(m, t, seen.linkMTU)
	case e.blamed[t.Subnet] != "":
		return survey.Finding{Code: e.blamed[t.Subnet]}
	case t.Path.IsTunnel() && e.closed[m.Network]:
		return survey.Finding{Code: tunnelClosed}
	case e.Drifted(model.LinkDrift) || e.Drifted(model.Missing):
		return silence("these nodes do not answer, and this host is not as its records say", survey.Command("repair"))
	}
	if stop := e.pingStop(m, t); stop != nil {
		culprit, fix := survey.BlameRule(*stop)
		f := silence(culprit+" drops this host's pings to these nodes, or their answers", fix)
		f.Severity = survey.ErrorIf(!t.handshakeAnswered)
		return f
	}
	return e.explainBeyondHost(m, t, seen)
}

// explainBeyondHost is explain once nothing is found wrong with this host.
func (e *examination) explainBeyondHost(m topology.Membership, t trial, seen evidence) survey.Finding {
	switch {
	case t.handshakeAnswered:
		return survey.Finding{
			Severity: survey.Warning,
			Code:     peerSilent,
			Cause:    "the way to these nodes works for TCP, but pings are dropped, so its MTU could not be tried",
			Fix:      "admit ICMP echo within " + fmt.Sprint(m.Prefixes()) + " on both sides, if you want that tried",
		}
	case !duty.AgentRuns():
		const cause = "these nodes do not answer, and with " + agentName + " stopped here, either side's knowledge may be out of date"
		return survey.Finding{Code: agentStopped, Cause: cause, Fix: startAgent}
	case t.agent == AgentSilent && t.hostAnswered:
		const cause = "these nodes are up, but their agents are stopped or cannot reach the servers, so they may not know this node"
		return survey.Finding{Code: agentStopped, Cause: cause, Fix: "on each: " + startAgent}
	case t.agent == AgentSilent:
		return silence("these nodes answer neither at their own addresses nor through the servers, so they are down or cut off",
			"start or reconnect each; only if one is gone for good, run `"+agentName+" release SUBNET`")
	}
	if f := e.suspectNAT(m, t); f != nil {
		return *f
	}
	if t.Path.IsTunnel() && seen.strays {
		return silence(
			fmt.Sprintf("these nodes do not answer, and meanwhile packets of the tunnel were dropped here, "+
				"because they came from an address that no node has published, or not on %s", strings.Join(m.Carriers(), " or ")),
			fmt.Sprintf("see whence with `tcpdump -ni any udp port %d`; "+
				"set cluster.address on a node whose address NAT translates, or cluster.interface on one that uses the wrong link", m.Port))
	}
	return e.unknownCause(m, t, seen.askErr)
}

// unknownCause says what has been ruled out, and what is left to look at.
func (e *examination) unknownCause(m topology.Membership, t trial, askErr error) survey.Finding {
	known := []string{"this host's routes and firewalls let the packets pass"}
	if e.doubtful[m.Network] {
		known[0] = "this host's routes are right, but see " + string(tunnelClosed)
	}
	if askErr != nil {
		known = append(known, fmt.Sprintf("their agents could not be asked (%v)", askErr))
	} else {
		known = append(known, "their agents run")
	}

	left := "whether their own addresses can be reached from here: a firewall, a missing route, NAT (cluster.address), " +
		"or the wrong link (cluster.interface)"
	switch {
	case t.hostAnswered && t.Path.IsTunnel():
		left = fmt.Sprintf("whether UDP port %d passes between the nodes in both directions, and whether NAT is in the way", m.Port)
	case t.hostAnswered:
		left = `whether the link drops addresses that are not a machine's own, which "tunnel": "always" on every node gets around`
	}
	if t.hostAnswered {
		known = append(known, "they answer at their own addresses")
	} else {
		known = append(known, "they are silent at their own addresses too")
	}
	if m.Self.Inside.IsValid() {
		left += fmt.Sprintf("; and whether the router translates between %s and %s both ways", m.Self.Endpoint(), m.Self.Inside)
	}
	return silence("these nodes do not answer, and doctor does not know why: "+strings.Join(known, "; "),
		"run `nomad-bridge-cni doctor --probe` there; if that finds no cause either, check "+left)
}

// tooLarge is the finding for a way on which only small packets pass. linkMTU is one that works, or 0.
func tooLarge(m topology.Membership, t trial, linkMTU int) survey.Finding {
	f := survey.Finding{
		Code: peerMTU,
		Cause: fmt.Sprintf("these nodes answer a small packet, but none of %d bytes, "+
			"so the MTU between is less than their links say", t.Size),
		Fix: "lower the MTU of " + strings.Join(m.Carriers(), " and ") + " to what the network carries",
	}
	if linkMTU == 0 {
		return f
	}
	var commands []string
	for _, link := range m.Carriers() {
		commands = append(commands, fmt.Sprintf("ip link set dev %s mtu %d", conflist.Quote(link), linkMTU))
	}
	f.Fix = strings.Join(commands, " && ") + " # which was found to pass; put it in the host's network configuration too"
	return f
}

func silence(cause, fix string) survey.Finding {
	return survey.Finding{Code: peerSilent, Cause: cause, Fix: fix}
}
