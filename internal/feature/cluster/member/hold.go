package member

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// ownRecord is what the member knows of this node's variable.
type ownRecord struct {
	// subnets is nil while the node has none. Those from the disk count until the servers say otherwise.
	subnets []netip.Prefix
	// node, workload and index are those of the last write that is known to have succeeded.
	node     topology.Node
	workload topology.Workload
	index    uint64
	// placement is where the addresses of node are.
	placement placement
	// progress is how far the containers of workload have been introduced.
	progress progress

	// witnessed means that a node which has no claim has made sure that the servers have lost none of the others.
	witnessed bool
	// rivals has the IDs of the nodes with this one's address that this process has already tried to supersede.
	rivals []string
	// sentFrom has the node's first address in the last write that has succeeded, and in each that was tried since.
	sentFrom []netip.Addr
	// cloneErr says that another machine has this one's ID. It stands until cloneCheckAt.
	cloneErr     error
	cloneCheckAt time.Time
}

// hold makes the node's variable say what is true of it. requests is the context of those to the servers.
func (m *member) hold(ctx, requests context.Context) (err error) {
	if err := m.checkMayJoin(); err != nil {
		return err
	}
	if err := m.lookAtUnderlay(); err != nil {
		return err
	}
	self := m.link.node
	self.ID = m.id
	self.Release = config.Release
	self.Name, _ = os.Hostname() // the name is only for people
	self.Client = m.ownClient()
	m.describeSettings(&self)
	if self.PublicKey, err = m.publicKey(); err != nil {
		return err
	}
	if err := m.checkClone(requests, self); err != nil {
		return err
	}
	if err := m.awaitWitness(requests); err != nil {
		return err
	}
	if self.Subnets, err = m.wanted(ctx); err != nil {
		return err
	}
	self.Claimed = m.own.node.Claimed
	self.Replaced = m.own.node.Replaced
	self.Precedence = m.precedenceOf(self)
	if err := m.write(ctx, requests, self); err != nil {
		return err
	}
	m.own.placement = m.link.placement
	return m.directory.Announce(requests)
}

// wanted returns the subnets to write, or nil for any. A node keeps those that its containers use.
func (m *member) wanted(ctx context.Context) (subnets []netip.Prefix, err error) {
	fixed := m.config.FixedSubnets()
	if !m.inForce.Fits(fixed) { // there are none, or the configuration is not in force
		fixed = nil
	}
	if m.inForce.Fits(m.own.subnets) && (fixed == nil || slices.Equal(fixed, m.own.subnets)) {
		return m.own.subnets, nil
	}
	var used []netip.Prefix
	m.work(ctx, func(_ context.Context, h *reconcile.Host) { used, err = usedSubnets(h, m.config.Name) })
	switch {
	case err != nil || used == nil || slices.Equal(used, fixed):
		return fixed, err
	case fixed == nil && m.inForce.Fits(used):
		return used, nil
	}
	return nil, topology.Problemf(topology.SubnetProblem, "drain the node, or put its configuration back",
		"containers still run in %v, so this node cannot take another subnet", used)
}

// usedSubnets returns those of a running container of the network, or nil.
func usedSubnets(h *reconcile.Host, network string) (subnets []netip.Prefix, err error) {
	contents, err := h.Contents()
	for _, rec := range contents.In(model.Adding, model.Attached) {
		if rec.Network.Name == network && subnets == nil {
			for _, subnet := range rec.Network.Subnets {
				subnets = append(subnets, subnet.Prefix)
			}
		}
	}
	return subnets, err
}

// write writes the variable if it may differ. A new process always does, which voids any
// write of the last one that is still on its way.
func (m *member) write(ctx, requests context.Context, self topology.Node) error {
	workload, err := m.describeWorkload(ctx, &self)
	if err != nil {
		return err
	}
	unchanged := reflect.DeepEqual(self, m.own.node) && reflect.DeepEqual(workload, m.own.workload)
	if unchanged && m.directory.Index(self.Subnets) == m.own.index {
		return nil
	}

	if err := cluster.FilesIn(m.Store).Retract(m.config.Name, workload.Containers); err != nil {
		return err
	}
	// If the write fails, what the servers have is unknown.
	m.own.node = topology.Node{}
	if from := self.Addrs[0].Addr(); !slices.Contains(m.own.sentFrom, from) {
		m.own.sentFrom = append(m.own.sentFrom, from)
	}
	self, err = m.directory.Hold(requests, self, workload)
	if taken, ok := errors.AsType[registry.TakenError](err); ok {
		return m.lose(taken)
	} else if err != nil {
		return err
	}
	m.noteWritten(self, workload)
	return nil
}

// noteWritten takes note of a write that has succeeded.
func (m *member) noteWritten(self topology.Node, workload topology.Workload) {
	if !slices.Equal(self.Subnets, m.own.subnets) {
		m.Log.Info("holding this node's subnets", "subnets", self.Subnets)
	}
	m.own.subnets = self.Subnets
	m.own.node = self
	m.own.workload = workload
	m.own.index = m.directory.Index(m.own.subnets)
	m.own.sentFrom = []netip.Addr{self.Addrs[0].Addr()}
	m.own.progress = sent
}

// lose gives up subnets that another node has.
func (m *member) lose(taken registry.TakenError) error {
	fix := "stop this node's containers on the network, and it claims another"
	if m.config.FixedSubnets() != nil {
		fix = fmt.Sprintf("give this node another, or if that one is gone, run `nomad-bridge-agent release %s`", taken.Holder.Subnets[0])
	}
	if slices.Equal(m.own.subnets, taken.Holder.Subnets) {
		m.own.subnets = nil
	}
	return topology.Problemf(topology.SubnetProblem, fix, "%v", taken)
}

// checkClone fails if another machine has this one's ID. One that is at another address than
// its variable says has either moved or been copied, and a roll call tells which.
func (m *member) checkClone(ctx context.Context, self topology.Node) error {
	const recheck = 15 * time.Second
	others := slices.DeleteFunc(m.directory.Of(m.id), func(n topology.Node) bool {
		return n.Addrs[0].Addr() == self.Addrs[0].Addr() || slices.Contains(m.own.sentFrom, n.Addrs[0].Addr())
	})
	if len(others) == 0 {
		return nil
	}
	if time.Now().Before(m.own.cloneCheckAt) {
		return m.own.cloneErr
	}
	silent, err := m.directory.Call(ctx, others)
	if err != nil || len(silent) == len(others) {
		return err
	}
	m.own.subnets = nil
	m.own.cloneCheckAt = time.Now().Add(recheck)
	fix := fmt.Sprintf("on the machine that is a copy, delete %s and restart nomad-bridge-agent", cluster.FilesIn(m.Store).ClusterDir())
	m.own.cloneErr = topology.Problemf(topology.CloneProblem, fix,
		"node %q at %s has the same ID as this one", others[0].Name, others[0].Addrs[0].Addr())
	return m.own.cloneErr
}

// releaseSpares frees any other subnets in this node's name: those that it has left, or
// that a write claimed whose answer was lost. No container uses them.
func (m *member) releaseSpares(ctx context.Context) error {
	isWritten := slices.Equal(m.own.subnets, m.own.node.Subnets)
	isStored := slices.Equal(m.own.subnets, m.mesh.Self.Subnets)
	if !isWritten || !isStored {
		return nil
	}
	for _, n := range m.directory.Of(m.id) {
		if !slices.Equal(n.Subnets, m.own.subnets) {
			if err := m.directory.Release(ctx, n); err != nil {
				return err
			}
		}
	}
	return nil
}
