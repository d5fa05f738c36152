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
	// awaited has the peers that have not confirmed. At awaitedUntil, unless that is zero, they become unaware.
	awaited      []netip.Prefix
	awaitedUntil time.Time
	// confirmations are the latest that have been heard of.
	confirmations registry.Confirmations
}

// confirming is its side as the one that is asked. Each field is the index of a request.
type confirming struct{ caughtUpWith, confirmedRequest uint64 }

// trackAwareness follows the node's write and its catching up, so that it knows every peer that was there before it.
func (m *member) trackAwareness(ctx context.Context) error {
	if !m.self.Policy {
		m.asking = asking{}
		return nil
	}

	// The peers forget an address that the node has lost, so one that returns is new to them.
	own := m.self.AllAddrs()
	m.told = keep(m.told, func(addr netip.Addr) bool { return slices.Contains(own, addr) })
	isUntold := func(addr netip.Addr) bool { return !slices.Contains(m.told, addr) }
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
	m.told = m.self.AllAddrs()
	m.awareness.Asked = request
	m.confirmations = nil
	m.awaited = m.peersThatConfirm()
	m.awaitedUntil = time.Now()
	if hadJoined := m.mesh.Self.Subnets != nil; hadJoined {
		m.awaitedUntil = m.awaitedUntil.Add(awarenessTime)
	}
	return nil
}

// peersThatConfirm returns their first subnets, sorted. Release 1.1.0 knows no such request.
func (m *member) peersThatConfirm() (subnets []netip.Prefix) {
	for _, n := range m.directory.Nodes() {
		if n.ID != m.id && !n.IsRelease110() {
			subnets = append(subnets, n.Subnets[0])
		}
	}
	return subnets
}

// noteConfirmations strikes off the peers that have confirmed or left.
func (m *member) noteConfirmations() {
	if len(m.awaited) > 0 {
		peers := m.peersThatConfirm()
		m.awaited = keep(m.awaited, func(subnet netip.Prefix) bool {
			return slices.Contains(peers, subnet) && !m.directory.HasConfirmed(m.confirmations, subnet, m.awareness.Asked)
		})
	}
	if len(m.awaited) > 0 && time.Now().Before(m.awaitedUntil) {
		m.awareness.Unaware = keep(m.awareness.Unaware, func(subnet netip.Prefix) bool { return slices.Contains(m.awaited, subnet) })
		return
	}
	m.awareness.Told = m.told
	m.awareness.Unaware = m.awaited
	m.awaitedUntil = time.Time{}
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
	if len(m.awaited) > 0 && m.directory.LastRequest() < m.awareness.Asked {
		m.told = nil
	}
}

// catchUpForRequest reads the other nodes if one has asked for a confirmation.
func (m *member) catchUpForRequest(ctx context.Context) error {
	request := m.directory.LastRequest()
	if request == m.caughtUpWith {
		return nil
	}
	if err := m.directory.CatchUp(ctx); err != nil {
		return err
	}
	m.caughtUpWith = request
	return nil
}

// confirm follows a step that has put into force what the member has read.
func (m *member) confirm(ctx context.Context) error {
	if m.confirmedRequest == m.caughtUpWith || m.directory == nil || m.subnets == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, requestTime)
	defer cancel()
	if err := m.directory.Confirm(ctx, m.subnets[0], m.caughtUpWith); err != nil {
		return err
	}
	m.confirmedRequest = m.caughtUpWith
	return nil
}
