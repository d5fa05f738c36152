package detach

import (
	"slices"
	"sync"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/portmap"
)

// evictFlows starts to delete the UDP flows of a withdrawn attachment, beside the rest
// of its teardown. Call it before the addresses are freed, and finish once the interfaces
// are gone and can start no more flows.
func evictFlows(h *reconcile.Host, rec model.Attachment, hint string) (finish func()) {
	const failure = "cannot clear stale UDP flows"
	routed := routesThroughHost(&rec)
	hasUDPPorts := slices.ContainsFunc(rec.Ports.Mappings, func(m portmap.Mapping) bool { return m.Protocol == portmap.UDP })
	if !routed && !hasUDPPorts {
		return func() {}
	}
	stale, err := flows.Vacate(h.Store, &rec)
	h.Tolerate("cannot note that the addresses are being freed", err)
	if len(stale.Former) == 0 {
		return func() {}
	}

	if backlog := h.Backlog(); backlog != nil {
		if routed {
			stale.Senders = stale.Former
		}
		return func() {
			handedOver := backlog.Takes(stale)
			if !handedOver {
				h.Tolerate(failure, flows.Evict(h.Store, []model.StaleFlows{stale}))
			}
		}
	}

	var eviction sync.WaitGroup
	linksGone := make(chan struct{})
	eviction.Go(func() {
		// The call waits for this walk of the connection table. The walk is shorter, or not needed,
		// if the container's counters show that it never sent UDP.
		mayHaveSent := routed && (hasUnknownPlugin(&rec) || carriedUDP(rec.Sandbox, hint))
		if mayHaveSent {
			stale.Senders = stale.Former
		}
		h.Tolerate(failure, flows.Departed(h.Store, stale, rec.Network, linksGone))
	})
	return func() {
		close(linksGone)
		eviction.Wait()
	}
}

// routesThroughHost reports whether the host may track the flows that rec starts.
func routesThroughHost(rec *model.Attachment) bool {
	subnets := slices.Concat(rec.Network.Subnets, rec.Subnets)
	return hasUnknownPlugin(rec) || slices.ContainsFunc(subnets, func(s model.Subnet) bool { return s.Routed || s.Masquerade })
}

// hasUnknownPlugin reports a plugin that may route in its own way, or hand the link to a
// virtual machine, whose packets the namespace does not count.
func hasUnknownPlugin(rec *model.Attachment) bool {
	return slices.ContainsFunc(rec.Steps, func(s chain.Step) bool { return !config.Delegate{Type: s.Type}.Stock() })
}

func carriedUDP(s model.Sandbox, hint string) bool {
	netns := sandbox.Reopen(s, hint)
	defer netns.Close()
	return netns == nil || netns.CarriedUDP()
}
