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
	// Nodes are the other hosts.
	Nodes []RemoteNode
	// NodesUnknown means that this host has lost its list of them. Any address may then be one's.
	NodesUnknown bool
	// Told are this host's addresses that they have been told of. They take any other for one outside.
	Told []netip.Addr
	// Containers are what those hosts say that they run.
	Containers []Container
	// Lost means that the ledger has no such network, although containers may still run on it.
	Lost bool
}

// RemoteNode is another host of a network.
type RemoteNode struct {
	// Addrs are all of the host's own addresses, its gateways among them.
	Addrs []netip.Addr
	// Subnets hold its containers.
	Subnets []netip.Prefix
	// Ports lead to those containers.
	Ports MappedPorts
	// PortAddrs are those of Addrs at which a connection from here is known to meet those ports.
	PortAddrs []netip.Addr
	// PortsUnknown means that the host runs a release that does not tell its ports.
	PortsUnknown bool
	// Unaware means that the host may not know this one's addresses. Its containers would then come with its own.
	Unaware bool
	// Unlisted means that no list of its containers has been read.
	Unlisted bool
}

// Span is a range of addresses that a network shares with other hosts, and this host's subnet of
// it. The subnets of the other hosts have the same size.
type Span struct {
	Whole netip.Prefix
	Own   netip.Prefix
}

// GatewayOf returns a host's own address in its subnet of a Span.
func GatewayOf(subnet netip.Prefix) netip.Addr { return subnet.Addr().Next() }

// FirstContainerPort begins the source ports by which another host can tell a masqueraded container
// from this host's own programs. They go up to 65535. By default Linux picks none of them for a socket.
const FirstContainerPort uint16 = 61000
