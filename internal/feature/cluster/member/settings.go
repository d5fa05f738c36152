package member

import (
	"context"
	"errors"
	"slices"
	"time"

	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
)

// A node goes by the settings in the cluster's variable, whatever its conflist says. It writes that
// variable to found the cluster, or to bring back settings that the servers have lost. change.go has the
// third reason.

// agreement says when to look at the settings' variable, and when to write it.
type agreement struct {
	// lookAt is when to look again before the next resync, or zero.
	lookAt time.Time
	// hadSubnets means that the node had its subnets at the last look.
	hadSubnets bool
	// rereads counts the looks that have not found a peer's later revision.
	rereads int
	// unanimousSince is when all nodes began to ask for the settings that this one does, or zero.
	unanimousSince time.Time
}

// settingsDue reports whether this step must look at the settings' variable.
func (m *member) settingsDue() bool {
	asked := !m.agreement.lookAt.IsZero() && !time.Now().Before(m.agreement.lookAt)
	return asked || m.directory == nil || m.faults.settings != nil || m.resyncDue()
}

// isRoutineLook reports whether nothing suggests that the settings have changed, so that any server may answer.
func (m *member) isRoutineLook() bool {
	asked := !m.agreement.lookAt.IsZero() || m.resyncAt.IsZero()
	return !asked && m.directory != nil && m.faults.settings == nil
}

// agree learns which settings are in force, and opens the directory under them. If the variable cannot
// serve, a node that has joined goes on with those that it has, and faults.settings says why.
func (m *member) agree(ctx context.Context) error {
	stored, err := storedMesh(m.Store, m.config.Name)
	warn(m.Log, "what is stored of the cluster is read again from the servers", err)
	own := m.ownSettings(stored)
	m.faults.overlap = m.checkOverlaps(m.settings().Cluster)
	if m.faults.overlap != nil && own == nil {
		return m.faults.overlap
	}

	variables := Registry(m.client, m.config.Network)
	asked := variables
	if m.isRoutineLook() {
		asked.Store = variables.AnyServer
	}
	next, err := m.settle(ctx, asked, own, stored)
	if errors.Is(err, nomad.ErrConflict) { // Nodes that start together all try to write the variable.
		next, err = m.settle(ctx, variables, own, stored)
	}
	switch {
	case err == nil:
	case own != nil && isProblem(err):
		next = *own
	default:
		return err
	}
	m.faults.settings = err
	if err == nil && !slices.Equal(m.config.Spans, next.Prefixes()) {
		m.faults.settings = m.faults.overlap // It keeps the node from asking for those ranges, so it is looked at again soon.
	}
	if own != nil && !own.Equal(next.Cluster) {
		m.Log.Info("the cluster's settings have changed", "revision", next.Revision)
	}
	m.inForce = &next
	m.agreement.lookAt = time.Time{}
	m.openUnder(ctx, variables, stored)
	m.agreement.hadSubnets = m.own.subnets != nil
	return nil
}

// openUnder opens the directory anew, unless it goes by the settings in force. stored may be nil.
func (m *member) openUnder(ctx context.Context, variables registry.Registry, stored *topology.Mesh) {
	variables.Cluster = m.inForce.Cluster
	if m.directory != nil && m.inForce.Equal(m.directory.Cluster) {
		return
	}
	m.directory = openDirectory(m.Store, variables, stored)
	m.applied = stored != nil && !stored.Incomplete && m.routesAreInOrder(ctx)
	m.peersVersion = m.directory.NodesVersion()
	m.link = nil // What a node publishes of its link depends on the tunnel.
	m.own = ownRecord{}
	m.local = localWorkload{}
	m.asking = asking{}
	m.confirming = confirming{}
	m.resyncSoon()
	if stored != nil {
		m.mesh = *stored
		m.peerCount.Store(int64(len(stored.Peers)))
		m.own.subnets = stored.Self.Subnets
		m.asking = asking{awareness: stored.Awareness, told: stored.Awareness.Told, awaited: stored.Awareness.Unaware}
	}
}

// ownSettings returns the settings under which the node has its subnets, or nil if it has none.
func (m *member) ownSettings(stored *topology.Mesh) *registry.Settings {
	switch {
	case m.inForce != nil && m.own.subnets != nil:
		return m.inForce
	case stored != nil:
		return &registry.Settings{Cluster: stored.Cluster, Revision: stored.Self.Revision}
	}
	return nil
}

// settle returns the settings that are in force, once the variable has them. own and stored may be nil.
func (m *member) settle(
	ctx context.Context, variables registry.Registry, own *registry.Settings, stored *topology.Mesh,
) (registry.Settings, error) {
	found, err := variables.Agreed(ctx)
	if err != nil {
		return registry.Settings{}, err
	}
	if err := m.checkNamespace(ctx, found != nil || hasBeenSeen(own)); err != nil {
		return registry.Settings{}, err
	}
	switch {
	case found == nil && own == nil:
		return variables.Found(ctx)
	case found == nil:
		return bringBack(ctx, variables, *own, registry.Settings{})
	case own != nil && outranks(*own, *found):
		return bringBack(ctx, variables, *own, *found)
	}
	if err := m.checkUsable(found.Cluster, own); err != nil {
		return registry.Settings{}, err
	}
	if stored != nil && !found.Fits(stored.Self.Subnets) {
		return *found, variables.CheckReleased(ctx, stored.Self, found.Cluster)
	}
	return *found, nil
}

// hasBeenSeen reports whether this process has found these settings in the variable. s may be nil.
func hasBeenSeen(s *registry.Settings) bool { return s != nil && s.Index != 0 }

// outranks reports whether the variable has gone back from a node's own settings.
//
// Other settings of the same revision come from a node that has founded the cluster anew, on servers that
// had lost it. A node that was running meanwhile knows that. One that was not may be the one that is outdated.
func outranks(own, found registry.Settings) bool {
	if own.Revision != found.Revision {
		return own.Revision > found.Revision
	}
	return hasBeenSeen(&own) && !own.Equal(found.Cluster)
}

// bringBack writes a node's own settings in place of those found, which are zero if the variable is missing.
func bringBack(ctx context.Context, variables registry.Registry, own, found registry.Settings) (registry.Settings, error) {
	if !hasBeenSeen(&own) {
		if err := variables.CheckClaims(ctx, own.Cluster); err != nil {
			return registry.Settings{}, err
		}
	}
	if found.Index != 0 {
		own.Revision = max(own.Revision, found.Revision+1)
	}
	own.Index = found.Index
	return variables.PutSettings(ctx, own)
}

// checkNamespace fails if the node would found a cluster in a namespace that may be mistyped. A cluster that
// is known to be there goes on.
func (m *member) checkNamespace(ctx context.Context, hasCluster bool) error {
	err := m.client.CheckNamespace(ctx)
	m.faults.namespace = nil
	if !hasCluster {
		return err
	}
	if errors.Is(err, nomad.ErrNoNamespace) {
		const fix = "if the network's other nodes use another, correct cluster.nomad.namespace, " +
			"and otherwise create it with `nomad namespace apply`"
		m.faults.namespace = topology.Problemf(topology.SettingsProblem, fix,
			"the cluster's variables are in the namespace %.128q, which Nomad does not have", m.settings().Nomad.Namespace)
	}
	return nil
}

// checkUsable fails if this host cannot go by the cluster's settings. own may be nil.
func (m *member) checkUsable(c topology.Cluster, own *registry.Settings) error {
	if !slices.Contains(overlay.Tunnels(), c.Tunnel) {
		return topology.Problemf(topology.SettingsProblem, "upgrade this node",
			"the cluster uses the tunnel %.64q, which this release lacks", c.Tunnel)
	}
	mustEncrypt := own != nil && overlay.Encrypts(own.Tunnel) && overlay.Encrypts(m.settings().Tunnel)
	if mustEncrypt && !overlay.Encrypts(c.Tunnel) {
		const fix = "give the other nodes this one's cluster.tunnel, or this one theirs, and reload their agents"
		return topology.Problemf(topology.SettingsProblem, fix, "the cluster's settings do not encrypt, so this node keeps its own")
	}
	if own == nil || slices.Equal(own.Ranges, c.Ranges) {
		return nil
	}
	return m.checkOverlaps(c)
}

// checkOverlaps fails if the ranges of some settings overlap a network of the host.
func (m *member) checkOverlaps(c topology.Cluster) error {
	network := *m.config.Network
	network.Spans = c.Prefixes()
	return checkOverlaps(m.Store, &network)
}
