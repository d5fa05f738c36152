package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/files"
)

// StatusDir has a file for each network that an agent has followed since boot. They are for
// programs that do not talk to Nomad, and are up to date only while the agent runs.
const StatusDir = "/run/nomad-bridge-agent"

// ProblemKind says what a problem is about.
type ProblemKind string

// The kinds of problem.
const (
	// ServersProblem means that Nomad does not answer. What is known stays in force.
	ServersProblem ProblemKind = "servers"
	// AccessProblem is a token that lacks a right, or a wrong address or certificate.
	AccessProblem ProblemKind = "access"
	// SettingsProblem means that this node's configuration differs from the cluster's.
	SettingsProblem ProblemKind = "settings"
	// HostProblem is something on this machine, such as a network that overlaps a range.
	HostProblem ProblemKind = "host"
	// SubnetProblem means that this node cannot get a subnet, or has lost it.
	SubnetProblem ProblemKind = "subnet"
	// CloneProblem means that two machines have used one node ID.
	CloneProblem ProblemKind = "clone"
	// VariableProblem is one that is damaged, foreign, missing or absurd.
	VariableProblem ProblemKind = "variable"
	// PathProblem means that there is no way to a peer.
	PathProblem ProblemKind = "path"
	// PolicyProblem means that the policy variable is faulty or missing.
	PolicyProblem ProblemKind = "policy"
)

// ProblemKinds lists them all.
var ProblemKinds = []ProblemKind{
	ServersProblem, AccessProblem, SettingsProblem, HostProblem, SubnetProblem, CloneProblem, VariableProblem, PathProblem, PolicyProblem,
}

// Problem is something that the operator should know of. Its text may come from other machines.
type Problem struct { //nolint:errname // it is mostly listed, and only at times returned
	Kind  ProblemKind `json:"kind"`
	Cause string      `json:"cause"`
	Fix   string      `json:"fix"`
}

// Problemf returns a problem with a formatted cause.
func Problemf(kind ProblemKind, fix, format string, args ...any) Problem {
	return Problem{kind, fmt.Sprintf(format, args...), fix}
}

func (p Problem) Error() string { return p.Cause + "; " + p.Fix }

// Repeats reports whether both problems say the same. Without the servers, or without a right,
// every request fails with a cause of its own, so those problems are told apart by their fix.
func (p Problem) Repeats(o Problem) bool {
	if p.Kind == ServersProblem || p.Kind == AccessProblem {
		return p.Kind == o.Kind && p.Fix == o.Fix
	}
	return p == o
}

// Status is the state of one network.
type Status struct {
	Network string `json:"network"`
	// Joined means that this node has its subnets.
	Joined bool `json:"joined"`
	// Changed is when anything else in the status last changed.
	Changed  time.Time `json:"changed"`
	Problems []Problem `json:"problems"`
}

func statusPath(network string) string { return filepath.Join(StatusDir, network+".json") }

// ReadStatus returns nil if no agent has written one.
func ReadStatus(network string) (*Status, error) {
	data, err := os.ReadFile(statusPath(network))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	status := new(Status)
	if err := json.Unmarshal(data, status); err != nil {
		return nil, fmt.Errorf("%s: %w", statusPath(network), err)
	}
	return status, nil
}

// Write replaces the network's file.
func (s Status) Write() error {
	data, err := json.Marshal(s)
	if err = errors.Join(err, os.MkdirAll(StatusDir, 0o700)); err != nil {
		return err
	}
	return files.Locked{Suffix: ".tmp"}.Write(statusPath(s.Network), data)
}

// RemoveStatus deletes the network's file.
func RemoveStatus(network string) error { return os.RemoveAll(statusPath(network)) }

// Listing is one network in the list that `nomad-bridge-agent nodes --json` prints.
type Listing struct {
	Network string `json:"network"`
	// Nodes are in the order of their first subnets.
	Nodes    []ListedNode `json:"nodes"`
	Problems []Problem    `json:"problems"`
}

// ListedNode is a row of a Listing.
type ListedNode struct {
	topology.Node
	Self bool `json:"self"`
	// Paths has the path to each of the node's subnets. It is empty for this node, and
	// while this node has not joined.
	Paths map[netip.Prefix]overlay.Path `json:"paths"`
	// Agent is empty without --ask.
	Agent Answer `json:"agent,omitempty"`
}

// Answer is the outcome of a roll call for one node.
type Answer string

// A silent agent is stopped, or cannot reach the servers.
const (
	AgentAnswers Answer = "answers"
	AgentSilent  Answer = "silent"
)
