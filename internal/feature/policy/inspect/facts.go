package inspect

import (
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

// HostFacts is what a node tells of itself, so that a connection can be explained elsewhere.
type HostFacts struct {
	Networks []NetworkFacts `json:"networks"`
	// Addrs are the host's own.
	Addrs    []netip.Addr `json:"addrs"`
	Firewall model.Rules  `json:"firewall"`
	// Allocations are those that would run outside a realm which lacks their network.
	Allocations []Allocation `json:"allocations"`
	// Unchecked says why Allocations may lack some.
	Unchecked string `json:"unchecked,omitempty"`
}

// NetworkFacts is one network of a node, whether or not it is under a policy.
type NetworkFacts struct {
	Name     string         `json:"name"`
	Families []model.Family `json:"families"`
	Subnets  []netip.Prefix `json:"subnets"`
	Gateways []netip.Addr   `json:"gateways"`
	// Spans is empty unless the network goes on to other nodes.
	Spans      []model.Span `json:"spans,omitempty"`
	Containers []Container  `json:"containers"`
}

// Container is a running one.
type Container struct {
	ID    string       `json:"id"`
	Job   model.Job    `json:"job"`
	Addrs []netip.Addr `json:"addrs"`
}

// Allocation is an Outsider to every realm that lacks Network. That is empty if it uses none of ours.
type Allocation struct {
	Outsider
	Network string `json:"network,omitempty"`
}

// Only returns the facts as a realm of these networks has them.
func (h HostFacts) Only(networks []string) HostFacts {
	h.Networks = slices.DeleteFunc(slices.Clone(h.Networks), func(n NetworkFacts) bool { return !slices.Contains(networks, n.Name) })
	h.Allocations = slices.DeleteFunc(slices.Clone(h.Allocations), func(a Allocation) bool { return slices.Contains(networks, a.Network) })
	return h
}

// Has reports whether an end of a connection, as the operator has named it, is on this host.
func (h HostFacts) Has(name string) bool {
	addr, _ := netip.ParseAddr(name)
	addr = addr.Unmap()
	namespace, rest, _ := strings.Cut(name, "/")
	isNamed := func(c Container) bool {
		switch {
		case namesJob(name):
			return c.Job.Namespace == namespace && hasName(c.Job, rest)
		case namesWorkload(name):
			return strings.HasPrefix(c.ID, name)
		}
		return slices.Contains(c.Addrs, addr)
	}
	runsIt := slices.ContainsFunc(h.Networks, func(n NetworkFacts) bool { return slices.ContainsFunc(n.Containers, isNamed) })
	return runsIt || slices.Contains(h.Addrs, addr)
}

// RealmAmong returns the realm as this host has it, with the other hosts' containers. Those of a network that spans
// the hosts are members too, so that they can be named by their IDs. Any other network may use the same addresses on
// each host, so only its jobs count.
func (h HostFacts) RealmAmong(others []HostFacts) (realm spec.Realm) {
	var remote model.RemoteNetwork
	for _, n := range h.Networks {
		realm.Families = model.Union(realm.Families, n.Families...)
		realm.Subnets = append(realm.Subnets, n.Subnets...)
		realm.Gateways = append(realm.Gateways, n.Gateways...)
		realm.Members = append(realm.Members, n.members()...)
		remote.Ranges = append(remote.Ranges, n.Spans...)
	}
	for _, other := range others {
		for _, n := range other.Networks {
			if len(n.Spans) > 0 {
				realm.Members = append(realm.Members, n.members()...)
				remote.Nodes = append(remote.Nodes, model.RemoteNode{Addrs: other.Addrs, Subnets: n.Subnets})
				continue
			}
			for _, c := range n.Containers {
				remote.Containers = append(remote.Containers, model.Container{Job: c.Job.Identity()})
			}
		}
	}
	realm.Remote = []model.RemoteNetwork{remote}
	return realm
}

func (n NetworkFacts) members() (members []spec.Member) {
	for _, c := range n.Containers {
		members = append(members, spec.Member{ContainerID: c.ID, Network: n.Name, Job: c.Job, Addrs: c.Addrs})
	}
	return members
}
