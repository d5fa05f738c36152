package heal

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
)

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

// Limits narrow a collection on one network.
type Limits struct {
	// Keep, if set, selects owners that stay even if they are dead.
	Keep func(ipam.Owner) bool
	// Most, if not 0, bounds the number of records to tear down.
	Most int
}

// CollectNetwork removes the dead attachments, leases and stock rules of one network, and
// returns them. It goes on past errors.
func CollectNetwork(ctx context.Context, h *reconcile.Host, n model.Network, limits Limits) ([]Leftover, error) {
	c := &collector{Host: h, Limits: limits, only: n.Name}
	onlyThis := func(reconcile.Contents) []model.Network { return []model.Network{n} }
	if err := c.survey(ctx, onlyThis); err != nil {
		return nil, err
	}
	c.collectDeadOwners(ctx)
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
	locks := c.collectLocks()
	pending := c.collectUnfinished(ctx)
	err := c.survey(ctx, func(r reconcile.Contents) []model.Network {
		networks := slices.Concat(r.Networks, others)
		for _, rec := range slices.Concat(r.Attachments, pending) {
			networks = append(networks, rec.Network)
		}
		return networks
	})
	if err == nil {
		c.collectDamaged(ctx)
		c.collectDeadOwners(ctx)
		c.collectForwardRules(ctx)
		c.collectHostLinks(ctx)
	}
	found := slices.Concat(c.found, locks)
	slices.SortStableFunc(found, func(a, b Leftover) int {
		return cmp.Or(cmp.Compare(a.Network, b.Network), cmp.Compare(a.ContainerID, b.ContainerID))
	})
	return found, errors.Join(c.err, err, context.Cause(ctx))
}

// collector holds the state of one collection: what it has read, and what it has found dead.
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
	contents, seen, err := c.CompareCore(ctx)
	if err != nil {
		return err
	}
	c.contents = contents
	c.stock = seen.Firewall.Stock
	for _, n := range networks(contents) {
		c.readPools(n)
	}
	if c.only == "" {
		c.readForwardRules(ctx)
	}
	c.scan = liveness.ScanNamespaces(ctx, liveness.Everything)
	if err := c.scan.Err(); err != nil {
		c.fail(fmt.Errorf("cannot tell which containers live: %w", err))
	}
	return nil
}

// readPools reads those of a network's lease directories that have not been read yet.
func (c *collector) readPools(n model.Network) {
	for _, p := range n.Pools {
		dir := ipam.Dir(p.Dir)
		alreadyRead := slices.ContainsFunc(c.pools, func(known pool) bool { return known.dir == dir })
		if dir == "" || alreadyRead {
			continue
		}
		leases, err := dir.List(nil)
		c.fail(err)
		slices.SortFunc(leases, func(a, b ipam.Lease) int { return a.Addr.Compare(b.Addr) })
		c.pools = append(c.pools, pool{n.Name, dir, leases})
	}
}

// fail notes an error, which may be nil. The collection goes on.
func (c *collector) fail(err error) { c.err = errors.Join(c.err, err) }

// collect notes leftovers, and removes them unless this is a dry run.
func (c *collector) collect(remove func() error, found ...Leftover) {
	c.found = append(c.found, found...)
	if len(found) == 0 || c.dryRun {
		return
	}
	start := time.Now()
	err := remove()
	c.fail(err)
	for _, left := range found {
		// An ADD removes records and leases too, so the code that removes them writes their history.
		if left.Kind != LeftAttachment && left.Kind != LeftLease {
			rec := stockRecord(left.Network, left.ContainerID, left.Addrs...)
			c.History.Reclaimed(rec, "leftover "+string(left.Kind), start, err)
		}
	}
}

// covers reports whether the collection may remove what an owner has left on a network.
func (c *collector) covers(network string, owner ipam.Owner) bool {
	otherNetwork := c.only != "" && c.only != network
	kept := c.Keep != nil && c.Keep(owner)
	return !otherNetwork && !kept
}

// recorded reports whether a record accounts for a lease or a rule, and so will remove it in its
// own teardown. Only a record of the same network would. addr may be zero.
func (c *collector) recorded(network, containerID string, addr netip.Addr) bool {
	accounts := func(rec *model.Attachment) bool {
		return rec.Network.Name == network && (rec.ContainerID == containerID || rec.Has(addr))
	}
	return slices.ContainsFunc(c.contents.Attachments, accounts) || slices.ContainsFunc(c.contents.Pending, accounts)
}
