package attach

import (
	"context"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/sandbox"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// Check repairs the host side of every attachment, and fails only if this
// container's own interface or address is wrong: Nomad answers a failure by
// destroying the network of a running allocation. cfg is as for Del.
func (e *Engine) Check(ctx context.Context, cfg *config.Network, cfgErr error, call config.Call) error {
	return e.check(ctx, cfg, cfgErr, call, nil)
}

func (e *Engine) check(ctx context.Context, cfg *config.Network, cfgErr error, call config.Call, dropIn []config.Object) error {
	netns, err := openNetns(call)
	if err != nil {
		return err
	}
	defer netns.Close()
	key := ledger.KeyOf(call.ContainerID, call.IfName)
	held, lockErr := e.lockAttachment(ctx, key)
	if lockErr == nil {
		defer held.Remove()
		// If CHECK passed it, the runtime would start a container that the next
		// call undoes.
		if rec, unfinished, _ := e.load(key); rec != nil && unfinished {
			return errors.Join(cnierr.ContainerBroken.Errorf("an ADD or DEL of %s was left unfinished; send ADD again", rec),
				e.teardown(ctx, rec, call.Netns))
		}
	}

	rec, damage := e.Store.Get(ledger.Ready, key)
	e.tolerate("rebuilding the record", damage)
	var p *plan
	switch {
	case rec == nil:
		if err = cfgErr; cfg != nil {
			p = e.plan(ctx, cfg, call)
			rec, err = e.adopt(p, netns, damage != nil, dropIn)
		}
		// The conflist may be faulty, or describe more than the container was given.
		if err != nil && looksAttached(netns, call.IfName) && (cfg == nil || len(p.names()) > 1) {
			e.tolerate("cannot take over the attachment", err)
			return nil
		}
		if err != nil {
			return err
		}
	case !rec.Sandbox.Is(netns.Sandbox):
		return cnierr.ContainerBroken.Errorf("%s is not the network namespace that %s was attached in", call.Netns, rec)
	}
	if err := Verify(rec); err != nil {
		return err
	}
	if lockErr != nil {
		e.tolerate("the host side is not checked", lockErr)
		return nil
	}
	e.sweep(ctx, key)
	if p != nil {
		e.tolerate("cannot take over the attachment", e.enrol(ctx, p, rec, netns))
	}
	e.tolerate("cannot repair the host side", e.locked(ctx, func(h *host) error {
		out, err := h.reconcile(ctx, pass{thorough: true})
		if err != nil {
			return err
		}
		return errors.Join(out.errFor(rec.Network), h.restoreLeases(ctx, rec), h.mendLeases(ctx, rec.Network))
	}))
	e.checkDelegates(ctx, rec, call.Netns)
	return nil
}

// looksAttached is all that can be checked with neither a record nor a conflist.
func looksAttached(netns *sandbox.Netns, ifName string) bool {
	link, _ := netns.Link(ifName)
	if link == nil || !link.Up {
		return false
	}
	addrs, _ := sandbox.Addrs(netns.Sandbox, link)
	return len(addrs) > 0
}

// Verify checks the container's own side.
func Verify(rec *ledger.Record) error {
	for _, iface := range rec.Interfaces {
		if iface.Index == 0 {
			continue // a delegate reported it without making it
		}
		link, err := sandbox.Find(rec.Sandbox, iface.LinkID)
		switch {
		case err != nil:
			return err
		case link == nil || link.Name != iface.Name:
			return cnierr.ContainerBroken.Errorf("%s has lost its interface %s", rec, iface.Name)
		case !link.Up && !iface.Dormant:
			return cnierr.ContainerBroken.Errorf("interface %s of %s is down", iface.Name, rec)
		}
		have, err := sandbox.Addrs(rec.Sandbox, link)
		if err != nil {
			return err
		}
		for _, addr := range iface.Addrs {
			if !containsAddr(have, addr.Addr()) {
				return cnierr.ContainerBroken.Errorf("interface %s of %s has lost its address %s", iface.Name, rec, addr)
			}
		}
	}
	return nil
}

// adopt describes a running attachment that has no record. It counts as older
// than any other, and so takes no port from one.
func (e *Engine) adopt(p *plan, netns *sandbox.Netns, ours bool, dropIn []config.Object) (*ledger.Record, error) {
	rec, err := e.infer(p, netns, ours)
	if err != nil {
		return nil, err
	}
	rec.DropIn = dropIn
	for _, iface := range rec.Interfaces {
		if iface.Index == 0 || !rec.Sandbox.Is(netns.Sandbox) {
			return nil, cnierr.ContainerBroken.Errorf("%s has no interface %s of this network", rec, iface.Name)
		}
	}
	res, err := prevResult(p.cfg)
	if res == nil && err == nil {
		res, err = result.Decode(rec.Result)
	}
	if err != nil {
		return nil, err
	}
	err = e.describe(p, rec, netns, result.Merge(nil, res, p.call.IfName, p.call.Netns))
	return rec, cnierr.ContainerBroken.Wrap(err)
}

// enrol stores an adopted record. It is never pending, since a kill would then
// have the running container undone.
func (e *Engine) enrol(ctx context.Context, p *plan, rec *ledger.Record, netns *sandbox.Netns) error {
	if len(rec.Network.Host.HostLinks) > 0 {
		// The link turns route_localnet on, so the guard must be there first.
		if err := e.locked(ctx, func(h *host) error { return h.prepare(ctx, p.network, rec.Key()) }); err != nil {
			return err
		}
		if err := errors.Join(e.restoreLeases(ctx, rec), e.acquireHostLinks(ctx, p, rec)); err != nil {
			return err
		}
	}
	for _, iface := range rec.Interfaces {
		if iface.HostLink != "" {
			e.tolerate("the container cannot reach the host", routeToHost(netns, rec, iface))
		}
	}
	return e.locked(ctx, func(h *host) error {
		_, err := h.publish(ctx, rec, nil)
		return err
	})
}

// checkDelegates passes CHECK on to the plugins whose work we do not know. Their
// complaints are warnings, since the container's interface is in order.
func (e *Engine) checkDelegates(ctx context.Context, rec *ledger.Record, netns string) {
	known := []string{config.TypeBridge, config.TypeMacvlan, config.TypeIPvlan, config.TypePTP, config.TypePortmap}
	steps := slices.DeleteFunc(slices.Clone(rec.Steps), func(s chain.Step) bool { return slices.Contains(known, s.Type) })
	res, _ := result.Decode(rec.Result)
	if err := e.runner(rec, netns).Check(ctx, steps, res); err != nil {
		e.warn(rec, "%s", cnierr.Message(err))
		e.tolerate("cannot store a warning", e.locked(ctx, func(h *host) error {
			if !h.Store.Has(ledger.Ready, rec.Key()) {
				return nil
			}
			return h.Store.Put(ledger.Ready, rec)
		}))
	}
}
