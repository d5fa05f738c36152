package member

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
)

func (m *member) work(ctx context.Context, f func(context.Context, *reconcile.Host)) {
	m.Work(ctx, subject(m.config.Name), f)
}

// apply hands the reconciler what the directory has and the ledger lacks.
func (m *member) apply(ctx context.Context) error {
	if m.directory == nil {
		return nil
	}
	mesh := m.nextMesh()
	m.peersVersion = m.directory.NodesVersion()
	if mesh.Self.Subnets == nil && m.mesh.Self.Subnets == nil {
		return nil
	}
	var changed *topology.Mesh
	if !m.applied || !reflect.DeepEqual(mesh, m.mesh) {
		changed = &mesh
	}
	maps.DeleteFunc(m.directory.Lists, func(_ string, list topology.PeerContainers) bool { return list.Node == m.id })
	var lists []topology.PeerContainers
	if mesh.Self.Subnets != nil {
		lists = slices.Collect(maps.Values(m.directory.Lists))
	}
	if changed != nil || lists != nil {
		err := m.update(ctx, mesh, changed, lists)
		m.applied = err == nil
		if err != nil || m.directory == nil { // without a directory, the node has left the network
			return err
		}
		clear(m.directory.Lists)
		m.seenIsOutdated = true
	}
	m.saveSeen()
	return m.prepareNetwork(ctx, m.mesh.Membership)
}

// update runs the transaction after which the ledger has mesh. changed is nil if it has that already.
func (m *member) update(ctx context.Context, mesh topology.Mesh, changed *topology.Mesh, lists []topology.PeerContainers) (err error) {
	m.work(ctx, func(ctx context.Context, h *reconcile.Host) {
		var out *reconcile.Outcome
		if err = h.Store.Create(); err == nil {
			out, err = cluster.Update(ctx, h, changed, lists)
		}
		if out != nil { // the ledger has it, whatever the kernel has said
			m.noteStored(mesh)
		}
	})
	return err
}

// routesAreInOrder spares a member that starts a full comparison, since the agent has made one at its own
// start. It makes another only to mend, or to report, a route or a tunnel.
func (m *member) routesAreInOrder(ctx context.Context) (inOrder bool) {
	m.work(ctx, func(ctx context.Context, h *reconcile.Host) { inOrder = h.FeaturesUnchanged(ctx) })
	return inOrder
}

// nextMesh returns what the ledger should have.
func (m *member) nextMesh() topology.Mesh {
	// A first claim may have been neither stored nor, since, written again.
	hasNoMembership := m.own.node.Subnets == nil && m.mesh.Self.Subnets == nil
	if m.own.subnets == nil || hasNoMembership {
		return topology.Mesh{Membership: topology.Membership{Network: m.config.Name}}
	}
	mesh := topology.Mesh{Membership: m.mesh.Membership}
	// Until the servers have the node's new address, its peers accept only the old one.
	if m.own.node.Subnets != nil {
		mesh.Membership = topology.Membership{Network: m.config.Name, Cluster: m.inForce.Cluster, Self: m.own.node}
		m.own.placement.addTo(&mesh.Membership)
		mesh.Awareness = m.asking.awareness
	}
	// Most steps follow a container's start or stop, which changes no node.
	sameNodes := m.applied && m.peersVersion == m.directory.NodesVersion()
	if sameNodes && reflect.DeepEqual(mesh.Membership, m.mesh.Membership) {
		return m.mesh
	}
	mesh.Peers = slices.DeleteFunc(topology.WithoutSuperseded(m.directory.SharedNodes()), func(n topology.Node) bool {
		return n.ID == m.id || n.Subnets[0] == mesh.Self.Subnets[0] || mesh.CheckNode(n) != nil
	})
	mesh.SettleFloatingAddrs()
	return mesh
}

// noteStored takes note that the ledger now has mesh.
func (m *member) noteStored(mesh topology.Mesh) {
	if !slices.Equal(mesh.Self.Subnets, m.mesh.Self.Subnets) {
		m.local.isRead = false
		m.stepAgain = true
	}
	if anyUnderPolicy(mesh.Peers) != anyUnderPolicy(m.mesh.Peers) {
		m.stepAgain = true
	}
	if len(mesh.Peers) != len(m.mesh.Peers) {
		m.Log.Info("the other nodes have changed", "peers", len(mesh.Peers))
	}
	m.mesh = mesh
	if mesh.Self.Subnets == nil {
		m.directory = nil // the ledger has forgotten the peers' containers
	}
	m.peerCount.Store(int64(len(mesh.Peers)))
}

// saveSeen stores which variables have been read, so that the next process need not read every
// node. An older copy only costs it more reads, so it is written once a minute at most.
func (m *member) saveSeen() {
	if m.seenIsOutdated && time.Since(m.seenSavedAt) > time.Minute {
		m.seenIsOutdated = false
		m.seenSavedAt = time.Now()
		warn(m.Log, "cannot note what has been read", cluster.FilesIn(m.Store).PutSeen(m.config.Name, m.directory.Seen()))
	}
}

// prepareNetwork does what `init` does, so that the host reaches other nodes' containers
// before it has any of its own. A stored description of Nomad's built-in network stays, since
// it comes from Nomad's own calls.
func (m *member) prepareNetwork(ctx context.Context, membership topology.Membership) (err error) {
	if membership.Self.Subnets == nil {
		return nil
	}
	stored := m.Store.Network(m.config.Name)
	prepared := stored != nil && (membership.Matches(*stored) || m.config.BuiltIn)
	if prepared {
		return nil
	}
	m.work(ctx, func(ctx context.Context, h *reconcile.Host) {
		var edits []reconcile.Edit
		if !m.config.BuiltIn {
			edits = h.FeatureEdits(reconcile.OnInit, m.config.Network, config.Call{})
		}
		p := h.Plan(ctx, m.config.Network, config.Call{})
		if errors.Is(p.Fault, plan.ErrNotYet) {
			return // The policy's variable is still to be taken, and the next step follows that.
		}
		if err = p.Fault; err == nil {
			_, _, err = heal.Init(ctx, h, p.Network, edits...)
		}
	})
	return err
}
