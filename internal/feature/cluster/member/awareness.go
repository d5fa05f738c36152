package member

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
)

// This file has both sides of the exchange that keeps topology.Awareness, which says what it is for.

// awarenessTime is how long the peers get to confirm a new address of a node that may have containers.
// If they counted as unaware at once, their hosts' allowed connections would be refused for a moment.
const awarenessTime = 3 * time.Second

// asking is the member's side as the one that asks.
type asking struct {
	awareness topology.Awareness
	// told becomes awareness.Told once awareness.Unaware goes with it. An agent that ends before then asks again.
	told []netip.Addr
	// awaited has the peers that have not confirmed. At until, unless that is zero, they become unaware.
	awaited []netip.Prefix
	until   time.Time
	// confirmations are the latest that have been heard of.
	confirmations registry.Confirmations
}

// confirming is its side as the one that is asked.
type confirming struct {
	// caughtUpWith is the index of the latest request after which the other nodes have been read.
	caughtUpWith uint64
	// confirmed is that of the latest one that has been answered.
	confirmed uint64
}

// trackAwareness follows the node's write and its catching up, so that it knows every peer that was there before it.
func (m *member) trackAwareness(ctx context.Context) error {
	if !m.own.node.Policy {
		m.asking = asking{}
		return nil
	}

	// The peers forget an address that the node has lost, so one that returns is new to them.
	own := m.own.node.AllAddrs()
	m.asking.told = keep(m.asking.told, func(addr netip.Addr) bool { return slices.Contains(own, addr) })
	isUntold := func(addr netip.Addr) bool { return !slices.Contains(m.asking.told, addr) }
	if slices.ContainsFunc(own, isUntold) {
		if err := m.askToConfirm(ctx); err != nil {
			return err
		}
	}
	m.noteConfirmations()
	return nil
}

func (m *member) askToConfirm(ctx context.Context) error {
	request, err := m.directory.AskToConfirm(ctx)
	if err != nil {
		return err
	}
	m.asking.told = m.own.node.AllAddrs()
	m.asking.awareness.Asked = request
	m.asking.confirmations = nil
	m.asking.awaited = m.peersThatConfirm()
	m.asking.until = time.Now()
	if hadJoined := m.mesh.Self.Subnets != nil; hadJoined {
		m.asking.until = m.asking.until.Add(awarenessTime)
	}
	return nil
}

// peersThatConfirm returns their first subnets, sorted. Release 1.1.0 knows no such request.
func (m *member) peersThatConfirm() (subnets []netip.Prefix) {
	for _, n := range m.directory.SharedNodes() {
		if n.ID != m.id && !n.IsRelease110() {
			subnets = append(subnets, n.Subnets[0])
		}
	}
	return subnets
}

// noteConfirmations strikes off the peers that have confirmed or left.
func (m *member) noteConfirmations() {
	if len(m.asking.awaited) > 0 {
		peers := m.peersThatConfirm()
		m.asking.awaited = keep(m.asking.awaited, func(subnet netip.Prefix) bool {
			return hasSubnet(peers, subnet) && !m.directory.HasConfirmed(m.asking.confirmations, subnet, m.asking.awareness.Asked)
		})
	}
	if len(m.asking.awaited) > 0 && time.Now().Before(m.asking.until) {
		isAwaited := func(subnet netip.Prefix) bool { return hasSubnet(m.asking.awaited, subnet) }
		m.asking.awareness.Unaware = keep(m.asking.awareness.Unaware, isAwaited)
		return
	}
	m.asking.awareness.Told = m.asking.told
	m.asking.awareness.Unaware = m.asking.awaited
	m.asking.until = time.Time{}
}

func hasSubnet(sorted []netip.Prefix, subnet netip.Prefix) bool {
	_, found := slices.BinarySearchFunc(sorted, subnet, netip.Prefix.Compare)
	return found
}

// keep returns the items that are wanted in a new slice, or nil.
func keep[T any](items []T, wanted func(T) bool) (kept []T) {
	for _, item := range items {
		if wanted(item) {
			kept = append(kept, item)
		}
	}
	return kept
}

// askAgainIfLost follows a look at the leader's markers. Rebuilt servers may never reach the request's index.
func (m *member) askAgainIfLost() {
	if len(m.asking.awaited) > 0 && m.directory.LastRequest() < m.asking.awareness.Asked {
		m.asking.told = nil
	}
}

// catchUpForRequest reads the other nodes if one has asked for a confirmation.
func (m *member) catchUpForRequest(ctx context.Context) error {
	request := m.directory.LastRequest()
	if request == m.confirming.caughtUpWith {
		return nil
	}
	if err := m.directory.CatchUp(ctx); err != nil {
		return err
	}
	m.confirming.caughtUpWith = request
	return nil
}

// confirm follows a step that has put into force what the member has read.
func (m *member) confirm(ctx context.Context) error {
	if m.confirming.confirmed == m.confirming.caughtUpWith || m.directory == nil || m.own.subnets == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTime)
	defer cancel()
	if err := m.directory.Confirm(ctx, m.own.subnets[0], m.confirming.caughtUpWith); err != nil {
		return err
	}
	m.confirming.confirmed = m.confirming.caughtUpWith
	return nil
}
