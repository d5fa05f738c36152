// Package clusterstatus is what the agent says about its cluster networks, for programs
// that do not talk to Nomad.
package clusterstatus

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
)

const (
	// AgentLock is held while an agent runs. It is outside the ledger's directory, which
	// may be deleted meanwhile.
	AgentLock = "/run/nomad-bridge-agent.lock"
	// Dir has a file for each network that an agent has followed since boot.
	Dir = "/run/nomad-bridge-agent"
)

// AgentRuns reports whether the files are being kept up to date.
func AgentRuns() bool { return ledger.Held(AgentLock) }

// Kind says what a problem is about.
type Kind string

// The kinds of problem.
const (
	// Servers means that Nomad does not answer. What is known stays in force.
	Servers Kind = "servers"
	// Access is a token that lacks a right, or a wrong address or certificate.
	Access Kind = "access"
	// Settings means that this node's configuration differs from the cluster's.
	Settings Kind = "settings"
	// Host is something on this machine, such as a network that overlaps a range.
	Host Kind = "host"
	// Subnet means that this node cannot get a subnet, or has lost it.
	Subnet Kind = "subnet"
	// Clone means that two machines have used one node ID.
	Clone Kind = "clone"
	// Variable is one that is damaged, foreign, missing or absurd.
	Variable Kind = "variable"
	// Path means that there is no way to a peer.
	Path Kind = "path"
	// Policy means that the policy variable is faulty or missing.
	Policy Kind = "policy"
)

// Kinds lists them all.
var Kinds = []Kind{Servers, Access, Settings, Host, Subnet, Clone, Variable, Path, Policy}

// Problem is something that the operator should know of. Its text may come from other machines.
type Problem struct { //nolint:errname // it is mostly listed, and only at times returned
	Kind  Kind   `json:"kind"`
	Cause string `json:"cause"`
	Fix   string `json:"fix"`
}

// Problemf returns a problem with a formatted cause.
func Problemf(kind Kind, fix, format string, args ...any) Problem {
	return Problem{kind, fmt.Sprintf(format, args...), fix}
}

func (p Problem) Error() string { return p.Cause + "; " + p.Fix }

// Repeats reports whether both say the same. Every request fails alike without the servers, or a right.
func (p Problem) Repeats(o Problem) bool {
	return p == o || (p.Kind == o.Kind && p.Fix == o.Fix && (p.Kind == Servers || p.Kind == Access))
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

func path(network string) string { return filepath.Join(Dir, network+".json") }

// Read returns nil if no agent has written one.
func Read(network string) (*Status, error) {
	data, err := os.ReadFile(path(network))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	status := new(Status)
	if err := json.Unmarshal(data, status); err != nil {
		return nil, fmt.Errorf("%s: %w", path(network), err)
	}
	return status, nil
}

// Write replaces the network's file.
func (s Status) Write() error {
	data, err := json.Marshal(s)
	if err = errors.Join(err, os.MkdirAll(Dir, 0o700)); err != nil {
		return err
	}
	return files.Locked{Suffix: ".tmp"}.Write(path(s.Network), data)
}

// Remove deletes the network's file.
func Remove(network string) error { return os.RemoveAll(path(network)) }

// Listing is one network in the list that `nomad-bridge-agent nodes --json` prints.
type Listing struct {
	Network string `json:"network"`
	// Nodes are in the order of their first subnets.
	Nodes    []Node    `json:"nodes"`
	Problems []Problem `json:"problems"`
}

// Node is a row of a Listing.
type Node struct {
	model.Node
	Self bool `json:"self"`
	// Paths has the path to each of the node's subnets. It is empty for this node, and
	// while this node has not joined.
	Paths map[netip.Prefix]model.Path `json:"paths"`
	// Agent is empty without --ask.
	Agent Answer `json:"agent,omitempty"`
}

// Answer is the outcome of a roll call for one node.
type Answer string

// A silent agent is stopped, or cannot reach the servers.
const (
	Answers Answer = "answers"
	Silent  Answer = "silent"
)
