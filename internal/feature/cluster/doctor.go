package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/internal/nomad/conflist"
)

const (
	agentName  = "nomad-bridge-agent"
	startAgent = "systemctl enable --now " + agentName
)

// The kinds of finding about cluster networks. The values are a public promise.
const (
	agentStopped   survey.Code = "agent-stopped"
	clusterProblem survey.Code = "cluster-problem"
	tunnelClosed   survey.Code = "tunnel-closed"
	peerMTU        survey.Code = "peer-mtu"
	peerSilent     survey.Code = "peer-silent"
)

// Checks examines this node's place in its cluster networks, and the ways to the other nodes.
func (Feature) Checks(x *survey.Survey) survey.Checks {
	return survey.Checks{
		At: map[survey.Stage]func(context.Context){
			survey.AfterFirewalls: func(context.Context) { checkMemberships(x) },
			survey.AfterProbes:    func(ctx context.Context) { probePeers(ctx, x) },
		},
		// checkAgent says why a node has no subnet.
		Explains:     func(fault error) bool { return errors.Is(fault, plan.ErrNotYet) },
		NarrowestWay: wayToOtherNodes,
	}
}

// wayToOtherNodes returns nil unless n is a cluster network in which this node has a subnet.
func wayToOtherNodes(n survey.Network) *survey.Bottleneck {
	mtu := n.Plan.Config.DefaultMTU // Localize has set it
	if mtu == 0 {
		return nil
	}
	return &survey.Bottleneck{Name: "the way to other nodes", MTU: mtu}
}

// checkMemberships reports what the agent says about each network, and what the agent cannot see.
func checkMemberships(x *survey.Survey) {
	networks, faults := FindNetworks(x.Files, x.Locations)
	for _, settings := range x.Configuration(x.Files).Settings {
		// If the settings are faulty even without Nomad's configuration, their own feature reports that.
		if err := faults[settings.File]; err != nil && settings.Err == nil {
			f := survey.Finding{Severity: survey.Error, Code: clusterProblem, Network: conflist.NomadNetwork}
			f.Cause, f.Fix = cnierr.CauseAndFix(cnierr.Message(err), "correct that setting")
			x.Report(f)
		}
	}
	for _, n := range networks {
		checkAgent(x, n)
	}
	allRead := len(faults) == 0 && x.RequireConflistDirs() == nil
	for _, m := range PartOf(x.Seen.Snapshot).Meshes {
		configured := slices.ContainsFunc(networks, func(n conflist.Configured) bool { return n.Name == m.Network })
		if allRead && !configured {
			x.Report(survey.Finding{
				Severity: survey.Warning,
				Code:     clusterProblem,
				Network:  m.Network,
				Cause: fmt.Sprintf("this node holds %v, but no conflist has the network, "+
					"so its peers are not kept up to date", m.Self.Subnets),
				Fix: fmt.Sprintf("put the conflist back; to leave, "+
					"then stop the agent and run `%s release %s`", agentName, m.Self.Subnets[0]),
			})
		}
		checkTunnelPort(x, m)
	}
}

// checkAgent passes on the problems that the agent has with a network, or reports that no agent follows it.
func checkAgent(x *survey.Survey, n conflist.Configured) {
	joined := PartOf(x.Seen.Snapshot).Mesh(n.Name) != nil
	status, err := ReadStatus(n.Name)
	x.Failed("read the agent's status", err)
	effect := "this node has no subnet, and every ADD fails"
	if joined {
		effect = "this node learns of no change in the cluster, and tells of none"
	}
	stopped := survey.Finding{Severity: survey.ErrorIf(!joined), Code: agentStopped, Network: n.Name}
	switch {
	case !duty.AgentRuns():
		stopped.Cause = agentName + " does not run, so " + effect
		stopped.Fix = startAgent
		x.Report(stopped)
	case status == nil:
		stopped.Cause = agentName + " has not taken the network up, so " + effect
		stopped.Fix = "systemctl reload " + agentName + " # and give it --config-dir if " + n.File + " is not where it looks"
		x.Report(stopped)
	default:
		for _, p := range status.Problems {
			broken := !joined || p.Kind == PathProblem
			x.Report(survey.Finding{Severity: survey.ErrorIf(broken), Code: clusterProblem, Network: n.Name, Cause: p.Cause, Fix: p.Fix})
		}
	}
}

// checkTunnelPort follows one of the tunnel's outer packets from a peer through this host's firewalls.
func checkTunnelPort(x *survey.Survey, m topology.Mesh) {
	at := slices.IndexFunc(m.Peers, func(peer topology.Node) bool { return overlay.UsesTunnel(m.Membership, peer) })
	if at < 0 {
		return
	}
	packet := overlay.TransportOf(m.Tunnel).Arriving(m.Membership, m.Peers[at])
	_, stops := x.Firewalls[model.FamilyOf(packet.Dst)].Pass(packet, trace.Arrival, trace.Translated, trace.Input)
	for _, stop := range stops {
		culprit, fix := survey.BlameUDPPort(stop, m.Interface, m.Port)
		x.Report(survey.Finding{
			Severity: survey.ErrorIf(!stop.Doubtful()),
			Code:     tunnelClosed,
			Network:  m.Network,
			Cause: fmt.Sprintf("%s drops UDP port %d on %s, "+
				"where the tunnel's packets arrive from other nodes", culprit, m.Port, m.Interface),
			Fix: fix,
		})
	}
}
