package site

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"

	"nomad-bridge-cni/test/agent"
	"nomad-bridge-cni/test/lab"
)

// This file looks at a cluster network as its operator does.

// The project's programs.
const (
	Plugin = "nomad-bridge-cni"
	Agent  = "nomad-bridge-agent"
)

// The members of "ranges" that tests use.
const (
	Range4 = `{"subnet": "10.64.0.0/12", "nodePrefix": 24}`
	Range6 = `{"subnet": "fd64::/48", "nodePrefix": 64}`
)

// Listed is a row of `nodes --json`.
type Listed struct {
	ID, Name, Agent string
	Subnets, Addrs  []netip.Prefix
	Self            bool
	Paths           map[netip.Prefix]string
}

// Problem is one that the agent reports.
type Problem struct{ Kind, Cause, Fix string }

// Listing is one network in `nodes --json`.
type Listing struct {
	Network  string
	Nodes    []Listed
	Problems []Problem
}

// Nodes runs that command, whatever its exit status.
func (n *Node) Nodes(args ...string) (listings []Listing) {
	n.h.T.Helper()
	cmd := n.Program(Agent, append([]string{"nodes", "--json"}, args...)...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	if out, err := cmd.Output(); json.Unmarshal(out, &listings) != nil {
		n.h.T.Fatalf("nodes on %s: %v: %s%s", n.Name, err, out, stderr.String())
	}
	return listings
}

// Subnets returns those that the node has on its disk, if any.
func (n *Node) Subnets(network string) []netip.Prefix {
	var membership struct{ Self Listed }
	data, _ := os.ReadFile(n.Path("/var/lib/nomad-bridge-cni/cluster/networks/" + network + "/membership.json"))
	_ = json.Unmarshal(data, &membership) // there is none before the first claim
	return membership.Self.Subnets
}

// Gateways returns the node's own addresses in them.
func (n *Node) Gateways(network string) (addrs []string) {
	for _, subnet := range n.Subnets(network) {
		addrs = append(addrs, subnet.Addr().Next().String())
	}
	return addrs
}

// Routes returns the node's routes to other nodes.
func (n *Node) Routes() string {
	n.h.T.Helper()
	return n.Sh("ip route show table all proto 110")
}

// Join starts the nodes' agents, and waits as Converge does.
func Join(network string, nodes ...*Node) {
	nodes[0].h.T.Helper()
	for _, n := range nodes {
		n.StartAgent()
	}
	Converge(network, nodes...)
}

// Converge waits until each node has subnets, and routes to those of the others.
func Converge(network string, nodes ...*Node) {
	h := nodes[0].h
	h.T.Helper()
	agent.Wait(h, func() error {
		for _, n := range nodes {
			routes := n.Routes()
			for _, other := range nodes {
				subnets := other.Subnets(network)
				if subnets == nil {
					return fmt.Errorf("%s has no subnet", other.Name)
				}
				for _, subnet := range subnets {
					routed := strings.Contains(routes, subnet.String()+" via") || strings.Contains(routes, subnet.String()+" dev")
					if other != n && !routed {
						return fmt.Errorf("%s has no route to %s of %s:\n%s", n.Name, subnet, other.Name, routes)
					}
				}
			}
			if _, err := os.Stat(n.Path(lab.StateDir + "/networks/" + network + ".json")); err != nil {
				return err
			}
		}
		return nil
	})
}

// Problems returns what the node's agent reports of a network.
func (n *Node) Problems(network string) ([]Problem, error) {
	var status struct{ Problems []Problem }
	data, err := os.ReadFile(n.Path("/run/nomad-bridge-agent/" + network + ".json"))
	return status.Problems, errors.Join(err, json.Unmarshal(data, &status))
}

// AwaitProblem waits until the agent reports one of a kind that has all the phrases.
func (n *Node) AwaitProblem(network, kind string, phrases ...string) {
	n.h.T.Helper()
	agent.Wait(n.h, func() error {
		problems, err := n.Problems(network)
		if slices.ContainsFunc(problems, func(p Problem) bool {
			return p.Kind == kind && !slices.ContainsFunc(phrases, func(phrase string) bool { return !strings.Contains(p.Cause+"; "+p.Fix, phrase) })
		}) {
			return nil
		}
		return errors.Join(fmt.Errorf("%s reports %q, and no %s problem with %q", n.Name, problems, kind, phrases), err)
	})
}

// AwaitNoProblem waits until it reports none.
func (n *Node) AwaitNoProblem(network string) {
	n.h.T.Helper()
	agent.Wait(n.h, func() error {
		problems, err := n.Problems(network)
		if len(problems) > 0 {
			return fmt.Errorf("%s reports %q", n.Name, problems)
		}
		return err
	})
}

// Finding is one of doctor's.
type Finding struct {
	Severity, Code, Cause, Fix string
	Details                    []string
}

// Report is what `doctor --json` prints.
type Report struct {
	Findings []Finding
	Peers    []struct {
		Node, Path, Result, Finding string
		Size                        int
	}
}

// Doctor runs that command. It leaves out the findings about the sandbox itself.
func (n *Node) Doctor(args ...string) (report Report) {
	n.h.T.Helper()
	if out, err := n.Program(Plugin, append([]string{"doctor", "--json"}, args...)...).Output(); json.Unmarshal(out, &report) != nil {
		n.h.T.Fatalf("doctor on %s: %v: %s", n.Name, err, out)
	}
	report.Findings = slices.DeleteFunc(report.Findings, func(f Finding) bool { return f.Code == "link-speed" || f.Code == "module-missing" })
	return report
}

// Find returns the first finding of a code, or nil.
func (r Report) Find(code string) *Finding {
	if i := slices.IndexFunc(r.Findings, func(f Finding) bool { return f.Code == code }); i >= 0 {
		return &r.Findings[i]
	}
	return nil
}

// AddrsOf returns a container's addresses.
func AddrsOf(c *lab.Container) (addrs []string) {
	for _, ip := range c.Result.IPs {
		addrs = append(addrs, ip.Address.IP.String())
	}
	return addrs
}

// Connected returns an error unless each container reaches each other one as itself, and
// can send it a megabyte.
func Connected(containers ...*lab.Container) (err error) {
	const freePort = 5001
	for _, from := range containers {
		for _, to := range containers {
			for _, addr := range AddrsOf(to) {
				if from != to && err == nil {
					err = errors.Join(from.ReachAsItself(addr, lab.Port, to.ID), from.Transfer(addr, freePort, to.Netns, freePort))
				}
			}
		}
	}
	return err
}
