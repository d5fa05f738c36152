package attach

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/firewall/iptables"
	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/lock"
)

// The kinds of leftover that only Collect looks for.
const (
	// LeftLock is the file of a lock whose holder was killed. It does no harm.
	LeftLock LeftoverKind = "lock"
	// LeftHostLink is a host-side link that a damaged record kept in place.
	LeftHostLink LeftoverKind = "host-link"
)

// Collect removes all that provably dead owners left, and returns it. It searches
// the lease directories of every recorded network, and of others. With dryRun it
// changes nothing. It goes on past errors.
func (e *Engine) Collect(ctx context.Context, others []ledger.Network, dryRun bool) (found []Leftover, err error) {
	if !dryRun {
		if err := e.Store.Create(); err != nil {
			return nil, err
		}
	}
	w, err := e.readWorld()
	if err != nil {
		return nil, err
	}
	s := scope{networks: slices.Concat(w.descriptions(), others), dryRun: dryRun}
	for _, rec := range slices.Concat(w.dead, w.pending) {
		s.networks = append(s.networks, rec.Network)
	}
	locks := e.collectLocks(w, dryRun)
	unfinished := e.unfinished(w)
	if !dryRun {
		unfinished, err = e.finishAll(ctx)
	}
	for _, rec := range unfinished {
		found = append(found, Leftover{LeftUnfinished, rec.Network.Name, rec.ContainerID, rec.Addrs()})
	}
	damaged, damagedErr := e.collectDamaged(ctx, s, w)
	owned, ownedErr := e.collect(ctx, s)
	found = slices.Concat(found, damaged, owned)
	nameless, namelessErr := e.collectForwardRules(ctx, s, found)
	links, linksErr := e.collectHostLinks(ctx, w, damaged, dryRun)
	found = slices.Concat(found, nameless, links, locks)
	slices.SortStableFunc(found, func(a, b Leftover) int {
		return cmp.Or(cmp.Compare(a.Network, b.Network), cmp.Compare(a.ContainerID, b.ContainerID))
	})
	// Rules that there was no time to list look like none.
	return found, errors.Join(err, damagedErr, ownedErr, namelessErr, linksErr, context.Cause(ctx))
}

func (e *Engine) collectLocks(w *world, dryRun bool) (found []Leftover) {
	dir := filepath.Dir(e.Store.NetworkLock("any"))
	entries, _ := os.ReadDir(dir) // none before the first call
	for _, entry := range entries {
		key, path := ledger.Key(entry.Name()), filepath.Join(dir, entry.Name())
		// An unfinished call's lock goes with the rest of it.
		if taken(path) || slices.ContainsFunc(w.pending, func(rec *ledger.Record) bool { return rec.Key() == key }) {
			continue
		}
		if !dryRun {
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

// collectDamaged removes records that cannot be read. Such a record names no
// namespace, so its owner is proved gone only if every container's link of that
// name is known to be someone else's.
func (e *Engine) collectDamaged(ctx context.Context, s scope, w *world) (found []Leftover, err error) {
	_, pending, err := e.Store.All(ledger.Pending)
	for _, key := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(w.damaged, pending)))) {
		census, censusErr := w.census()
		if censusErr != nil {
			return found, errors.Join(err, censusErr)
		}
		id, ifName := key.Split()
		owner := lease.Owner{ContainerID: id, IfName: ifName}
		if !e.abandoned(lease.Lease{Owner: owner}, census) || s.mayHold(owner, w, census) || taken(e.Store.AttachmentLock(key)) {
			continue
		}
		found = append(found, Leftover{Kind: LeftDamaged, ContainerID: id})
		if !s.dryRun {
			err = errors.Join(err, e.discard(ctx, key))
		}
	}
	return found, err
}

// mayHold reports whether some running container could be owner.
func (s scope) mayHold(owner lease.Owner, w *world, census *addressCensus) bool {
	for addr, holders := range census.Holders {
		held, leased := s.leaseOf(addr)
		if leased && held.ContainerID != "" && held.Owner != lease.Unknown && held.ContainerID != owner.ContainerID && len(holders) == 1 {
			continue
		}
		for _, holder := range holders {
			recorded := slices.ContainsFunc(w.live, func(rec *ledger.Record) bool {
				return rec.Sandbox.NSID == holder.Sandbox.NSID && slices.Contains(rec.Addrs(), addr)
			})
			if !recorded && (held.ContainerID == owner.ContainerID || (holder.Link.Name == owner.IfName && holder.Container)) {
				return true
			}
		}
	}
	return false
}

func (s scope) leaseOf(addr netip.Addr) (lease.Lease, bool) {
	asked := map[lease.Dir]bool{"": true}
	for _, n := range s.networks {
		for _, pool := range n.Pools {
			if asked[lease.Dir(pool.Dir)] {
				continue
			}
			asked[lease.Dir(pool.Dir)] = true
			if held, leased := lease.Dir(pool.Dir).Read(addr); leased {
				return held, true
			}
		}
	}
	return lease.Lease{}, false
}

// discard deletes an attachment's records if they are still damaged.
func (e *Engine) discard(ctx context.Context, key ledger.Key) error {
	held, err := lock.Try(e.Store.AttachmentLock(key))
	if err != nil {
		return err
	}
	defer held.Remove()
	return e.locked(ctx, func(h *host) error {
		err := h.Store.DeleteDigest()
		for _, shelf := range []ledger.Shelf{ledger.Ready, ledger.Pending} {
			if _, damage := h.Store.Get(shelf, key); damage != nil && err == nil {
				err = h.Store.Delete(shelf, key)
			}
		}
		_, reconcileErr := h.reconcile(ctx, pass{})
		return errors.Join(err, reconcileErr)
	})
}

// collectHostLinks removes the host-side links that no record uses. DEL leaves
// them while any record is damaged, since that one might.
func (e *Engine) collectHostLinks(ctx context.Context, w *world, discarded []Leftover, dryRun bool) (found []Leftover, err error) {
	if slices.ContainsFunc(w.damaged, func(key ledger.Key) bool {
		id, _ := key.Split()
		return !slices.ContainsFunc(discarded, func(l Leftover) bool { return l.ContainerID == id })
	}) {
		return nil, nil
	}
	for _, n := range w.networks {
		unused := slices.DeleteFunc(slices.Clone(n.Host.HostLinks), func(link model.HostLink) bool {
			return e.Store.HostLink(link.Name) == nil || slices.ContainsFunc(slices.Concat(w.live, w.dead, w.pending),
				func(rec *ledger.Record) bool { return hostLinkOf(rec, link.Name).Name != "" })
		})
		for _, link := range unused {
			found = append(found, Leftover{Kind: LeftHostLink, Network: n.Name, Addrs: link.Addrs})
		}
		if n.Host.HostLinks = unused; len(unused) > 0 && !dryRun {
			// This looks again under the locks. No attachment has the record's key.
			err = errors.Join(err, e.releaseHostLinks(ctx, &ledger.Record{Network: n, Path: config.PluginPath(e.getenv)}))
		}
	}
	return found, err
}

func (e *Engine) getenv(name string) string {
	for _, variable := range e.Env {
		if value, ok := strings.CutPrefix(variable, name+"="); ok {
			return value
		}
	}
	return ""
}

// collectForwardRules removes what the stock firewall plugin leaves after a DEL
// without prevResult: accepts that name an address and no owner.
func (e *Engine) collectForwardRules(ctx context.Context, s scope, known []Leftover) (found []Leftover, err error) {
	var addrs []netip.Addr
	for _, family := range model.Families {
		listing, _, _ := iptables.List(ctx, family) // without iptables there are no such rules
		addrs = append(addrs, listing.StockForwarded()...)
	}
	claimed := func(addr netip.Addr) bool {
		_, leased := s.leaseOf(addr)
		return leased || slices.ContainsFunc(known, func(l Leftover) bool { return slices.Contains(l.Addrs, addr) })
	}
	if addrs = slices.DeleteFunc(addrs, claimed); len(addrs) == 0 {
		return nil, nil
	}
	census, err := takeCensus()
	if err != nil {
		return nil, err
	}
	addrs = slices.DeleteFunc(addrs, func(addr netip.Addr) bool { return len(census.Holders[addr]) > 0 })
	for _, addr := range addrs {
		found = append(found, Leftover{Kind: LeftRules, Addrs: []netip.Addr{addr}})
	}
	if s.dryRun || len(addrs) == 0 {
		return found, nil
	}
	return found, e.locked(ctx, func(h *host) error {
		out, err := h.reconcile(ctx, pass{departures: []model.Removal{{Stock: true, Addrs: slices.DeleteFunc(addrs, claimed)}}})
		if err != nil {
			return err
		}
		return out.iptablesErr
	})
}
