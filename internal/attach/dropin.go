package attach

import (
	"bytes"
	"context"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/conntrack"
	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// ErrNotOurs means that a drop-in call belongs to the real plugin.
var ErrNotOurs = errors.New("not a network that the drop-in serves")

// Step is one call to this binary under a stock plugin's name.
//
// The bridge step makes a whole attachment, and the firewall and portmap steps
// amend it. Their entries are remembered with the network, so that the next
// container's bridge step describes the same shared state.
type Step struct {
	Call     config.Call
	Input    config.Object
	Settings config.Settings
}

func (s Step) key() ledger.Key { return ledger.KeyOf(s.Call.ContainerID, s.Call.IfName) }

// settings returns the keys that a step goes by. If the file is faulty they are
// those in force: with the defaults, a CHECK or DEL would open a closed network
// or change its backend.
func (e *Engine) settings(s Step) config.Object {
	if s.Settings.Err == nil {
		return s.Settings.Keys
	}
	w, _ := e.readWorld() // whatever can be read
	keys := config.Object{}
	for _, n := range slices.Backward(w.descriptions()) {
		if n.Name != s.Input.Name() {
			continue
		}
		config.Set(keys, "backend", n.Backend)
		for _, bridge := range n.Host.Bridges {
			if have, _ := rtnl.Host.LinkNamed(bridge.Name); have != nil {
				config.Set(keys, "mtuFrom", bridge.Name)
			}
		}
		for _, segment := range n.Subnets {
			config.Set(keys, "ingress", segment.Ingress)
			config.Set(keys, "allowFrom", segment.AllowFrom)
		}
	}
	return keys
}

// Loopback serves the loopback step. Its DEL does nothing: lo goes with the
// namespace, and a failure here would hide the other steps' success.
func (e *Engine) Loopback(s Step) (*current.Result, error) {
	if s.Call.Command != config.Add && s.Call.Command != config.Check {
		return nil, nil
	}
	netns, err := openNetns(s.Call)
	if err != nil {
		return nil, err
	}
	defer netns.Close()
	if err := netns.LoopbackUp(); err != nil || s.Call.Command == config.Check {
		return nil, err
	}
	if prev, ok := s.Input.Lookup("prevResult"); ok {
		return result.Decode(prev)
	}
	addrs, err := netns.LoopbackAddrs()
	res := &current.Result{
		CNIVersion: current.ImplementedSpecVersion,
		Interfaces: []*current.Interface{{Name: "lo", Mac: "00:00:00:00:00:00", Sandbox: s.Call.Netns}},
	}
	for _, addr := range addrs {
		res.IPs = append(res.IPs, &current.IPConfig{Interface: new(0), Address: *model.IPNet(addr)})
	}
	return res, err
}

// Bridge serves the bridge step of a network whose gateway is the host.
func (e *Engine) Bridge(ctx context.Context, s Step) (*current.Result, error) {
	var entries []config.Object
	if stored := e.Store.Network(s.Input.Name()); stored != nil {
		entries = stored.Companions
	}
	entries = config.WithStep(entries, s.Input)
	cfg, err := config.Assemble(e.settings(s), entries, s.Input)
	if (err != nil || !cfg.Delegates[0].Link.Gateway) && !e.Store.Recorded(s.key()) {
		return nil, ErrNotOurs
	}
	switch command := s.Call.Command; {
	case command == config.Del:
		return nil, e.Del(ctx, cfg, err, s.Call)
	case command == config.Check:
		return nil, e.check(ctx, cfg, err, s.Call, entries)
	case err != nil:
		return nil, err
	case command == config.GC:
		return nil, e.GC(ctx, cfg, s.Call)
	case command == config.Status:
		return nil, e.Status(ctx, cfg, s.Call)
	case s.Settings.Err != nil:
		return nil, s.Settings.Err
	}
	return e.add(ctx, cfg, s.Call, entries)
}

// Amend serves the firewall and portmap steps. A failed ADD undoes the whole
// attachment, since the runtime's retry starts again from the first step.
func (e *Engine) Amend(ctx context.Context, s Step) error {
	if !e.Store.Recorded(s.key()) {
		return e.unrecorded(ctx, s)
	}
	held, err := e.lockAttachment(ctx, s.key())
	if err != nil && s.Call.Command != config.Add {
		e.tolerate("leaving the attachment to the bridge step", err)
		return nil
	} else if err != nil {
		return err
	}
	defer held.Remove()
	rec, _ := e.Store.Get(ledger.Ready, s.key())
	switch {
	case rec == nil && s.Call.Command != config.Add:
		return nil
	case rec == nil || rec.DropIn == nil:
		return ErrNotOurs // as after our own entry in a conflist
	case rec.Network.Name != s.Input.Name():
		return e.unrecorded(ctx, s) // another network has this interface name
	case s.Call.Command == config.Del:
		// Once this is noted, some later call finishes the DEL even if the runtime
		// stops short of the bridge step. An error here would make it stop.
		err := e.Store.BeginRemoval(s.key())
		if err == nil {
			err = e.locked(ctx, func(h *host) error { return h.withdraw(ctx, rec) })
		}
		e.tolerate("leaving the rules to the bridge step", err)
		return nil
	case s.Call.Command == config.Check:
		// This step is news if the attachment was just taken over, or if the runtime
		// stopped its ADD between two calls.
		if rec.Stock || len(rec.Ports.Mappings) == 0 {
			e.tolerate("cannot take over the attachment", e.amend(ctx, rec, s))
		}
		return nil
	}
	if err = e.amend(ctx, rec, s); err != nil {
		ctx, cancel := e.afterwards(ctx)
		defer cancel()
		err = errors.Join(err, e.teardown(ctx, rec, s.Call.Netns))
	}
	return err
}

// unrecorded serves a firewall or portmap step that has no attachment to amend.
// If the network remembers the entry, the bridge step checks and removes its work.
func (e *Engine) unrecorded(ctx context.Context, s Step) error {
	same := func(entry config.Object) bool { return entry.Type() == s.Input.Type() }
	if n := e.Store.Network(s.Input.Name()); n == nil || !n.DropIn || !slices.ContainsFunc(n.Companions, same) {
		return ErrNotOurs
	}
	if s.Call.Command != config.Add {
		return nil
	}
	// The conflist no longer leads through our bridge step, so the real plugin
	// must get the DELs as well.
	e.tolerate("cannot forget the entry", e.locked(ctx, func(h *host) error {
		n := h.Store.Network(s.Input.Name())
		if n == nil {
			return nil
		}
		n.Companions = slices.DeleteFunc(n.Companions, same)
		return h.Store.PutNetwork(*n)
	}))
	return ErrNotOurs
}

func (e *Engine) amend(ctx context.Context, rec *ledger.Record, s Step) error {
	entries, adding := config.WithStep(rec.DropIn, s.Input), s.Call.Command == config.Add
	if adding && s.Settings.Err != nil {
		return s.Settings.Err
	}
	cfg, err := config.Assemble(e.settings(s), entries, s.Input)
	if err != nil {
		return err
	}
	cfg.Backend = rec.Network.Backend // the bridge step has decided
	p := e.plan(ctx, cfg, s.Call)
	p.only = s.Input.Type()
	if p.only != config.TypePortmap || (!adding && len(p.request.Mappings) == 0) {
		p.request.Mappings = rec.Ports.Mappings
	}
	steps := p.steps(nil)
	known := bytes.Equal(config.Marshal(entries), config.Marshal(rec.DropIn)) && slices.Equal(p.request.Mappings, rec.Ports.Mappings)
	if p.fault != nil || (known && (!adding || (p.only == config.TypeFirewall && len(steps) == 0))) {
		return p.fault
	}
	netns, err := openNetns(s.Call)
	if err != nil {
		return err
	}
	defer netns.Close()
	res, err := result.Decode(rec.Result)
	if err != nil {
		return err
	}

	before := *rec
	rec.DropIn, rec.Stock = entries, rec.Stock || p.stockFirewall
	rec.Steps = append(slices.DeleteFunc(slices.Clone(rec.Steps), func(s chain.Step) bool { return s.Type == p.only }), steps...)
	if err := e.describePolicy(p, rec, netns, res); err != nil {
		return err
	}
	watch := conntrack.StartWatch(udpScope(rec.Ports.Mappings, rec.Network))
	defer watch.Close()
	if adding && len(steps) > 0 {
		if err := e.runAmendment(ctx, p, rec, steps, res); err != nil {
			return err
		}
	}
	var forwards firewall.Forwards
	err = e.locked(ctx, func(h *host) (err error) {
		if err = h.prepare(ctx, p.network, rec.Key()); err == nil && adding && len(steps) == 0 {
			err = h.admit(ctx, p, rec)
		}
		if adding {
			rec.Order = now()
		}
		if err == nil {
			forwards, err = h.publish(ctx, rec, &before)
		}
		return err
	})
	if err != nil || !adding {
		return err
	}
	e.tolerate("cannot clear stale UDP flows", watch.Evict(misdirected(forwards, nil)))
	return errors.Join(context.Cause(ctx), e.Store.Delete(ledger.Pending, rec.Key()))
}

// runAmendment calls the real plugin, with the attachment pending meanwhile.
func (e *Engine) runAmendment(ctx context.Context, p *plan, rec *ledger.Record, steps []chain.Step, res *current.Result) error {
	intent := *rec
	intent.Order = 0
	err := e.locked(ctx, func(h *host) error {
		if err := errors.Join(h.prepare(ctx, p.network, rec.Key()), h.admit(ctx, p, rec)); err != nil {
			return err
		}
		return h.Store.Put(ledger.Pending, &intent)
	})
	if err == nil {
		_, err = e.runner(rec, p.call.Netns).Add(ctx, steps, res)
	}
	if err != nil {
		rec.Steps = rec.Steps[:len(rec.Steps)-len(steps)] // never run, or already undone
	}
	return err
}
