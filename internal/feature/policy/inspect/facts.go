package inspect

import (
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/firewall"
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
	// Naming is nil unless the containers ask the agent for names.
	Naming *Naming `json:"naming,omitempty"`
}

// Naming has those fields of a spec.Realm that concern the agent's resolver.
type Naming struct {
	Resolvers     []netip.Addr   `json:"resolvers"`
	NotByName     []netip.Prefix `json:"notByName"`
	ServiceDomain string         `json:"serviceDomain"`
	ServiceRanges []netip.Prefix `json:"serviceRanges"`
}

// Container is a running one.
type Container struct {
	ID      string        `json:"id"`
	Job     model.Job     `json:"job"`
	Addrs   []netip.Addr  `json:"addrs"`
	Lookups []spec.Lookup `json:"lookups,omitempty"`
}

// Allocation is an Outsider to every realm that lacks Network. That is empty if it uses none of ours.
type Allocation struct {
	Outsider
	Network string `json:"network,omitempty"`
}

// Shorter returns the facts without the containers' lookups, and false if there are none.
func (h HostFacts) Shorter() (_ HostFacts, shorter bool) {
	h.Networks = slices.Clone(h.Networks)
	for i, n := range h.Networks {
		h.Networks[i].Containers = nil
		for _, c := range n.Containers {
			shorter = shorter || len(c.Lookups) > 0
			c.Lookups = nil
			h.Networks[i].Containers = append(h.Networks[i].Containers, c)
		}
	}
	return h, shorter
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
		n.addNaming(&realm)
	}
	for _, other := range others {
		for _, n := range other.Networks {
			if len(n.Spans) > 0 {
				realm.Members = append(realm.Members, n.members()...)
				remote.Nodes = append(remote.Nodes, other.asNodeOf(n))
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

func (n NetworkFacts) addNaming(realm *spec.Realm) {
	if n.Naming == nil {
		realm.WithoutResolver = append(realm.WithoutResolver, n.Name)
		return
	}
	realm.Resolvers = model.Union(realm.Resolvers, n.Naming.Resolvers...)
	realm.NotByName = model.Union(realm.NotByName, n.Naming.NotByName...)
	realm.ServiceDomain = n.Naming.ServiceDomain
	realm.ServiceRanges = model.Union(realm.ServiceRanges, n.Naming.ServiceRanges...)
}

// asNodeOf returns the host as the other nodes of one of its networks see it.
func (h HostFacts) asNodeOf(n NetworkFacts) model.RemoteNode {
	node := model.RemoteNode{Addrs: h.Addrs, PortAddrs: h.Addrs, Subnets: n.Subnets}
	for socket, forward := range firewall.Resolve(h.Firewall.PortSets) {
		port := model.MappedPort{Protocol: socket.Mapping(0).Protocol, At: socket.AddrPort}
		// A port that leads to another network's container keeps no target, and so makes an exception.
		if slices.ContainsFunc(n.Subnets, func(subnet netip.Prefix) bool { return subnet.Contains(forward.To.Addr()) }) {
			port.To = forward.To
		}
		node.Ports = append(node.Ports, port)
	}
	return node
}

func (n NetworkFacts) members() (members []spec.Member) {
	for _, c := range n.Containers {
		members = append(members, spec.Member{ContainerID: c.ID, Network: n.Name, Job: c.Job, Addrs: c.Addrs, Lookups: c.Lookups})
	}
	return members
}
