package detach

import (
	"net/netip"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/flows"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/reconcile"
	"nomad-bridge-cni/internal/sandbox"
	"nomad-bridge-cni/pkg/chain"
)

// evictFlows starts to delete the UDP flows of a withdrawn attachment, beside the rest
// of its teardown. Call finish once its interfaces are gone, and it can start no more.
func evictFlows(h *reconcile.Host, rec model.Attachment, hint string) (finish func()) {
	if backlog := h.Backlog(); backlog != nil && len(rec.Addrs()) > 0 {
		stale := model.StaleFlows{Ports: rec.Ports, Former: rec.Addrs(), Senders: senders(h, &rec, hint, false)}
		return func() {
			if !backlog.Takes(stale) {
				h.Tolerate("cannot clear stale UDP flows", flows.Evict(h.Store, []model.StaleFlows{stale}))
			}
		}
	}
	var eviction sync.WaitGroup
	unplugged := make(chan struct{})
	eviction.Go(func() {
		h.Tolerate("cannot clear stale UDP flows", flows.Departed(&rec, senders(h, &rec, hint, true), unplugged))
	})
	return func() {
		close(unplugged)
		eviction.Wait()
	}
}

// senders returns the addresses from which rec may have started UDP flows through the
// host. Finding those flows takes a walk of the whole table, which most of these
// questions can spare. The container's counters are worth reading only if the call waits
// for that walk.
func senders(h *reconcile.Host, rec *model.Attachment, hint string, waits bool) []netip.Addr {
	if len(rec.Addrs()) == 0 {
		return nil
	}
	// An unknown plugin may route in its own way, or hand the link to a virtual
	// machine, whose packets the namespace does not count.
	if !slices.ContainsFunc(rec.Steps, func(s chain.Step) bool { return !config.Delegate{Type: s.Type}.Stock() }) {
		if !slices.ContainsFunc(slices.Concat(rec.Network.Subnets, rec.Subnets), func(s model.Subnet) bool { return s.Routed || s.Masquerade }) {
			return nil
		}
		if waits && !carriedUDP(rec.Sandbox, hint) {
			return nil
		}
	}
	// By the time of a retry, an address may have a new owner.
	holders, _ := h.Store.Holders(rec.Network.Name)
	return slices.DeleteFunc(rec.Addrs(), func(addr netip.Addr) bool { return holders[addr] != "" && holders[addr] != rec.Key() })
}

func carriedUDP(s model.Sandbox, hint string) bool {
	netns := sandbox.Reopen(s, hint)
	defer netns.Close()
	return netns == nil || netns.CarriedUDP()
}
