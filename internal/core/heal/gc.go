package heal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
)

// This file removes what provably dead containers have left behind.

// LeftoverKind is the sort of thing that a dead owner left.
type LeftoverKind string

// The kinds of leftover.
const (
	LeftAttachment LeftoverKind = "attachment"
	LeftLease      LeftoverKind = "lease"
	LeftRules      LeftoverKind = "rules"
	LeftUnfinished LeftoverKind = "unfinished"
	LeftDamaged    LeftoverKind = "damaged-record"
	// LeftLock is the file of a lock whose holder was killed. It does no harm.
	LeftLock LeftoverKind = "lock"
	// LeftHostLink is a host-side link that a damaged record kept in place.
	LeftHostLink LeftoverKind = "host-link"
)

// Leftover is something that a provably dead owner left.
type Leftover struct {
	Kind        LeftoverKind `json:"kind"`
	Network     string       `json:"network"`
	ContainerID string       `json:"containerID"`
	Addrs       []netip.Addr `json:"addresses"`
}

// Limits narrows a collection on one network.
type Limits struct {
	// Keep, if set, selects owners that stay even if they are dead.
	Keep func(ipam.Owner) bool
	// Most, if not 0, bounds the number of records to tear down.
	Most int
}

// CollectNetwork removes the dead attachments, leases and stock rules of one network, and
// returns them. It goes on past errors.
func CollectNetwork(ctx context.Context, h *reconcile.Host, n model.Network, scope Limits) ([]Leftover, error) {
	c := &collector{Host: h, Limits: scope, only: n.Name}
	if err := c.survey(ctx, func(reconcile.Contents) []model.Network { return []model.Network{n} }); err != nil {
		return nil, err
	}
	c.owned(ctx)
	return c.found, c.err
}

// CollectHost removes all that dead owners left, and returns it. It searches the lease
// directories of every recorded network, and of others. With dryRun it changes
// nothing. It goes on past errors.
func CollectHost(ctx context.Context, h *reconcile.Host, others []model.Network, dryRun bool) ([]Leftover, error) {
	c := &collector{Host: h, dryRun: dryRun}
	if !dryRun {
		if err := h.Store.Create(); err != nil {
			return nil, err
		}
	}
	locks := c.locks()
	pending := c.unfinished(ctx)
	err := c.survey(ctx, func(r reconcile.Contents) []model.Network {
		networks := slices.Concat(r.Networks, others)
		for _, rec := range slices.Concat(r.Attachments, pending) {
			networks = append(networks, rec.Network)
		}
		return networks
	})
	if err == nil {
		c.damaged(ctx)
		c.owned(ctx)
		c.forwardRules(ctx)
		c.hostLinks(ctx)
	}
	found := append(c.found, locks...) //nolint:gocritic // c is not used again
	slices.SortStableFunc(found, func(a, b Leftover) int {
		return cmp.Or(cmp.Compare(a.Network, b.Network), cmp.Compare(a.ContainerID, b.ContainerID))
	})
	return found, errors.Join(c.err, err, context.Cause(ctx))
}

// collector is one collection.
type collector struct {
	*reconcile.Host
	Limits
	// only, if set, restricts records and rules to one network.
	only   string
	dryRun bool

	contents reconcile.Contents
	stock    []firewall.StockContainer
	// forwarded are the addresses that have the stock firewall plugin's rules.
	forwarded []netip.Addr
	pools     []pool
	scan      *liveness.Scan

	found []Leftover
	err   error
}

// pool is a lease directory as it was read.
type pool struct {
	network string
	dir     ipam.Dir
	leases  []ipam.Lease
}

// survey reads everything before it scans the namespaces, so that whatever appears
// meanwhile is not taken for dead. networks picks those whose leases are searched.
func (c *collector) survey(ctx context.Context, networks func(reconcile.Contents) []model.Network) error {
	contents, seen, err := c.Compare(ctx)
	if err != nil {
		return err
	}
	c.contents, c.stock = contents, seen.Firewall.Stock
	for _, n := range networks(contents) {
		for _, p := range n.Pools {
			dir := ipam.Dir(p.Dir)
			if dir != "" && !slices.ContainsFunc(c.pools, func(known pool) bool { return known.dir == dir }) {
				leases, err := dir.List(nil)
				slices.SortFunc(leases, func(a, b ipam.Lease) int { return a.Addr.Compare(b.Addr) })
				c.pools, c.err = append(c.pools, pool{n.Name, dir, leases}), errors.Join(c.err, err)
			}
		}
	}
	if c.only == "" {
		c.readForwardRules(ctx)
	}
	if c.scan = liveness.ScanNamespaces(ctx, liveness.Everything); c.scan.Err() != nil {
		c.err = errors.Join(c.err, fmt.Errorf("cannot tell which containers live: %w", c.scan.Err()))
	}
	return nil
}

// collect notes leftovers, and removes them unless this is a dry run.
func (c *collector) collect(remove func() error, found ...Leftover) {
	if c.found = append(c.found, found...); len(found) > 0 && !c.dryRun {
		start := time.Now()
		err := remove()
		c.err = errors.Join(c.err, err)
		for _, left := range found {
			// Records and leases are noted where they are removed, as an ADD may do too.
			if left.Kind != LeftAttachment && left.Kind != LeftLease {
				c.History.Reclaimed(stockRecord(left.Network, left.ContainerID, left.Addrs...), "leftover "+string(left.Kind), start, err)
			}
		}
	}
}

func (c *collector) covers(network string, owner ipam.Owner) bool {
	return (c.only == "" || c.only == network) && (c.Keep == nil || !c.Keep(owner))
}

// recorded reports whether a record accounts for a lease or a rule. addr may be zero.
func (c *collector) recorded(network, containerID string, addr netip.Addr) bool {
	accounts := func(rec *model.Attachment) bool {
		return rec.Network.Name == network && (rec.ContainerID == containerID || rec.Has(addr))
	}
	return slices.ContainsFunc(c.contents.Attachments, accounts) || slices.ContainsFunc(c.contents.Pending, accounts)
}

// owned collects what names its dead owner: records, leases and stock rules.
func (c *collector) owned(ctx context.Context) {
	judge := newJudge(c.Host)
	for _, rec := range c.contents.In(model.Dead) {
		owner := ipam.Owner{ContainerID: rec.ContainerID, IfName: rec.IfName}
		enough := c.Most > 0 && len(c.found) >= c.Most
		if enough || !c.covers(rec.Network.Name, owner) {
			continue
		}
		if proof, err := judge.ProveGone(ctx, rec); err == nil {
			c.collect(func() error { return detach.Evict(ctx, c.Host, proof) }, Leftover{LeftAttachment, rec.Network.Name, rec.ContainerID, rec.Addrs()})
		}
	}
	for _, p := range c.pools {
		var dead []ipam.Lease
		var found []Leftover
		for _, l := range p.leases {
			if c.covers(p.network, l.Owner) && !c.recorded(p.network, l.ContainerID, l.Addr) && ipam.JudgeLease(c.Store, c.scan, l) == liveness.Gone {
				dead, found = append(dead, l), append(found, Leftover{LeftLease, p.network, l.ContainerID, []netip.Addr{l.Addr}})
			}
		}
		c.collect(func() error { return freeLeases(ctx, c.Host, p.network, p.dir, dead) }, found...)
	}
	c.stockRules(ctx)
}

// freeLeases removes dead owners' stock rules, and then their leases.
func freeLeases(ctx context.Context, h *reconcile.Host, network string, dir ipam.Dir, leases []ipam.Lease) error {
	start := time.Now()
	_, err := h.Update(ctx, reconcile.Edit{Remove: func() (dead []*model.Attachment) {
		// An owner that has come back since the scan has a new lease, or is about to.
		leases = slices.DeleteFunc(leases, func(l ipam.Lease) bool {
			now, _ := dir.Read(l.Addr)
			return now != l || h.Store.Has(ledger.Pending, ipam.KeyOf(l.Owner))
		})
		for _, l := range leases {
			dead = append(dead, stockRecord(network, l.ContainerID, l.Addr))
		}
		return dead
	}})
	if err != nil {
		return fmt.Errorf("remove the rules of dead containers: %w", err)
	}
	var addrs []netip.Addr
	for _, l := range leases {
		addrs = append(addrs, l.Addr)
	}
	h.Tolerate("cannot clear stale UDP flows", flows.Abandoned(addrs))
	err = dir.Release(ctx, leases...)
	for _, l := range leases {
		h.History.Reclaimed(stockRecord(network, l.ContainerID, l.Addr), "leftover "+string(LeftLease), start, err)
	}
	return err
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
