package cluster

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// WorkloadOf returns what the other nodes of a network are to be told of this one, which has those
// subnets. arriving are the containers whose ADD waits for that, newest first.
func WorkloadOf(s desired.Snapshot, network string, subnets []netip.Prefix, arriving []Arrival) (w topology.Workload) {
	var containers []model.Container
	var portSets []model.PortSet
	for _, a := range arriving {
		containers = append(containers, a.Container)
		portSets = append(portSets, model.PortSet{Mappings: a.Ports.Mappings, Targets: a.Ports.Targets})
	}
	containers = append(containers, LocalDirectory(s).Local[network]...)
	for _, rec := range s.In(model.Attached) {
		portSets = append(portSets, rec.PortSets()...)
	}

	self := topology.Node{Subnets: subnets}
	listed := map[netip.Addr]bool{}
	for _, c := range containers {
		// An ADD that is about to end has its container both among the arriving and in the ledger.
		c.Addrs = slices.DeleteFunc(slices.Clone(c.Addrs), func(addr netip.Addr) bool { return listed[addr] || !self.CanAssign(addr) })
		for _, addr := range c.Addrs {
			listed[addr] = true
		}
		if len(c.Addrs) > 0 {
			w.Containers = append(w.Containers, c)
		}
	}
	slices.SortFunc(w.Containers, func(a, b model.Container) int { return a.Addrs[0].Compare(b.Addrs[0]) })
	w.Ports = portsTo(listed, firewall.Resolve(portSets))
	return w
}

// portsTo returns those of the host's mapped ports that other nodes can reach, and that lead to one
// of the containers' addresses.
func portsTo(containers map[netip.Addr]bool, forwards firewall.Forwards) (ports topology.Ports) {
	for socket, forward := range forwards {
		port := model.MappedPort{Protocol: socket.Mapping(0).Protocol, At: socket.AddrPort}
		// Another network's container may have the port on one address, and one of ours on the rest.
		isException := containers[forwards[socket.Wildcard()].To.Addr()]
		switch {
		case socket.Addr().IsLoopback():
		case containers[forward.To.Addr()]:
			port.To = forward.To
			ports = append(ports, port)
		case isException:
			ports = append(ports, port)
		}
	}
	slices.SortFunc(ports, func(a, b model.MappedPort) int {
		return cmp.Or(a.At.Compare(b.At), a.To.Compare(b.To), cmp.Compare(a.Protocol, b.Protocol))
	})
	return ports
}
