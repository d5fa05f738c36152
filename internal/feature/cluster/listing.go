package cluster

import (
	"net/netip"

	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
)

// Listing is one network in the list that `nomad-bridge-agent nodes --json` prints.
type Listing struct {
	Network string `json:"network"`
	// Nodes are in the order of their first subnets.
	Nodes    []ListedNode       `json:"nodes"`
	Problems []topology.Problem `json:"problems"`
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

// The answers. An agent is silent if it is stopped, or cannot reach the servers.
const (
	AgentAnswers Answer = "answers"
	AgentSilent  Answer = "silent"
)
