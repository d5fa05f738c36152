package member

import (
	"context"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// A policy needs to know the containers of every node. So a node says whether it is under one, and
// while any does, all nodes list their workloads. A cluster that has had no policy writes nothing
// when a container starts, and a policy can come to its nodes one at a time.

// localWorkload is the node's workload, as the ledger and the calls under way last had it.
type localWorkload struct {
	// isRead is false while the fields below must be read again, whatever the ledger's activity.
	isRead bool
	// activity is the count of that activity when they were read.
	activity uint64

	workload topology.Workload
	// mapped has the ports of all containers, whether or not they fit.
	mapped topology.Ports
	// omitted counts the containers that do not fit into the variable.
	omitted int
	// underPolicy means that the ledger has the network under a policy.
	underPolicy bool
}

// describeWorkload completes the node with what a policy needs of it, and returns the workload to list.
func (m *member) describeWorkload(ctx context.Context, self *topology.Node) (topology.Workload, error) {
	if !m.local.isRead || m.workloadIsOutdated() {
		if err := m.readWorkload(ctx, *self); err != nil {
			return topology.Workload{}, err
		}
	}

	policyIsConfigured := m.settings().PolicyFile != ""
	policyIsComing := time.Since(m.lastCallAt) < policyNotice
	self.Policy = m.local.underPolicy || policyIsConfigured || policyIsComing
	// This goes by the peers that the kernel has. So a peer that sees our list knows that its mapped
	// ports are translated here.
	forPolicy := self.Policy || anyUnderPolicy(m.mesh.Peers)
	// When a port is no longer listed, the other nodes delete the UDP flows that they have translated
	// to it. So the end of a policy does not end a list that has such a port.
	forFlows := (m.own.node.Lists || m.mesh.Self.Lists) && mapsUDP(m.local.workload)
	// A service's clients on other nodes keep their address only on the way to a listed port.
	forServices := m.config.Virtual != nil
	self.Lists = forPolicy || forFlows || forServices
	self.ListsWithoutPolicy = self.Lists && !forPolicy
	if !followsLedger(*self) {
		m.local.omitted = 0
		return topology.Workload{}, nil
	}
	self.OtherAddrs = m.link.otherAddrs
	self.Gained = m.mesh.GainedOf(*self)

	// The node may not have followed the ledger until now.
	if m.Activity() != m.local.activity {
		if err := m.readWorkload(ctx, *self); err != nil {
			return topology.Workload{}, err
		}
	}
	if self.PublicKey != "" {
		self.PortRanges = m.portRanges()
	}
	if !self.Lists {
		m.local.omitted = 0
		return topology.Workload{}, nil
	}
	return m.local.workload, nil
}

// followsLedger reports whether what a node publishes depends on its containers.
func followsLedger(n topology.Node) bool { return n.Lists || n.PublicKey != "" }

func (m *member) workloadIsOutdated() bool {
	return followsLedger(m.own.node) && m.Activity() != m.local.activity
}

func anyUnderPolicy(nodes []topology.Node) bool {
	return slices.ContainsFunc(nodes, func(n topology.Node) bool { return n.Policy })
}

func mapsUDP(w topology.Workload) bool {
	return slices.ContainsFunc(w.Ports, func(port model.MappedPort) bool { return port.Protocol == portmap.UDP })
}

func (m *member) readWorkload(ctx context.Context, self topology.Node) (err error) {
	activity := m.Activity()
	var contents reconcile.Contents
	m.work(ctx, func(_ context.Context, h *reconcile.Host) { contents, err = h.Contents() })
	if err != nil {
		return err
	}

	whole := cluster.WorkloadOf(contents.Snapshot, m.config.Name, self.Subnets, m.arrivals())
	m.local = localWorkload{isRead: true, activity: activity, mapped: whole.Ports}
	m.local.workload, m.local.omitted = registry.Fit(whole, m.own.workload.Containers)
	m.local.underPolicy = slices.Contains(cluster.LocalDirectory(contents.Snapshot).Verified, m.config.Name)
	return nil
}

// hasWritten reports whether the node's variable has a container.
func (m *member) hasWritten(a cluster.Arrival) bool {
	return slices.ContainsFunc(m.own.workload.Containers, func(job model.Container) bool {
		hasAddr := len(a.Addrs) > 0 && slices.Contains(job.Addrs, a.Addrs[0])
		return hasAddr && job.Job == a.Job
	})
}
