package heal

import (
	"context"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// collectStockRules collects the stock rules of containers that are gone: nobody has their
// addresses, or a recorded container has them now.
func (c *collector) collectStockRules(ctx context.Context) {
	var dead []*model.Attachment
	var found []Leftover
	for _, stock := range c.stock {
		id, network := stock.Owner.ContainerID, stock.Owner.Network
		if !c.covers(network, ipam.Owner{ContainerID: id}) || c.recorded(network, id, netip.Addr{}) {
			continue
		}
		ownAddrs := slices.DeleteFunc(slices.Clone(stock.Addrs), c.hasRunningRecord)
		if c.scan.Judge(liveness.Subject{ContainerID: id, Addrs: ownAddrs}) == liveness.Gone {
			dead = append(dead, stockRecord(network, id, ownAddrs...))
			found = append(found, Leftover{LeftRules, network, id, stock.Addrs})
		}
	}
	stillDead := func() []*model.Attachment { return withoutPending(c.Store, dead) }
	c.collect(func() error { return removeRules(ctx, c.Host, stillDead) }, found...)
}

// hasRunningRecord reports whether a running attachment of any network has addr.
func (c *collector) hasRunningRecord(addr netip.Addr) bool {
	return slices.ContainsFunc(c.contents.In(model.Attached), func(rec *model.Attachment) bool { return rec.Has(addr) })
}

// withoutPending drops the containers for which a call is under way, since they may be coming back.
func withoutPending(store ledger.Store, dead []*model.Attachment) []*model.Attachment {
	keys, _ := store.Keys(ledger.Pending)
	pending := map[string]bool{}
	for _, key := range keys {
		id, _ := key.Split()
		pending[id] = true
	}
	return slices.DeleteFunc(dead, func(rec *model.Attachment) bool { return pending[config.SafeID(rec.ContainerID)] })
}

func (c *collector) readForwardRules(ctx context.Context) {
	for _, family := range model.Families {
		listing, _, err := iptables.List(ctx, family)
		c.fail(err)
		c.forwarded = append(c.forwarded, listing.StockForwarded()...)
	}
}

// collectForwardRules collects what the stock firewall plugin leaves after a DEL without
// prevResult: accepts that name an address and no owner.
func (c *collector) collectForwardRules(ctx context.Context) {
	var addrs []netip.Addr
	var found []Leftover
	for _, addr := range c.forwarded {
		reported := slices.ContainsFunc(c.found, func(l Leftover) bool { return slices.Contains(l.Addrs, addr) })
		if reported || c.isLeased(addr) {
			continue
		}
		if c.scan.Judge(liveness.Subject{Addrs: []netip.Addr{addr}}) == liveness.Gone {
			addrs = append(addrs, addr)
			found = append(found, Leftover{Kind: LeftRules, Addrs: []netip.Addr{addr}})
		}
	}
	stillDead := func() []*model.Attachment {
		unleased := slices.DeleteFunc(addrs, c.isLeased)
		return []*model.Attachment{stockRecord("", "", unleased...)}
	}
	c.collect(func() error { return removeRules(ctx, c.Host, stillDead) }, found...)
}

// isLeased reports whether any pool has a lease of addr at this moment.
func (c *collector) isLeased(addr netip.Addr) bool {
	_, leased := c.leaseOf(addr)
	return leased
}

// removeRules removes the rules of containers that have no record. stillDead names them. It is
// called under the host lock, where it can make sure that they have not come back.
func removeRules(ctx context.Context, h *reconcile.Host, stillDead func() []*model.Attachment) error {
	_, err := h.Update(ctx, &removeIfStillDead{stillDead: stillDead})
	return err
}

// removeIfStillDead is the edit that names the containers only once its transaction has the lock.
type removeIfStillDead struct {
	reconcile.RemoveRules
	stillDead func() []*model.Attachment
}

func (e *removeIfStillDead) Requires(store ledger.Store) reconcile.Requirements {
	e.Of = e.stillDead()
	return e.RemoveRules.Requires(store)
}

// stockRecord describes a dead stock container well enough to have its rules removed.
func stockRecord(network, containerID string, addrs ...netip.Addr) *model.Attachment {
	var iface model.Interface
	for _, addr := range addrs {
		iface.Addrs = append(iface.Addrs, model.HostPrefix(addr))
	}
	return &model.Attachment{
		ContainerID: containerID, Network: model.Network{Name: network}, Phase: model.Removing,
		StockRules: true, Interfaces: []model.Interface{iface},
	}
}
