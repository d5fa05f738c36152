package heal

import (
	"context"
	"errors"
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

// locks collects the lock files of killed calls, and returns them.
func (c *collector) locks() (found []Leftover) {
	entries, _ := os.ReadDir(c.Store.LockDir()) // none before the first call
	for _, entry := range entries {
		key, path := model.Key(entry.Name()), filepath.Join(c.Store.LockDir(), entry.Name())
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
			left.Network, left.ContainerID = "", id
		}
		found = append(found, left)
	}
	return found
}

// unfinished collects the calls that died or failed, and returns all that were pending.
func (c *collector) unfinished(ctx context.Context) []*model.Attachment {
	pending, _, err := c.Store.All(ledger.Pending)
	undone := detach.Unfinished(c.Store, pending)
	if !c.dryRun {
		undone, err = detach.FinishAll(ctx, c.Host)
	}
	c.err = errors.Join(c.err, err)
	for _, rec := range undone {
		c.found = append(c.found, Leftover{LeftUnfinished, rec.Network.Name, rec.ContainerID, rec.Addrs()})
	}
	return pending
}

// damaged collects records that cannot be read. Such a record names no namespace, so
// its owner is proved gone only if every container's link of that name is known to
// be someone else's.
func (c *collector) damaged(ctx context.Context) {
	_, pending, err := c.Store.All(ledger.Pending)
	c.err = errors.Join(c.err, err)
	for _, key := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(c.contents.Damaged, pending)))) {
		id, ifName := key.Split()
		if c.scan.Judge(liveness.Subject{ContainerID: id, IfName: ifName}) != liveness.Gone ||
			c.mayRun(ipam.Owner{ContainerID: id, IfName: ifName}) || ledger.Held(c.Store.AttachmentLock(key)) {
			continue
		}
		c.collect(func() error {
			unlock, err := c.TryLock(key)
			if err == nil {
				defer unlock()
				_, err = c.Update(ctx, reconcile.Edit{Discard: key})
			}
			return err
		}, Leftover{Kind: LeftDamaged, ContainerID: id})
	}
}

// mayRun reports whether some running container could be owner.
func (c *collector) mayRun(owner ipam.Owner) bool {
	for addr, users := range c.scan.All() {
		held := c.leaseOf(addr)
		if !held.Nameless() && held.ContainerID != owner.ContainerID && len(users) == 1 {
			continue
		}
		for _, user := range users {
			recorded := slices.ContainsFunc(c.contents.In(model.Attached), func(rec *model.Attachment) bool {
				return rec.Sandbox.NSID == user.Sandbox.NSID && rec.Has(addr)
			})
			if !recorded && (held.ContainerID == owner.ContainerID || (user.Link.Name == owner.IfName && user.Container)) {
				return true
			}
		}
	}
	return false
}

func (c *collector) leaseOf(addr netip.Addr) ipam.Lease {
	for _, p := range c.pools {
		if held, leased := p.dir.Read(addr); leased {
			return held
		}
	}
	return ipam.Lease{}
}

// hostLinks collects the host-side links that no record uses. DEL leaves them while
// any record is damaged, since that one might.
func (c *collector) hostLinks(ctx context.Context) {
	if slices.ContainsFunc(c.contents.Damaged, func(key model.Key) bool {
		id, _ := key.Split()
		return !slices.ContainsFunc(c.found, func(l Leftover) bool { return l.Kind == LeftDamaged && l.ContainerID == id })
	}) {
		return
	}
	for _, n := range c.contents.Networks {
		var found []Leftover
		for _, link := range n.Links.HostLinks {
			used := slices.ContainsFunc(slices.Concat(c.contents.Attachments, c.contents.Pending), func(rec *model.Attachment) bool {
				return rec.Network.HostLink(link.Name) != nil
			})
			if host := c.Store.HostLease(link.Name); host != nil && !used {
				found = append(found, Leftover{Kind: LeftHostLink, Network: n.Name, Addrs: host.Link.Addrs})
			}
		}
		// This looks again under the network's lock. No attachment has the record's key.
		c.collect(func() error {
			return detach.ReleaseHostLinks(ctx, c.Host, &model.Attachment{Network: n, Path: c.PluginDirs})
		}, found...)
	}
}
