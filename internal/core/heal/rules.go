package heal

import (
	"context"
	"errors"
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

// stockRules collects the stock rules of containers that are gone: nobody has their
// addresses, or a recorded container has them now.
func (c *collector) stockRules(ctx context.Context) {
	var dead []*model.Attachment
	var found []Leftover
	for _, stock := range c.stock {
		id, network := stock.Owner.ContainerID, stock.Owner.Network
		unclaimed := slices.DeleteFunc(slices.Clone(stock.Addrs), c.isRecordedAddr)
		if c.covers(network, ipam.Owner{ContainerID: id}) && !c.recorded(network, id, netip.Addr{}) &&
			c.scan.Judge(liveness.Subject{ContainerID: id, Addrs: unclaimed}) == liveness.Gone {
			dead, found = append(dead, stockRecord(network, id, unclaimed...)), append(found, Leftover{LeftRules, network, id, stock.Addrs})
		}
	}
	c.collect(func() error {
		return c.removeRules(ctx, func() []*model.Attachment {
			pending, _ := c.Store.Keys(ledger.Pending)
			return slices.DeleteFunc(dead, func(rec *model.Attachment) bool {
				return slices.ContainsFunc(pending, func(key model.Key) bool { id, _ := key.Split(); return id == config.SafeID(rec.ContainerID) })
			})
		})
	}, found...)
}

func (c *collector) isRecordedAddr(addr netip.Addr) bool {
	return slices.ContainsFunc(c.contents.In(model.Attached), func(rec *model.Attachment) bool { return rec.Has(addr) })
}

func (c *collector) removeRules(ctx context.Context, dead func() []*model.Attachment) error {
	_, err := c.Update(ctx, reconcile.Edit{Remove: dead})
	return err
}

func (c *collector) readForwardRules(ctx context.Context) {
	for _, family := range model.Families {
		listing, _, err := iptables.List(ctx, family)
		c.forwarded, c.err = append(c.forwarded, listing.StockForwarded()...), errors.Join(c.err, err)
	}
}

// forwardRules collects what the stock firewall plugin leaves after a DEL without
// prevResult: accepts that name an address and no owner.
func (c *collector) forwardRules(ctx context.Context) {
	leased := func(addr netip.Addr) bool {
		return slices.ContainsFunc(c.pools, func(p pool) bool { _, leased := p.dir.Read(addr); return leased })
	}
	var addrs []netip.Addr
	var found []Leftover
	for _, addr := range c.forwarded {
		reported := slices.ContainsFunc(c.found, func(l Leftover) bool { return slices.Contains(l.Addrs, addr) })
		if !reported && !leased(addr) && c.scan.Judge(liveness.Subject{Addrs: []netip.Addr{addr}}) == liveness.Gone {
			addrs, found = append(addrs, addr), append(found, Leftover{Kind: LeftRules, Addrs: []netip.Addr{addr}})
		}
	}
	c.collect(func() error {
		return c.removeRules(ctx, func() []*model.Attachment {
			return []*model.Attachment{stockRecord("", "", slices.DeleteFunc(addrs, leased)...)}
		})
	}, found...)
}
