package attach

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/conntrack"
	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/sandbox"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// teardown undoes all that rec describes, in the reverse order of ADD, and goes on
// past errors. If anything is left, the record stays pending for a later call.
// hint is a path that may lead to the namespace. It needs the attachment's lock.
func (e *Engine) teardown(ctx context.Context, rec *ledger.Record, hint string) error {
	key := rec.Key()
	// Without this note a kill from here on is not noticed, but the job still
	// gets done, which matters more.
	if rec.Result != nil && !e.Store.Recorded(key) {
		e.tolerate("cannot note the removal", e.Store.Put(ledger.Pending, rec))
	} else {
		e.tolerate("cannot note the removal", e.Store.BeginRemoval(key))
	}
	var siblings bool
	rulesErr := e.locked(ctx, func(h *host) error {
		err := h.withdraw(ctx, rec)
		siblings = err == nil && h.hasSiblings(rec)
		return err
	})
	if rulesErr != nil && e.Store.Has(ledger.Ready, key) {
		return rulesErr // its ports still lead to its address, so that must stay taken
	}
	var flows sync.WaitGroup
	defer flows.Wait()
	if scope, former := udpScope(rec.Ports.Mappings, rec.Network), rec.Addrs(); len(former) > 0 {
		flows.Go(func() { e.tolerate("cannot clear stale UDP flows", conntrack.Evict(scope, misdirected(nil, former))) })
	}

	err := errors.Join(rulesErr, e.undelegate(ctx, rec, hint))
	hung := ctx.Err() != nil
	ctx, cancel := e.afterwards(ctx)
	defer cancel()
	if err == nil {
		err = e.forget(ctx, rec, siblings)
	}
	if err != nil {
		// The address may have a new owner by the time of the retry.
		rec.Stock = rec.Stock && rulesErr != nil
		e.tolerate("cannot note what is left", e.Store.Put(ledger.Pending, rec))
		if hung {
			e.Store.Postpone(key, sweepPause)
		}
		return fmt.Errorf("%s is not fully removed; a later call or `%s gc` will finish: %w", rec, config.PluginName, err)
	}
	return nil
}

// undelegate sends DEL to the delegates, and removes the links and leases that
// they leave. It reduces rec.Steps to those that failed.
func (e *Engine) undelegate(ctx context.Context, rec *ledger.Record, hint string) error {
	path := ""
	if netns := sandbox.Reopen(rec.Sandbox, hint); netns != nil {
		defer netns.Close()
		if occupiedByOthers(rec, netns) {
			e.Log.Warn("an interface of that name is not the attachment's, and stays", "attachment", rec.Key())
		} else {
			path = netns.Path
		}
	}
	// Without a namespace the delegates free the address and leave the link.
	if path == "" {
		if err := removeLinks(rec); err != nil {
			return err
		}
	}
	prev, _ := result.Decode(rec.Result) // nil if ADD never got that far
	runner := e.runner(rec, path)
	var failed []chain.Step
	var delErr error
	for _, step := range slices.Backward(rec.Steps) {
		switch err := runner.Del(ctx, []chain.Step{step}, prev); {
		case err != nil && strings.Contains(err.Error(), "error dialing DHCP daemon"):
			e.tolerate("the DHCP lease is left to expire", err) // the daemon keeps leases in memory only
		case err != nil:
			failed, delErr = slices.Insert(failed, 0, step), errors.Join(delErr, err)
		}
	}
	rec.Steps = failed
	if err := removeLinks(rec); err != nil {
		return errors.Join(delErr, err)
	}
	ctx, cancel := e.afterwards(ctx)
	defer cancel()
	return errors.Join(delErr, e.releaseLeases(ctx, rec))
}

// occupiedByOthers reports whether one of rec's interface names has passed to a
// link that is not rec's, which a delegate's DEL would remove.
func occupiedByOthers(rec *ledger.Record, netns *sandbox.Netns) bool {
	return slices.ContainsFunc(rec.Interfaces, func(iface ledger.Interface) bool {
		have, _ := netns.Link(iface.Name)
		return have != nil && rec.Before == nil && have.Index != iface.Index
	})
}

func removeLinks(rec *ledger.Record) (err error) {
	var names []string
	for _, iface := range rec.Interfaces {
		names = append(names, iface.Name)
		// Only virtual links are ours to delete; a host-device goes back to the host.
		if link, _ := sandbox.Find(rec.Sandbox, iface.LinkID); link != nil && link.Kind != "device" {
			err = errors.Join(err, sandbox.Remove(rec.Sandbox, iface.LinkID))
		}
	}
	if rec.Before != nil {
		err = errors.Join(err, sandbox.RemoveNew(rec.Sandbox, rec.Before, names))
	}
	return err
}

// releaseLeases frees what host-local still holds for rec, whose links are gone.
func (e *Engine) releaseLeases(ctx context.Context, rec *ledger.Record) (err error) {
	for _, iface := range rec.Interfaces {
		dir, owner := iface.LeaseDir, lease.Owner{ContainerID: rec.ContainerID, IfName: iface.Name}
		if dir == "" {
			continue
		}
		var left []lease.Lease
		for _, addr := range iface.Addrs {
			if l, ok := dir.Read(addr.Addr()); ok && (l.Is(owner) || l.Owner == lease.Unknown || l.Owner == lease.Owner{}) {
				left = append(left, l)
			}
		}
		if len(iface.Addrs) == 0 {
			// The ADD never learned its address. If host-local was killed between
			// creating and filling the file, it does not even name an owner.
			holders := e.Store.Digest().Holders(rec.Network.Name)
			all, listErr := dir.List(func(addr netip.Addr) bool { return holders[addr] != "" })
			left, err = e.unclaimed(all, owner), errors.Join(err, listErr)
		}
		err = errors.Join(err, dir.Release(ctx, left...))
	}
	return err
}

// unclaimed selects owner's leases, and empty ones whose address nobody uses.
func (e *Engine) unclaimed(leases []lease.Lease, owner lease.Owner) []lease.Lease {
	census := sync.OnceValues(takeCensus)
	return slices.DeleteFunc(leases, func(l lease.Lease) bool {
		if l.Owner != (lease.Owner{}) {
			return !l.Is(owner)
		}
		c, err := census()
		return err != nil || !e.vacant(l, c)
	})
}

// forget ends a teardown: it removes what rec was the last to need, and the record.
func (e *Engine) forget(ctx context.Context, rec *ledger.Record, siblings bool) error {
	stored := e.Store.Network(rec.Network.Name)
	outdated := rec.Result != nil && (stored == nil || stored.Revision != rec.Network.Revision)
	// Stock portmap has just removed a chain that siblings on the network share.
	if outdated || siblings {
		err := e.locked(ctx, func(h *host) error {
			_, err := h.reconcile(ctx, pass{subject: rec, retired: []ledger.Network{rec.Network}})
			return err
		})
		if err != nil {
			return err
		}
	}
	if len(rec.Network.Host.HostLinks) > 0 {
		return e.releaseHostLinks(ctx, rec)
	}
	return e.Store.Delete(ledger.Pending, rec.Key())
}
