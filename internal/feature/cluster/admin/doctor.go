// Package peers checks this node's place in its cluster networks, and the ways to the other nodes.
package admin

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/dropin"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/pkg/portmap"
)

const (
	agentName  = "nomad-bridge-agent"
	startAgent = "systemctl enable --now " + agentName
)

// Check reports what the agent says, and what it cannot see. It needs the firewalls.
func Check(x *survey.Survey) {
	networks, faults := cluster.FindNetworks(x.Files, x.Locations)
	// The other checks report a file that is faulty by itself.
	if err := faults[dropin.SettingsFile]; err != nil && dropin.ReadSettings().Err == nil {
		f := survey.Finding{Severity: survey.Error, Code: survey.ClusterProblem, Network: conflist.NomadNetwork}
		f.Cause, f.Fix = cnierr.CauseAndFix(cnierr.Message(err), "correct that setting")
		x.Report(f)
	}
	for _, n := range networks {
		checkAgent(x, n)
	}
	for _, m := range x.Seen.Meshes {
		allRead := len(faults) == 0 && x.RequireConflistDirs() == nil
		configured := slices.ContainsFunc(networks, func(n cluster.ConfiguredNetwork) bool { return n.Name == m.Network })
		if allRead && !configured {
			x.Report(survey.Finding{Severity: survey.Warning, Code: survey.ClusterProblem, Network: m.Network,
				Cause: fmt.Sprintf("this node holds %v, but no conflist has the network, so its peers are not kept up to date", m.Self.Subnets),
				Fix:   fmt.Sprintf("put the conflist back; to leave, then stop the agent and run `%s release %s`", agentName, m.Self.Subnets[0])})
		}
		checkTunnelPort(x, m)
	}
}

func checkAgent(x *survey.Survey, n cluster.ConfiguredNetwork) {
	joined := x.Seen.Mesh(n.Name) != nil
	status, err := cluster.ReadStatus(n.Name)
	x.Failed("read the agent's status", err)
	f := survey.Finding{Severity: survey.ErrorIf(!joined), Code: survey.AgentStopped, Network: n.Name, Fix: startAgent}
	effect := "this node has no subnet, and every ADD fails"
	if joined {
		effect = "this node learns of no change in the cluster, and tells of none"
	}
	switch {
	case !duty.AgentRuns():
		f.Cause = agentName + " does not run, so " + effect
	case status == nil:
		f.Cause, f.Fix = agentName+" has not taken the network up, so "+effect, "systemctl reload "+agentName+" # and give it --config-dir if "+n.File+" is not where it looks"
	default:
		for _, p := range status.Problems {
			x.Report(survey.Finding{Severity: survey.ErrorIf(!joined || p.Kind == cluster.PathProblem), Code: survey.ClusterProblem, Network: n.Name, Cause: p.Cause, Fix: p.Fix})
		}
		return
	}
	x.Report(f)
}

// checkTunnelPort follows a peer's VXLAN packet through this host's firewalls.
func checkTunnelPort(x *survey.Survey, m model.Mesh) {
	at := slices.IndexFunc(m.Peers, func(peer model.Node) bool {
		return slices.ContainsFunc(peer.Subnets, func(s netip.Prefix) bool { return m.PathTo(peer, model.FamilyOf(s.Addr())) == model.VXLAN })
	})
	if at < 0 {
		return
	}
	own := m.Self.Addrs[0].Addr()
	packet := trace.Packet{IPv6: own.Is6(), In: m.Interface, Src: m.Underlay(m.Peers[at]), Dst: own, Protocol: portmap.UDP, Port: m.Port, ToHost: true, Untracked: true}
	_, stops := x.Firewalls[model.FamilyOf(own)].Pass(packet, trace.Arrival, trace.Translated, trace.Input)
	for _, stop := range stops {
		culprit, fix := survey.BlameUDPPort(stop, m.Interface, m.Port)
		x.Report(survey.Finding{Severity: survey.ErrorIf(!stop.Doubtful()), Code: survey.TunnelClosed, Network: m.Network, Fix: fix,
			Cause: fmt.Sprintf("%s drops UDP port %d on %s, where the tunnel's packets arrive from other nodes", culprit, m.Port, m.Interface)})
	}
}
