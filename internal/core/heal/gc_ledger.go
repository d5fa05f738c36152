package heal

import (
	"context"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/lock"
)

// collectLocks collects the lock files of killed calls, and returns them.
func (c *collector) collectLocks() (found []Leftover) {
	entries, _ := os.ReadDir(c.Store.LockDir()) // none before the first call
	for _, entry := range entries {
		key := model.Key(entry.Name())
		path := filepath.Join(c.Store.LockDir(), entry.Name())
		// An unfinished call's lock goes with the rest of it.
		if ledger.Held(path) || c.Store.Has(ledger.Pending, key) {
			continue
		}
		if !c.dryRun {
			held, err := lock.Try(path)
			if err != nil {
				continue
			}
			held.Remove()
		}
		left := Leftover{Kind: LeftLock, Network: entry.Name()}
		if id, ifName := key.Split(); ifName != "" {
			left = Leftover{Kind: LeftLock, ContainerID: id}
		}
		found = append(found, left)
	}
	return found
}

// collectUnfinished collects the calls that died or failed, and returns all that were pending.
func (c *collector) collectUnfinished(ctx context.Context) []*model.Attachment {
	pending, _, err := c.Store.All(ledger.Pending)
	undone := detach.Unfinished(c.Store, pending)
	if !c.dryRun {
		undone, err = detach.FinishAll(ctx, c.Host)
	}
	c.fail(err)
	for _, rec := range undone {
		c.found = append(c.found, Leftover{LeftUnfinished, rec.Network.Name, rec.ContainerID, rec.Addrs()})
	}
	return pending
}

// collectDamaged collects records that cannot be read. Such a record names no namespace, so its
// owner is proved gone only if every container's link of that name is known to be someone else's.
func (c *collector) collectDamaged(ctx context.Context) {
	_, damagedPending, err := c.Store.All(ledger.Pending)
	c.fail(err)
	keys := slices.Concat(c.contents.Damaged, damagedPending)
	slices.Sort(keys)
	for _, key := range slices.Compact(keys) {
		id, ifName := key.Split()
		gone := c.scan.Judge(liveness.Subject{ContainerID: id, IfName: ifName}) == liveness.Gone
		if !gone || c.mayRun(ipam.Owner{ContainerID: id, IfName: ifName}) || ledger.Held(c.Store.AttachmentLock(key)) {
			continue
		}
		c.collect(func() error { return c.discard(ctx, key) }, Leftover{Kind: LeftDamaged, ContainerID: id})
	}
}

// discard deletes an attachment's damaged records.
func (c *collector) discard(ctx context.Context, key model.Key) error {
	unlock, err := c.TryLock(key)
	if err != nil {
		return err
	}
	defer unlock()
	_, err = c.Update(ctx, reconcile.DiscardDamaged{Key: key})
	return err
}

// mayRun reports whether some running container could be owner.
func (c *collector) mayRun(owner ipam.Owner) bool {
	for addr, users := range c.scan.All() {
		held, _ := c.leaseOf(addr)
		leasedToOwner := held.ContainerID == owner.ContainerID
		leasedToOther := !held.Nameless() && !leasedToOwner
		if leasedToOther && len(users) == 1 {
			continue
		}
		for _, user := range users {
			sameLinkName := user.Container && user.Link.Name == owner.IfName
			if (leasedToOwner || sameLinkName) && !c.isRecordedUser(user, addr) {
				return true
			}
		}
	}
	return false
}

// isRecordedUser reports whether a running attachment has addr in the user's namespace.
func (c *collector) isRecordedUser(user liveness.User, addr netip.Addr) bool {
	return slices.ContainsFunc(c.contents.In(model.Attached), func(rec *model.Attachment) bool {
		return rec.Sandbox.NSID == user.Sandbox.NSID && rec.Has(addr)
	})
}

// leaseOf reads the lease of addr from the first pool that has one.
func (c *collector) leaseOf(addr netip.Addr) (held ipam.Lease, leased bool) {
	for _, p := range c.pools {
		if held, leased := p.dir.Read(addr); leased {
			return held, true
		}
	}
	return ipam.Lease{}, false
}

// collectHostLinks collects the host-side links that no record uses. DEL leaves them while any
// record is damaged, since that one might use them.
func (c *collector) collectHostLinks(ctx context.Context) {
	if slices.ContainsFunc(c.contents.Damaged, c.damagedRecordStays) {
		return
	}
	records := slices.Concat(c.contents.Attachments, c.contents.Pending)
	for _, n := range c.contents.Networks {
		var found []Leftover
		for _, link := range n.Links.HostLinks {
			used := slices.ContainsFunc(records, func(rec *model.Attachment) bool { return rec.Network.HostLink(link.Name) != nil })
			if host := c.Store.HostLease(link.Name); host != nil && !used {
				found = append(found, Leftover{Kind: LeftHostLink, Network: n.Name, Addrs: host.Link.Addrs})
			}
		}
		c.collect(func() error { return detach.ReleaseUnusedHostLinks(ctx, c.Host, n) }, found...)
	}
}

// damagedRecordStays reports whether collectDamaged has passed over the record.
func (c *collector) damagedRecordStays(key model.Key) bool {
	id, _ := key.Split()
	return !slices.ContainsFunc(c.found, func(l Leftover) bool { return l.Kind == LeftDamaged && l.ContainerID == id })
}
