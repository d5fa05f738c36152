package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
)

// Probed is the way to one subnet of a peer, and what a full-size packet made of it.
type Probed struct {
	Network string       `json:"network"`
	Node    string       `json:"node"`
	Subnet  netip.Prefix `json:"subnet"`
	Path    model.Path   `json:"path"`
	Size    int          `json:"size,omitempty"`
	Result  trace.Result `json:"result"`
	// Finding is the code of the finding that explains a failure.
	Finding survey.Code `json:"finding,omitempty"`
}

// trial is a Probed with what tells its failures apart.
type trial struct {
	Probed
	peer model.Node
	// small and host say whether a small ping was answered: on the same way, and at the peer's own address.
	small, host bool
}

// Probe pings the gateway of each peer's subnets.
func Probe(ctx context.Context, x *survey.Survey) (probed []Probed) {
	for _, m := range x.Seen.Meshes {
		trials := try(ctx, x, m)
		var silent []netip.Prefix
		for _, t := range trials {
			if t.Result != trace.Answered && !t.small {
				silent = append(silent, t.Subnet)
			}
		}
		agents, err := askAgents(ctx, x, m.Network, silent)
		for _, t := range trials {
			if t.Result != trace.Answered {
				f := explain(x, m, t, agents[t.Subnet], err)
				f.Severity, f.Network, f.Details = survey.Error, m.Network, []string{fmt.Sprintf("%s of node %q at %s", t.Subnet, t.Node, t.peer.Addrs[0].Addr())}
				x.Report(f)
				t.Finding = f.Code
			}
			probed = append(probed, t.Probed)
		}
	}
	return probed
}

func try(ctx context.Context, x *survey.Survey, m model.Mesh) (trials []trial) {
	var probes []trace.Probe
	for _, peer := range m.Peers {
		for _, subnet := range peer.Subnets {
			if path := m.PathTo(peer, model.FamilyOf(subnet.Addr())); path != model.NoPath { // the agent reports that
				gateway, host := netip.AddrPortFrom(model.GatewayOf(subnet), 0), netip.AddrPortFrom(peer.Addrs[0].Addr(), 0)
				trials = append(trials, trial{Probed: Probed{Network: m.Network, Node: peer.Name, Subnet: subnet, Path: path}, peer: peer})
				probes = append(probes, trace.Probe{Kind: trace.FullPing, To: gateway}, trace.Probe{Kind: trace.Ping, To: gateway}, trace.Probe{Kind: trace.Ping, To: host})
			}
		}
	}
	outcomes := trace.Send(ctx, probes)
	for i := range trials {
		t, full, small, host := &trials[i], outcomes[3*i], outcomes[3*i+1], outcomes[3*i+2]
		x.Failed("probe other nodes", cmp.Or(full.Err, small.Err, host.Err))
		t.Result, t.Size, t.small, t.host = cmp.Or(full.Result, trace.Silent), full.Size, small.Result == trace.Answered, host.Result == trace.Answered
	}
	return trials
}

// explain takes the outcome of the roll call for the peer, or why there is none.
func explain(x *survey.Survey, m model.Mesh, t trial, agent cluster.Answer, askErr error) survey.Finding {
	const there = "run `nomad-bridge-cni doctor` there"
	switch {
	case t.small:
		return survey.Finding{Code: survey.PeerMTU, Cause: fmt.Sprintf("these nodes answer a small packet, but none of %d bytes, so the MTU between is less than their links say", t.Size),
			Fix: "lower the MTU of " + m.Interface + " to what the network carries, on the nodes of one side, and restart their allocations"}
	case x.Drifted(model.LinkDrift) || x.Drifted(model.Missing):
		return survey.Finding{Code: survey.PeerSilent, Cause: "these nodes do not answer, and this host is not as its records say", Fix: survey.Command("repair")}
	case !duty.AgentRuns() && (!t.host || agent != cluster.AgentSilent):
		return survey.Finding{Code: survey.AgentStopped, Cause: "these nodes do not answer, and with " + agentName + " stopped here, what each side knows of the other may be out of date", Fix: startAgent}
	case agent == cluster.AgentSilent && t.host:
		return survey.Finding{Code: survey.AgentStopped, Cause: "these nodes are up, but their agents are stopped or cannot reach the servers, so they may not know this node", Fix: "on each: " + startAgent}
	case !t.host && agent != cluster.AgentAnswers:
		return survey.Finding{Code: survey.PeerSilent, Cause: "these nodes answer at none of their addresses", Fix: "start each, or if it is gone, run `" + agentName + " release SUBNET`"}
	case askErr != nil:
		return survey.Finding{Code: survey.PeerSilent, Cause: fmt.Sprintf("these nodes answer only at their own addresses, and their agents cannot be asked: %v", askErr), Fix: there}
	case t.Path == model.VXLAN:
		cause := fmt.Sprintf("the agents of these nodes run, but nothing comes back through the tunnel, so UDP port %d is closed there or on the way", m.Port)
		if !t.host {
			cause += ", or the nodes drop pings"
		}
		return survey.Finding{Code: survey.TunnelClosed, Cause: cause,
			Fix: fmt.Sprintf("%s, which names a firewall of that host; then open UDP port %d between the nodes in every other", there, m.Port)}
	}
	return survey.Finding{Code: survey.PeerSilent, Cause: "the agents of these nodes run, but the link drops the containers' addresses, as clouds do, or the nodes drop pings",
		Fix: there + `; in a cloud, set "tunnel": "always" on every node`}
}

// askAgents holds a roll call by way of the agent's program, since this one has no HTTP client.
func askAgents(ctx context.Context, x *survey.Survey, network string, subnets []netip.Prefix) (map[netip.Prefix]cluster.Answer, error) {
	if len(subnets) == 0 {
		return nil, nil
	}
	self, _ := os.Executable() // the plugins' directories remain
	dirs := append([]string{filepath.Dir(self)}, x.PluginDirs...)
	at := slices.IndexFunc(dirs, func(dir string) bool { _, err := exec.LookPath(filepath.Join(dir, agentName)); return err == nil })
	if at < 0 {
		return nil, errors.New(agentName + " is not installed beside this program")
	}
	args := append([]string{"nodes", "--ask", "--json", "--network", network}, x.NomadArgs()...)
	for _, file := range x.Files {
		if file.Name == network {
			args = append(args, "--config-dir", filepath.Dir(file.Path))
		}
	}
	for _, subnet := range subnets {
		args = append(args, subnet.String())
	}
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	out, err := exec.CommandContext(ctx, filepath.Join(dirs[at], agentName), args...).Output() // it exits 1 for any problem
	var listings []cluster.Listing
	if json.Unmarshal(out, &listings) != nil || len(listings) != 1 {
		return nil, fmt.Errorf("%s nodes: %w", agentName, cmp.Or(err, errors.New("it printed no list")))
	}
	answers := map[netip.Prefix]cluster.Answer{}
	for _, n := range listings[0].Nodes {
		if n.Agent == "" && len(listings[0].Problems) > 0 {
			return nil, errors.New(listings[0].Problems[0].Cause)
		}
		for _, subnet := range n.Subnets {
			answers[subnet] = n.Agent
		}
	}
	return answers, nil
}
