package member

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/nomad"
)

// A node whose conflist differs from the settings in force publishes what it asks for. Once all nodes that
// hold subnets ask for the same, one of them writes the settings' variable with the next revision. Each node
// publishes its revision too, and whoever sees a later one than its own reads the variable.

const (
	// turnTime is how long each node leaves the writing to the one before it, whose agent may have stopped.
	turnTime = 250 * time.Millisecond
	// vacancyTime is how long no node must have held subnets before any may replace the settings. Within
	// that time, running nodes are back on servers that have lost them.
	vacancyTime = 10 * time.Second
)

// differs reports whether the conflist has other settings than those in force.
func (m *member) differs() bool { return !m.settings().Equal(m.inForce.Cluster) }

// keepsSubnets reports whether the conflist's ranges could follow those in force while this node has its subnets.
func (m *member) keepsSubnets() bool {
	return m.settings().Widens(m.inForce.Cluster) && (m.own.subnets == nil || m.settings().Fits(m.own.subnets))
}

// describeSettings fills in what the node publishes of the settings.
func (m *member) describeSettings(self *topology.Node) {
	self.Revision = m.inForce.Revision
	if m.differs() && m.faults.settings == nil && m.keepsSubnets() {
		self.Wants = new(m.settings().Cluster)
	}
}

// checkMayJoin fails for a node whose conflist differs, unless it is one of the cluster already.
func (m *member) checkMayJoin() error {
	if !m.differs() || len(m.directory.Of(m.id)) > 0 {
		return nil
	}
	if m.inForce.Fits(m.own.subnets) {
		// A released node takes its subnets again, unless all have been released to make way for other settings.
		released := m.directory.Index(m.own.subnets) != 0 && m.isVacant()
		if !released {
			return nil
		}
	}
	m.own.subnets = nil
	fix := "give this node the cluster's settings, or change them on all nodes that have a subnet"
	switch {
	case m.isVacant():
		fix = fmt.Sprintf("wait, since this node's take their place once no node has had a subnet for %s", vacancyTime)
	case !m.keepsSubnets():
		fix = "give this node the cluster's ranges, which can only be widened unless you release every node first"
	}
	return topology.Problemf(topology.SettingsProblem, fix,
		"this node cannot join, because %s", m.settings().Differences("here", m.inForce.Cluster))
}

// isVacant reports whether no node holds subnets, or may do so behind a faulty variable.
func (m *member) isVacant() bool {
	return len(m.directory.SharedNodes()) == 0 && len(m.directory.Problems()) == 0
}

// followChanges has the settings read again if they may have changed, and changes them if it is this node's turn.
func (m *member) followChanges(ctx context.Context) error {
	nodes := m.directory.SharedNodes()
	peerHasLater := slices.ContainsFunc(nodes, func(n topology.Node) bool { return n.Revision > m.inForce.Revision })
	// They may also have been replaced just before this node's first claim.
	if peerHasLater || (m.own.subnets != nil && !m.agreement.hadSubnets) {
		m.rereadSettings()
		return nil
	}
	m.agreement.rereads = 0

	wait, unanimous := m.turnAmong(nodes)
	if !unanimous {
		m.agreement.unanimousSince = time.Time{}
		return nil
	}
	if m.agreement.unanimousSince.IsZero() {
		m.agreement.unanimousSince = time.Now()
	}
	if turn := m.agreement.unanimousSince.Add(wait); time.Now().Before(turn) {
		m.agreement.lookAt = turn
		return nil
	}
	return m.changeSettings(ctx)
}

// rereadSettings has the variable read at once, and then ever more seldom, since a server may lag behind.
func (m *member) rereadSettings() {
	if m.agreement.rereads > 0 && !m.agreement.lookAt.IsZero() {
		return
	}
	m.agreement.lookAt = time.Now()
	if m.agreement.rereads > 0 {
		m.agreement.lookAt = m.agreement.lookAt.Add(pace.Backoff{First: 50 * time.Millisecond, Longest: time.Minute}.Pause(m.agreement.rereads))
	}
	m.agreement.rereads++
}

// turnAmong reports whether all nodes ask for this one's settings, and how long this one then waits to write them.
func (m *member) turnAmong(nodes []topology.Node) (wait time.Duration, unanimous bool) {
	if !m.differs() || m.faults.settings != nil {
		return 0, false
	}
	if len(nodes) == 0 {
		return vacancyTime, m.own.subnets == nil && m.isVacant()
	}
	place := slices.IndexFunc(nodes, func(n topology.Node) bool { return n.ID == m.id })
	return time.Duration(place) * turnTime, place >= 0 && len(awaited(nodes, m.settings().Cluster)) == 0
}

// awaited returns the nodes that do not ask for some settings.
func awaited(nodes []topology.Node, wanted topology.Cluster) []topology.Node {
	return slices.DeleteFunc(slices.Clone(nodes), func(n topology.Node) bool { return n.AsksFor(wanted) })
}

// changeSettings writes the conflist's settings, unless a last look at all nodes finds one that is awaited.
func (m *member) changeSettings(ctx context.Context) error {
	if err := m.directory.Refresh(ctx); err != nil {
		return err
	}
	if _, unanimous := m.turnAmong(m.directory.SharedNodes()); !unanimous {
		return nil
	}
	next := registry.Settings{Cluster: m.settings().Cluster, Revision: m.inForce.Revision + 1, Index: m.inForce.Index}
	_, err := m.directory.PutSettings(ctx, next)
	// Whoever has written, the next step reads the variable, and then publishes the new revision.
	m.agreement.unanimousSince = time.Now()
	m.rereadSettings()
	if errors.Is(err, nomad.ErrConflict) {
		return nil
	}
	return err
}

// changeProblem says why the settings that some node asks for are not in force. It is nil if none asks for any.
func (m *member) changeProblem() error {
	if m.directory == nil || m.own.subnets == nil {
		return nil
	}
	nodes := m.directory.SharedNodes()
	wanted := m.settings().Cluster
	where := "here"
	if m.differs() && !m.keepsSubnets() {
		const fix = "put cluster.ranges back, or drain and release every node first"
		return topology.Problemf(topology.SettingsProblem, fix,
			"%s, and ranges can only be widened, with each node's subnets in their places", wanted.Differences(where, m.inForce.Cluster))
	}
	if !m.differs() {
		at := slices.IndexFunc(nodes, func(n topology.Node) bool { return n.Wants != nil && !n.AsksFor(m.inForce.Cluster) })
		if at < 0 {
			return nil
		}
		wanted = *nodes[at].Wants
		where = fmt.Sprintf("on node %.64q", nodes[at].Name)
	}
	missing := awaited(nodes, wanted)
	if len(missing) == 0 {
		return nil
	}
	const fix = "give those the same settings and run `systemctl reload nomad-bridge-agent` there, " +
		"run `nomad-bridge-agent release NODE` for one that is gone, or undo the edit"
	return topology.Problemf(topology.SettingsProblem, fix,
		"%s, and the change waits for %s", wanted.Differences(where, m.inForce.Cluster), nameAwaited(missing))
}

// nameAwaited names the first few nodes.
func nameAwaited(nodes []topology.Node) string {
	const most = 10
	var names []string
	for _, n := range nodes[:min(most, len(nodes))] {
		name := fmt.Sprintf("%.64q", n.Name)
		if n.IsRelease110() {
			name += " (upgrade it first)"
		}
		names = append(names, name)
	}
	if len(nodes) > most {
		names = append(names, "and more")
	}
	return strings.Join(names, ", ")
}
