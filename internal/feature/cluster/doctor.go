package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/cluster/topology"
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

// examination is a survey, with what the checks of this host have found for the probe to refer to.
type examination struct {
	*survey.Survey
	// blamed has the code of the finding that explains why a peer's subnet is out of reach.
	blamed map[netip.Prefix]survey.Code
	// closed has the networks whose tunnel this host's firewalls drop, and doubtful those whose they may.
	closed, doubtful map[string]bool
	linkNames        map[int]string
}

// Checks examines this node's place in its cluster networks, and the ways to the other nodes.
func (Feature) Checks(x *survey.Survey) survey.Checks {
	e := &examination{
		Survey:    x,
		blamed:    map[netip.Prefix]survey.Code{},
		closed:    map[string]bool{},
		doubtful:  map[string]bool{},
		linkNames: map[int]string{},
	}
	return survey.Checks{
		At: map[survey.Stage]func(context.Context){
			survey.AfterFirewalls: func(context.Context) { e.checkMemberships() },
			survey.AfterProbes:    e.probePeers,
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
func (e *examination) checkMemberships() {
	x := e.Survey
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
		if m := PartOf(x.Seen.Snapshot).Mesh(n.Name); m != nil {
			e.checkNomadsLink(m.Membership, SettingsOf(n.Network))
		}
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
		e.checkTunnelPort(m)
		e.checkRoutes(m)
		e.checkHandshakes(m)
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
			broken := !joined || p.Kind == topology.PathProblem
			x.Report(survey.Finding{Severity: survey.ErrorIf(broken), Code: clusterProblem, Network: n.Name, Cause: p.Cause, Fix: p.Fix})
		}
	}
}
