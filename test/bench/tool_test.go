package bench

import (
	"context"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	clusterremote "nomad-bridge-cni/internal/feature/cluster/remote"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/feature/policy/remote"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/traffic"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/inquiry"
	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

const (
	toolVariable = "network/policy"
	// toolRules is about as many as fit in a variable.
	toolRules = 150
)

// toolBench has simulated nodes answer the real nomad-bridge through a real server. They listen and
// write with the agent's own code, over connections of their own. What they say is made up.
type toolBench struct {
	*simulation
	claims *registry.Directory
	// revision is that of the variable, which all nodes enforce as soon as it has changed.
	revision atomic.Pointer[string]
}

func TestToolCost(t *testing.T) {
	p, err := planFromFlags(flag.CommandLine)
	if err != nil {
		t.Fatal(err)
	}
	if !agent.Isolate(t) {
		return
	}
	c := &clusterBench{Site: site.New(lab.NewHost(t, lab.NFTables)), plan: p}
	const unlimited = "limits {\n http_max_conns_per_client = 0\n}\n" // All simulated nodes come from one address.
	server := agent.StartServer(c.Host, agent.Config{Address: site.East.V4(site.Router), HCL: unlimited})
	agent.Ready(server)
	c.mesh(4646)
	b := &toolBench{simulation: c.simulate([]*agent.Agent{server})}
	b.claims = registry.Open(b.connect(server), nil)
	b.followVariable()
	nodes := max(3, b.times(simulatedPeers))
	for i := range nodes {
		go b.addNode(i).Serve(t.Context())
	}

	tool := site.Tool{Host: b.Host, Machine: agent.Local(b.Host), Env: []string{"NOMAD_ADDR=" + httpAddress(server)}}
	tool.Exits(0, "nodes", "--ask", fmt.Sprint("simulated", nodes)) // until the last one listens
	b.row(fmt.Sprintf("With %s nodes", grouped(nodes)), "Time (s)", "Processor time of the server (s)", "Of the nodes", "Of the tool", "The tool's memory (MB)")
	b.measure(tool, "status", "warning link-speed on simulated1,", "status")
	b.measure(tool, "flows", "team-0/job-0/main", "flows")
	b.Write("/run/lab/draft.json", benchPolicy(toolRules, 1), 0o644)
	b.measure(tool, "policy push", fmt.Sprint("on every node: ", nodes), "policy", "push", "--yes", "/run/lab/draft.json")
	if p.timed {
		fmt.Printf("\n%s\n", table(b.lines))
	}
}

// measure adds a row for one run, which must have heard every node, and must print a phrase.
func (b *toolBench) measure(tool site.Tool, what, phrase string, args ...string) {
	server, nodes := processOf{b.Host, b.servers[0].PID()}, processOf{b.Host, os.Getpid()}
	serverBefore, nodesBefore := server.processorSeconds(), nodes.processorSeconds()
	cmd := tool.Command(append(args, "--timeout", "10m")...)
	var out strings.Builder
	cmd.Stdout, cmd.Stderr = &out, &out
	var megabytes float64
	var err error
	took := milliseconds(func() { megabytes, err = peakMegabytes(cmd) }) / 1000
	if err != nil || !strings.Contains(out.String(), phrase) {
		b.T.Fatalf("%s: %v, and %q is to be in:\n%.2000s", what, err, phrase, out.String())
	}

	own := (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds()
	cells := []string{"`" + what + "`"}
	// The nodes are this process, whose time includes that of the tool.
	for _, seconds := range []float64{took, server.processorSeconds() - serverBefore, nodes.processorSeconds() - nodesBefore - own, own} {
		cells = append(cells, fmt.Sprintf("%.1f", seconds))
	}
	b.row(append(cells, rounded(megabytes))...)
	b.T.Log(b.lines[len(b.lines)-1])
}

func (b *toolBench) connectClient() (*nomad.Client, error) {
	return nomad.New(nomad.Config{Address: httpAddress(b.servers[0])})
}

// followVariable stores the first policy, and keeps the revision up to date.
func (b *toolBench) followVariable() {
	first := benchPolicy(toolRules, 0)
	b.revision.Store(new(remote.RevisionOf(first)))
	client, err := b.connectClient()
	b.Must(err)
	_, err = client.Put(b.T.Context(), toolVariable, map[string]string{"policy": first})
	b.Must(err)
	query := func(client *nomad.Client, after uint64) (uint64, time.Duration, error) {
		v, index, err := client.AwaitVariable(b.T.Context(), toolVariable, after)
		if err == nil {
			b.revision.Store(new(remote.RevisionOf(v.Items["policy"])))
		}
		return index, 0, err
	}
	go nomad.Repeat(b.T.Context(), b.connectClient, nomad.Retry{}, query, func(error) {})
}

func (b *toolBench) policies() []toolcommand.Input {
	return []toolcommand.Input{{Network: meshName, File: lab.PolicyFile, Variable: toolVariable, Revision: *b.revision.Load(), Mode: spec.Enforce}}
}

func benchGroup(i int) model.Job {
	namespace, job := benchJob(i)
	return model.Job{Namespace: namespace, ID: job, Group: "main"}
}

// addNode has a node claim its subnet, and returns its agent. No other node follows the claims, so they are not announced.
func (b *toolBench) addNode(number int) inquiry.Server {
	peer, err := b.claims.Hold(b.T.Context(), topology.Node{
		ID: fmt.Sprintf("%032d", number), Name: fmt.Sprint("simulated", number+1), MTU: 1500, Release: config.Release,
		Subnets: b.claims.SubnetsAt(number),
		Addrs:   []netip.Prefix{netip.MustParsePrefix(fmt.Sprintf("198.18.%d.%d/24", number/250, 1+number%250))},
	}, topology.Workload{})
	b.Must(err)
	self := inquiry.Node{ID: peer.ID, Name: peer.Name, Release: config.Release, Records: []string{b.claims.NodePath(peer.Subnets[0])}}
	return inquiry.Server{
		Connect: b.connectClient, ID: self.ID, Self: func() inquiry.Node { return self },
		Failed: func(error) {}, // The tool then names the node, and fails.
		Responders: []inquiry.Responder{
			respond(clusterremote.PresenceQuestion, func() struct{} { return struct{}{} }),
			respond(toolcommand.StatusQuestion, func() toolcommand.Status {
				warning := toolcommand.Finding{Severity: "warning", Code: "link-speed", Cause: "a link of " + peer.Name + " has no speed", Fix: "set one"}
				return toolcommand.Status{Containers: containersPerPeer, Inputs: b.policies(), Findings: []toolcommand.Finding{warning}}
			}),
			respond(remote.JobsQuestion, func() remote.Jobs {
				n := remote.NetworkJobs{Name: meshName, Families: []model.Family{model.IPv4}}
				for i := range containersPerPeer {
					n.Jobs = append(n.Jobs, benchGroup(number+i))
				}
				return remote.Jobs{Policies: b.policies(), Networks: []remote.NetworkJobs{n}}
			}),
			respond(remote.FlowsQuestion, func() traffic.Record { return flowsOfNode(number) }),
			respond(remote.EnforcementQuestion, func() remote.Enforcement {
				return remote.Enforcement{Policies: b.policies(), Networks: []string{meshName}, Settled: true}
			}),
		},
	}
}

func respond[T any](q inquiry.Question[T], give func() T) inquiry.Responder {
	return inquiry.Respond(q, func(context.Context) (T, error) { return give(), nil })
}

// flowsOfNode returns five for each container: from and to other jobs, to the host, and to and from a machine outside.
func flowsOfNode(number int) traffic.Record {
	record := traffic.Record{Began: time.Now().Add(-24 * time.Hour)}
	group := func(i int) traffic.End { return traffic.End{Kind: traffic.Job, Job: benchGroup(i)} }
	add := func(side traffic.Side, from, to traffic.End, port uint16) {
		record.Flows = append(record.Flows, traffic.Flow{
			Network: meshName, Side: side, From: from, To: to, Port: spec.PortOf(spec.TCP, port),
			Connections: uint64(1 + number*len(record.Flows)), Last: time.Now(),
		})
	}
	for i := number; i < number+containersPerPeer; i++ {
		outside := traffic.End{Kind: traffic.Outside, Prefix: netip.PrefixFrom(netip.AddrFrom4([4]byte{203, 0, 113, byte(i)}), 32)}
		add(traffic.Leaving, group(i), group(i+1), 80)
		add(traffic.Arriving, group(i-1), group(i), 80)
		add(traffic.Alone, group(i), traffic.End{Kind: traffic.Host}, 53)
		add(traffic.Alone, group(i), outside, 443)
		add(traffic.Alone, outside, group(i), 80)
	}
	return record
}
