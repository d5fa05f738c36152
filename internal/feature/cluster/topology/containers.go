package topology

import (
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Workload is what runs on a node, as far as the other nodes must know it.
type Workload struct {
	// Containers say which job has which of the node's addresses.
	Containers []model.Container `json:"containers"`
	// Ports are the node's mapped ports that lead to those containers.
	Ports Ports `json:"ports,omitempty"`
}

// Without returns the addresses and the ports that the other workload does not have alike.
func (w Workload) Without(other Workload) (rest Workload) {
	jobs := JobsByAddr(other.Containers)
	for _, c := range w.Containers {
		c.Addrs = slices.DeleteFunc(slices.Clone(c.Addrs), func(addr netip.Addr) bool {
			job, listed := jobs[addr]
			return listed && job == c.Job
		})
		if len(c.Addrs) > 0 {
			rest.Containers = append(rest.Containers, c)
		}
	}

	ports := make(map[model.MappedPort]bool, len(other.Ports))
	for _, port := range other.Ports {
		ports[port] = true
	}
	for _, port := range w.Ports {
		if !ports[port] {
			rest.Ports = append(rest.Ports, port)
		}
	}
	return rest
}

// JobsByAddr returns the job at each of the containers' addresses.
func JobsByAddr(containers []model.Container) map[netip.Addr]model.Job {
	jobs := map[netip.Addr]model.Job{}
	for _, c := range containers {
		for _, addr := range c.Addrs {
			jobs[addr] = c.Job
		}
	}
	return jobs
}

// PeerContainers is the workload that one peer has listed.
type PeerContainers struct {
	Network string `json:"network"`
	// Node and Subnets are the peer's ID and subnets. The list counts only while a peer has both.
	Node    string         `json:"node"`
	Subnets []netip.Prefix `json:"subnets"`
	// Sequence is greater in each later list of the same peer.
	Sequence uint64 `json:"sequence,omitempty"`
	Workload
}

// IsOf reports whether the node is the list's author.
func (p PeerContainers) IsOf(n Node) bool {
	return p.Node == n.ID && slices.Equal(p.Subnets, n.Subnets)
}

// Check fails if the list has an address twice, or one that no container of its author can have.
func (p PeerContainers) Check() error {
	if len(p.Subnets) == 0 {
		return fmt.Errorf("node %q has no subnet", p.Node)
	}
	author := Node{Subnets: p.Subnets}
	seen := map[netip.Addr]bool{}
	for _, c := range p.Containers {
		for _, addr := range c.Addrs {
			switch {
			case !author.CanAssign(addr):
				return fmt.Errorf("node %q lists a container at %s, which is not a container's address in %v", p.Node, addr, p.Subnets)
			case seen[addr]:
				return fmt.Errorf("node %q lists %s twice", p.Node, addr)
			}
			seen[addr] = true
		}
	}
	for _, port := range p.Ports {
		leadsToContainer := seen[port.To.Addr()] && port.At.Addr().BitLen() == port.To.Addr().BitLen()
		if port.To.IsValid() && !leadsToContainer {
			return fmt.Errorf("node %q maps %s to %s, which is none of its containers", p.Node, port.At, port.To)
		}
	}
	return nil
}
