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
	var eviction sync.WaitGroup
	unplugged := make(chan struct{})
	eviction.Go(func() {
		h.Tolerate("cannot clear stale UDP flows", flows.Departed(&rec, senders(h, &rec, hint), unplugged))
	})
	return func() {
		close(unplugged)
		eviction.Wait()
	}
}

// senders returns the addresses from which rec may have started UDP flows through the
// host. Finding those flows takes a walk of the whole table, which most of these
// questions can spare.
func senders(h *reconcile.Host, rec *model.Attachment, hint string) []netip.Addr {
	if len(rec.Addrs()) == 0 {
		return nil
	}
	// An unknown plugin may route in its own way, or hand the link to a virtual
	// machine, whose packets the namespace does not count.
	if !slices.ContainsFunc(rec.Steps, func(s chain.Step) bool { return !config.Delegate{Type: s.Type}.Stock() }) {
		if !slices.ContainsFunc(slices.Concat(rec.Network.Subnets, rec.Subnets), func(s model.Subnet) bool { return s.Routed || s.Masquerade }) {
			return nil
		}
		if netns := sandbox.Reopen(rec.Sandbox, hint); netns != nil {
			defer netns.Close()
			if !netns.CarriedUDP() {
				return nil
			}
		}
	}
	// By the time of a retry, an address may have a new owner.
	holders, _ := h.Store.Holders(rec.Network.Name)
	return slices.DeleteFunc(rec.Addrs(), func(addr netip.Addr) bool { return holders[addr] != "" && holders[addr] != rec.Key() })
}
