package cluster

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"strconv"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
)

// probed is the way to one subnet of a peer, and what came of a full-size ping on it.
type probed struct {
	Network string       `json:"network"`
	Node    string       `json:"node"`
	Subnet  netip.Prefix `json:"subnet"`
	Path    overlay.Path `json:"path"`
	Size    int          `json:"size,omitempty"`
	Result  trace.Result `json:"result"`
	// Finding is the code of the finding that explains a failure.
	Finding survey.Code `json:"finding,omitempty"`
}

// Cells returns the line that doctor prints.
func (p probed) Cells() []string {
	result := string(p.Result)
	if p.Failed() {
		result += "; see " + string(p.Finding)
	}
	return []string{p.Network, p.Node, p.Subnet.String(), string(p.Path), strconv.Itoa(p.Size), result}
}

// Failed reports whether the ping got no answer.
func (p probed) Failed() bool { return p.Finding != "" }

// trial is a probed way, with the two small pings that tell its failures apart.
type trial struct {
	probed
	peer topology.Node
	// smallAnswered is about a ping on the same way, and hostAnswered about one to the peer's own address.
	smallAnswered, hostAnswered bool
}

// probePeers pings the gateway of each peer's subnets, and adds the results to the report.
func probePeers(ctx context.Context, x *survey.Survey) {
	table := survey.Table{Key: "peers", Header: []string{"NETWORK", "NODE", "SUBNET", "PATH", "BYTES", "RESULT"}}
	for _, m := range PartOf(x.Seen.Snapshot).Meshes {
		table.Rows = append(table.Rows, probeMesh(ctx, x, m)...)
	}
	if len(table.Rows) > 0 {
		x.Tables = append(x.Tables, table)
	}
}

func probeMesh(ctx context.Context, x *survey.Survey, m topology.Mesh) (rows []survey.Row) {
	trials := pingPeers(ctx, x, m)
	var silent []netip.Prefix
	for _, t := range trials {
		if t.Result != trace.Answered && !t.smallAnswered {
			silent = append(silent, t.Subnet)
		}
	}
	agents, askErr := askAgents(ctx, x, m.Network, silent)
	for _, t := range trials {
		if t.Result != trace.Answered {
			f := explainFailure(x, m, t, agents[t.Subnet], askErr)
			f.Severity = survey.Error
			f.Network = m.Network
			f.Details = []string{fmt.Sprintf("%s of node %q at %s", t.Subnet, t.Node, t.peer.Addrs[0].Addr())}
			x.Report(f)
			t.Finding = f.Code
		}
		rows = append(rows, t.probed)
	}
	return rows
}

// pingPeers sends three pings for each subnet of each peer, all at once.
func pingPeers(ctx context.Context, x *survey.Survey, m topology.Mesh) (trials []trial) {
	var probes []trace.Probe
	for _, peer := range m.Peers {
		for _, subnet := range peer.Subnets {
			path := overlay.PathTo(m.Membership, peer, subnet)
			if path == overlay.NoPath {
				continue // The agent reports that there is no path.
			}
			trials = append(trials, trial{probed: probed{Network: m.Network, Node: peer.Name, Subnet: subnet, Path: path}, peer: peer})
			gateway := netip.AddrPortFrom(model.GatewayOf(subnet), 0)
			host := netip.AddrPortFrom(peer.Addrs[0].Addr(), 0)
			probes = append(probes,
				trace.Probe{Kind: trace.FullPing, To: gateway},
				trace.Probe{Kind: trace.Ping, To: gateway},
				trace.Probe{Kind: trace.Ping, To: host})
		}
	}
	outcomes := trace.Send(ctx, probes)
	for i := range trials {
		full, small, host := outcomes[3*i], outcomes[3*i+1], outcomes[3*i+2]
		x.Failed("probe other nodes", cmp.Or(full.Err, small.Err, host.Err))
		t := &trials[i]
		t.Result = cmp.Or(full.Result, trace.Silent)
		t.Size = full.Size
		t.smallAnswered = small.Result == trace.Answered
		t.hostAnswered = host.Result == trace.Answered
	}
	return trials
}

// explainFailure returns the likeliest cause of a trial that got no answer. agent says whether
// the peer's agent has answered the roll call, and askErr why no roll call could be held.
func explainFailure(x *survey.Survey, m topology.Mesh, t trial, agent Answer, askErr error) survey.Finding {
	const there = "run `nomad-bridge-cni doctor` there"
	upWithoutAgent := t.hostAnswered && agent == AgentSilent
	f := survey.Finding{Code: peerSilent}
	switch {
	case t.smallAnswered:
		f.Code = peerMTU
		f.Cause = fmt.Sprintf("these nodes answer a small packet, but none of %d bytes, "+
			"so the MTU between is less than their links say", t.Size)
		f.Fix = "lower the MTU of " + m.Interface + " to what the network carries, on the nodes of one side, and restart their allocations"
	case x.Drifted(model.LinkDrift) || x.Drifted(model.Missing):
		f.Cause = "these nodes do not answer, and this host is not as its records say"
		f.Fix = survey.Command("repair")
	case upWithoutAgent:
		f.Code = agentStopped
		f.Cause = "these nodes are up, but their agents are stopped or cannot reach the servers, so they may not know this node"
		f.Fix = "on each: " + startAgent
	case !duty.AgentRuns():
		f.Code = agentStopped
		f.Cause = "these nodes do not answer, and with " + agentName + " stopped here, what each side knows of the other may be out of date"
		f.Fix = startAgent
	case !t.hostAnswered && agent != AgentAnswers:
		f.Cause = "these nodes answer at none of their addresses"
		f.Fix = "start each, or if it is gone, run `" + agentName + " release SUBNET`"
	case askErr != nil:
		f.Cause = fmt.Sprintf("these nodes answer only at their own addresses, and their agents cannot be asked: %v", askErr)
		f.Fix = there
	case t.Path.IsTunnel():
		f.Code = tunnelClosed
		f.Cause = fmt.Sprintf("the agents of these nodes run, but nothing comes back through the tunnel, "+
			"so UDP port %d is closed there or on the way", m.Port)
		if !t.hostAnswered {
			f.Cause += ", or the nodes drop pings"
		}
		f.Fix = fmt.Sprintf("%s, which names a firewall of that host; "+
			"then open UDP port %d between the nodes in every other", there, m.Port)
	default:
		f.Cause = "the agents of these nodes run, but the link drops the containers' addresses, as clouds do, or the nodes drop pings"
		f.Fix = there + `; in a cloud, set "tunnel": "always" on every node`
	}
	return f
}
