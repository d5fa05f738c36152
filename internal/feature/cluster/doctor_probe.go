package cluster

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"strconv"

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

// trial is a probed way, with what tells its failures apart.
type trial struct {
	probed
	peer topology.Node
	// smallAnswered is about a small ping on the same way, and handshakeAnswered about a TCP handshake,
	// to which a reset is an answer too. hostAnswered is about either, sent to the peer's own address.
	smallAnswered, handshakeAnswered, hostAnswered bool
	// agent is empty unless the peer's agent was asked.
	agent Answer
}

// probePeers pings the gateway of each peer's subnets, and adds the results to the report.
func (e *examination) probePeers(ctx context.Context) {
	table := survey.Table{Key: "peers", Header: []string{"NETWORK", "NODE", "SUBNET", "PATH", "BYTES", "RESULT"}}
	for _, m := range PartOf(e.Seen.Snapshot).Meshes {
		table.Rows = append(table.Rows, e.probeMesh(ctx, m)...)
	}
	if len(table.Rows) > 0 {
		e.Tables = append(e.Tables, table)
	}
}

func (e *examination) probeMesh(ctx context.Context, m topology.Mesh) (rows []survey.Row) {
	straysBefore, beforeErr := overlay.Strays(ctx, m.Network)
	trials := e.pingPeers(ctx, m)
	straysAfter, afterErr := overlay.Strays(ctx, m.Network)
	e.Failed("read the tunnel's counters", cmp.Or(beforeErr, afterErr))

	var silent []netip.Prefix
	for _, t := range trials {
		if t.Result != trace.Answered && !t.smallAnswered && !t.handshakeAnswered {
			silent = append(silent, t.Subnet)
		}
	}
	agents, askErr := askAgents(ctx, e.Survey, m.Network, silent)
	seen := evidence{askErr: askErr, strays: straysAfter > straysBefore, linkMTU: findLinkMTU(ctx, m.Membership, trials)}
	for _, t := range trials {
		if t.Result != trace.Answered {
			t.agent = agents[t.Subnet]
			t.Finding = e.reportTrial(m.Network, t, e.explain(m.Membership, t, seen))
		}
		rows = append(rows, t.probed)
	}
	return rows
}

// reportTrial completes a trial's finding, reports it unless it only refers to another, and returns its code.
func (e *examination) reportTrial(network string, t trial, f survey.Finding) survey.Code {
	if f.Cause != "" {
		f.Severity = cmp.Or(f.Severity, survey.Error)
		f.Network = network
		f.Details = []string{fmt.Sprintf("%s of node %q at %s", t.Subnet, t.Node, t.peer.Endpoint())}
		e.Report(f)
	}
	return f.Code
}

// pingPeers tries each subnet of each peer, all at once.
func (e *examination) pingPeers(ctx context.Context, m topology.Mesh) (trials []trial) {
	var probes []trace.Probe
	for _, peer := range m.Peers {
		for _, subnet := range peer.Subnets {
			path := overlay.PathTo(m.Membership, peer, subnet)
			if path == overlay.NoPath {
				continue // The agent reports that there is no path.
			}
			trials = append(trials, trial{probed: probed{Network: m.Network, Node: peer.Name, Subnet: subnet, Path: path}, peer: peer})
			gateway := model.GatewayOf(subnet)
			host := peer.Endpoint()
			if path == overlay.Direct {
				host = peer.Addr(model.FamilyOf(gateway)).Addr()
			}
			// No service is likely to have the tunnel's port in TCP.
			probes = append(probes,
				trace.Probe{Kind: trace.FullPing, To: netip.AddrPortFrom(gateway, 0)},
				trace.Probe{Kind: trace.Ping, To: netip.AddrPortFrom(gateway, 0)},
				trace.Probe{Kind: trace.Connect, To: netip.AddrPortFrom(gateway, m.Port)},
				trace.Probe{Kind: trace.Ping, To: netip.AddrPortFrom(host, 0)},
				trace.Probe{Kind: trace.Connect, To: netip.AddrPortFrom(host, m.Port)})
		}
	}
	const probesOfTrial = 5
	outcomes := trace.Send(ctx, probes)
	for i := range trials {
		own := outcomes[probesOfTrial*i:]
		full, small, handshake, hostPing, hostHandshake := own[0], own[1], own[2], own[3], own[4]
		e.Failed("probe other nodes", cmp.Or(full.Err, small.Err, handshake.Err, hostPing.Err, hostHandshake.Err))
		t := &trials[i]
		t.Result = cmp.Or(full.Result, trace.Silent)
		t.Size = full.Size
		t.smallAnswered = small.Result == trace.Answered
		t.handshakeAnswered = cameBack(handshake)
		t.hostAnswered = hostPing.Result == trace.Answered || cameBack(hostHandshake)
	}
	return trials
}

func cameBack(handshake trace.Outcome) bool {
	return handshake.Result == trace.Answered || handshake.Result == trace.Refused
}
