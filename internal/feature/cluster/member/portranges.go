package member

import (
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
)

// portRanges returns those that a node which encrypts is to publish: Nomad's dynamic ports, and every other
// that has been mapped. So the peers know of nearly any port before a container has it.
func (m *member) portRanges() topology.PortRanges {
	known := m.mesh.Self.PortRanges
	isNew := func(port model.MappedPort) bool { return !known.Contains(port.At.Port()) }
	// A port outside them may also mean that Nomad has been given another range.
	if m.own.node.PortRanges != nil && known != nil && !slices.ContainsFunc(m.local.mapped, isNew) {
		return known
	}

	first, last := m.Locate().Nomad.DynamicPorts()
	needed := []topology.PortRange{{First: first, Last: last}}
	for _, port := range m.local.mapped {
		needed = append(needed, topology.PortRange{First: port.At.Port(), Last: port.At.Port()})
	}
	return known.Grown(needed...)
}
