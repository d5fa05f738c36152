package model

import "net/netip"

// Directory says which job has which address, on this host and on others. Features fill it in
// and read it, and so need not know of each other.
type Directory struct {
	// Local has this host's running containers, by the name of their network.
	Local map[string][]Container
	// Verified names the networks on which no container can use another's address. Only there
	// does an address prove which job has sent a packet.
	Verified []string
	// Remote has the networks that go on beyond this host.
	Remote []RemoteNetwork
}

// Container is a job's addresses.
type Container struct {
	Addrs []netip.Addr `json:"addrs"`
	// Job has no Alloc. It is zero for a container with no identity.
	Job Job `json:"job,omitzero"`
}

// RemoteNetwork is the part of a network that lies on other hosts.
type RemoteNetwork struct {
	Network string
	Ranges  []Span
	// Nodes are the other hosts' own addresses.
	Nodes []netip.Addr
	// Containers are what those hosts say that they run.
	Containers []Container
	// Published is what the other hosts may have been told of this one's containers. It may be nil.
	Published Published
	// Lost means that the ledger has no such network, although containers may still run on it.
	Lost bool
}

// Published is what other hosts believe about this one's addresses.
type Published interface {
	// Contradicts reports whether they may believe that one of addrs belongs to another job.
	Contradicts(job Job, addrs []netip.Addr) bool
}

// Span is a range of addresses that a network shares with other hosts, and this host's subnet of
// it. The subnets of the other hosts have the same size.
type Span struct {
	Whole netip.Prefix
	Own   netip.Prefix
}

// GatewayOf returns a host's own address in its subnet of a Span.
func GatewayOf(subnet netip.Prefix) netip.Addr { return subnet.Addr().Next() }
