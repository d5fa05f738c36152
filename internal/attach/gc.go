package attach

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/liveness"
	"nomad-bridge-cni/internal/model"

	"github.com/containernetworking/cni/pkg/types"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/lock"
)

// GC removes the network's attachments that are not in the runtime's list. Without
// a list it removes only those that are provably dead.
func (e *Engine) GC(ctx context.Context, cfg *config.Network, call config.Call) error {
	if err := e.Store.Create(); err != nil {
		return err
	}
	e.sweep(ctx, "")
	call.IfName = "eth0" // the plan needs one; nothing is attached
	p := e.plan(ctx, cfg, call)
	if cfg.Valid == nil {
		_, err := e.collect(ctx, scope{networks: []ledger.Network{p.network}, only: cfg.Name})
		return cnierr.Incomplete.Wrap(err)
	}

	var valid []types.GCAttachment
	for _, a := range cfg.Valid {
		valid = append(valid, types.GCAttachment{ContainerID: config.SafeID(a.ContainerID), IfName: a.IfName})
		for _, l := range p.links {
			if l.IfName != "" { // the runtime does not know of these
				valid = append(valid, types.GCAttachment{ContainerID: config.SafeID(a.ContainerID), IfName: l.IfName})
			}
		}
	}
	listed := func(owner lease.Owner) bool {
		return slices.ContainsFunc(valid, func(a types.GCAttachment) bool {
			return owner.Is(lease.Owner{ContainerID: a.ContainerID, IfName: a.IfName})
		})
	}
	records, _, err := e.Store.All(ledger.Ready)
	for _, rec := range records {
		if rec.Network.Name == cfg.Name && !listed(lease.Owner{ContainerID: rec.ContainerID, IfName: rec.IfName}) {
			err = errors.Join(err, e.bury(ctx, rec))
		}
	}
	err = errors.Join(err, e.removeUnlisted(ctx, p, listed))
	_, collectErr := e.collect(ctx, scope{networks: []ledger.Network{p.network}, only: cfg.Name, keep: listed})
	return cnierr.Incomplete.Wrap(errors.Join(err, collectErr, e.forwardGC(ctx, p, valid)))
}

// removeUnlisted removes attachments that have a lease, no record and no place in
// the runtime's list, as their DEL would.
func (e *Engine) removeUnlisted(ctx context.Context, p *plan, listed func(lease.Owner) bool) (err error) {
	for _, l := range p.links {
		if l.leaseDir() == "" {
			continue
		}
		leases, listErr := l.leaseDir().List(nil)
		census, censusErr := takeCensus()
		if err = errors.Join(err, listErr, censusErr); censusErr != nil {
			continue
		}
		for _, held := range leases {
			// Dead owners are left to collect, which removes them all at once.
			if listed(held.Owner) || len(census.Holders[held.Addr]) == 0 || census.Adding(held.ContainerID) || held.IfName == "" || l.IfName != "" {
				continue
			}
			call := config.Call{Command: config.Del, ContainerID: config.SafeID(held.ContainerID), IfName: held.IfName, Path: p.call.Path}
			if key := ledger.KeyOf(call.ContainerID, call.IfName); !e.Store.Recorded(key) {
				err = errors.Join(err, e.Del(ctx, p.cfg, nil, call))
			}
		}
	}
	return err
}

// forwardGC passes GC on. Interface plugins do not relay it, so IPAM is called
// directly, except host-local, whose leases are already dealt with.
func (e *Engine) forwardGC(ctx context.Context, p *plan, valid []types.GCAttachment) error {
	ready, _, err := e.Store.All(ledger.Ready)
	pending, _, pendingErr := e.Store.All(ledger.Pending)
	if err := errors.Join(err, pendingErr); err != nil {
		return err
	}
	for _, rec := range slices.Concat(ready, pending) {
		for _, iface := range rec.Interfaces {
			a := types.GCAttachment{ContainerID: rec.ContainerID, IfName: iface.Name}
			if rec.Network.Name == p.cfg.Name && !slices.Contains(valid, a) {
				valid = append(valid, a) // attached since the runtime made its list
			}
		}
	}
	rec := p.record(model.NoSandbox, nil)
	var steps []chain.Step
	for _, step := range rec.Steps {
		l := p.link(step.IfName)
		if l == nil || l.Type != step.Type || !l.Stock() {
			steps = append(steps, step)
		} else if l.IPAM.Type != "" && l.leaseDir() == "" {
			steps = append(steps, ipamStep(step, l.IPAM.Type))
		}
	}
	for _, link := range p.network.Host.HostLinks {
		if state := e.Store.HostLink(link.Name); state != nil {
			valid = append(valid, types.GCAttachment{ContainerID: state.Owner, IfName: link.Name})
		}
	}
	return e.runner(rec, "").GC(ctx, steps, valid)
}

// Status reports whether an ADD could be served. A full pool is no failure: under
// Nomad that would block teardown, the very thing that frees addresses.
func (e *Engine) Status(ctx context.Context, cfg *config.Network, call config.Call) error {
	call.IfName = "eth0"
	p := e.plan(ctx, cfg, call)
	if err := p.findDelegates(); err != nil {
		return cnierr.Unavailable.Wrap(err)
	}
	rec := p.record(model.NoSandbox, nil)
	err := e.runner(rec, "").Status(ctx, rec.Steps)
	if reported, ok := errors.AsType[*types.Error](err); ok && reported.Code == types.ErrLimitedConnectivity {
		return err
	}
	return cnierr.Unavailable.Wrap(err)
}

// gone reports whether a recorded attachment's addresses may be freed: its own
// links are proved gone, and no link without a record has taken their place.
func (e *Engine) gone(rec *ledger.Record, census *addressCensus) bool {
	return !rec.Alive() && !slices.ContainsFunc(rec.Addrs(), func(addr netip.Addr) bool {
		return slices.ContainsFunc(census.Holders[addr], func(h liveness.User) bool { return h.Sandbox.NSID == rec.Sandbox.NSID })
	})
}

// bury tears down another attachment, unless a call is at work on it or has
// replaced it since rec was read.
func (e *Engine) bury(ctx context.Context, rec *ledger.Record) error {
	held, err := lock.Try(e.Store.AttachmentLock(rec.Key()))
	if errors.Is(err, lock.ErrHeld) {
		return nil
	}
	if err != nil {
		return err
	}
	defer held.Remove()
	if now, _, err := e.load(rec.Key()); now == nil || now.Tag != rec.Tag {
		return err
	}
	return e.teardown(ctx, rec, "")
}

// freeLeases removes dead owners' stock rules, and then their leases.
func (e *Engine) freeLeases(ctx context.Context, network string, dir lease.Dir, leases []lease.Lease) error {
	if len(leases) == 0 {
		return nil
	}
	return e.locked(ctx, func(h *host) error {
		// An owner that has come back since the census has a new lease, or is about to.
		leases = slices.DeleteFunc(leases, func(l lease.Lease) bool {
			now, _ := dir.Read(l.Addr)
			key := ledger.KeyOf(config.SafeID(l.ContainerID), l.IfName)
			return now != l || h.Store.Has(ledger.Pending, key)
		})
		var departures []model.Removal
		for _, l := range leases {
			d := model.Removal{Stock: true, Addrs: []netip.Addr{l.Addr}}
			d.Owner.Network, d.Owner.ContainerID = network, l.ContainerID
			departures = append(departures, d)
		}
		out, err := h.reconcile(ctx, pass{departures: departures, wanted: network})
		if err != nil {
			return err
		}
		if err := errors.Join(out.iptablesErr, out.nftablesErr); err != nil {
			return fmt.Errorf("remove the rules of dead containers: %w", err)
		}
		return dir.Release(ctx, leases...)
	})
}
