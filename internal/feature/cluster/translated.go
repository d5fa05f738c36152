package cluster

import (
	"net/netip"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// ownLists returns the node's own mapped ports in each network in which it is behind NAT.
func ownLists(s desired.Snapshot) (lists []topology.PeerContainers) {
	for _, m := range PartOf(s).Meshes {
		if ports := ownPorts(s, m.Membership); len(ports) > 0 {
			list := topology.PeerContainers{Network: m.Network, Node: m.Self.ID, Subnets: m.Self.Subnets}
			list.Ports = ports
			lists = append(lists, list)
		}
	}
	return lists
}

// ownPorts returns the ports that answer in front of the node's NAT. Only a policy needs them.
func ownPorts(s desired.Snapshot, m topology.Membership) topology.Ports {
	if !m.Self.Inside.IsValid() || !m.Self.Policy {
		return nil
	}
	var portSets []model.PortSet
	containers := map[netip.Addr]bool{}
	for _, rec := range s.In(model.Attached) {
		portSets = append(portSets, rec.PortSets()...)
		for _, addr := range rec.Addrs() {
			containers[addr] = m.Self.CanAssign(addr)
		}
	}
	ports := portsTo(containers, firewall.Resolve(portSets))
	return topology.Ports(m.Self.PortsAt(ports, m.Self.Endpoint()))
}
