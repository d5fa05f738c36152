package dropin

import (
	"bytes"
	"context"
	"slices"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/core/attach"
	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// afterBridge serves the firewall and portmap steps, which work on the bridge step's attachment.
// Only their ADD can fail. An error from their DEL would keep the runtime from going on to the
// bridge step, and their CHECK leaves the verdict to that step.
func (s step) afterBridge(ctx context.Context, h *reconcile.Host) error {
	adding := s.call.Command == config.Add
	if adding && !s.input.Has("prevResult") {
		return attach.ErrNotOurs // The stock plugin refuses that, in its own words.
	}
	if !h.Store.Recorded(s.key()) {
		return s.unrecorded(ctx, h)
	}
	unlock, err := h.Lock(ctx, s.key())
	if err != nil {
		if adding {
			return err
		}
		h.Tolerate("leaving the attachment to the bridge step", err)
		return nil
	}
	defer unlock()

	rec, _ := h.Store.Get(ledger.Ready, s.key())
	switch {
	case rec == nil && !adding:
		return nil // The attachment is unfinished or being removed, and the bridge step sees to that.
	case rec == nil || !madeByDropIn(rec):
		return attach.ErrNotOurs // For example, a conflist has this plugin after our own entry.
	case rec.Network.Name != s.input.Name():
		return s.unrecorded(ctx, h) // The record is that of another network with this interface name.
	}
	return s.recorded(ctx, h, rec)
}

// recorded serves a step whose attachment the bridge step has made. It needs the attachment's lock.
func (s step) recorded(ctx context.Context, h *reconcile.Host, rec *model.Attachment) error {
	// An attachment may lack this step's share if it was just taken over from the stock plugins, or
	// if the runtime stopped its ADD between two calls.
	mayBeIncomplete := rec.StockRules || len(rec.Ports.Mappings) == 0
	switch {
	case s.call.Command == config.Add:
		// A failure undoes the whole attachment, since the runtime's retry starts from the first step.
		if err := s.add(ctx, h, rec); err != nil {
			return detach.RollBack(ctx, h, rec, s.call.Netns, blameSettings(h, err))
		}
	case s.call.Command == config.Del:
		// Once it is withdrawn, some later call finishes the DEL even if the runtime stops short of the bridge step.
		rec.Tag = "" // No delegate of it is running.
		err := detach.Withdraw(ctx, h, rec)
		h.Tolerate("leaving the rules to the bridge step", err)
	case mayBeIncomplete:
		err := s.complete(ctx, h, rec)
		h.Tolerate("cannot take over the attachment", err)
	}
	return nil
}

// unrecorded serves a step that has no attachment to add to. If the network remembers the step's
// entry, then the bridge step checks and removes its work, and there is nothing to do here.
func (s step) unrecorded(ctx context.Context, h *reconcile.Host) error {
	n := h.Store.Network(s.input.Name())
	if n == nil {
		return attach.ErrNotOurs
	}
	remembered := entriesIn(n.Note)
	if !remembered.has(s.input.Type()) {
		return attach.ErrNotOurs
	}
	if s.call.Command != config.Add {
		return nil
	}
	// The conflist no longer leads through our bridge step. The network forgets the entry, so that
	// the stock plugin gets the DELs as well as this ADD.
	n.Note = config.Marshal(remembered.without(s.input.Type()))
	_, err := h.Update(ctx, reconcile.PutNetwork{Network: *n})
	h.Tolerate("cannot forget the entry", err)
	return attach.ErrNotOurs
}

// plan returns the plan for rec with this step's entry. inRecord says that the record has that
// entry and its ports already.
func (s step) plan(ctx context.Context, h *reconcile.Host, rec *model.Attachment) (p *plan.Plan, inRecord bool, err error) {
	cfg, err := s.configure(h, entriesIn(rec.Note))
	if err != nil {
		return nil, false, err
	}
	cfg.Backend = rec.Network.Backend // The bridge step has chosen it.
	runOnly(cfg, s.input.Type())
	p = h.Plan(ctx, cfg, s.call)

	// Only portmap is told the ports, and a runtime may leave them out of its CHECK.
	checkWithoutPorts := s.call.Command == config.Check && len(p.Request.Mappings) == 0
	if s.input.Type() != config.TypePortmap || checkWithoutPorts {
		p.Request.Mappings = rec.Ports.Mappings
	}
	inRecord = bytes.Equal(cfg.AttachmentNote, rec.Note) && slices.Equal(p.Request.Mappings, rec.Ports.Mappings)
	return p, inRecord, p.Fault
}

// describe writes this step's share into rec, and returns the attachment's result.
func (s step) describe(p *plan.Plan, rec *model.Attachment, netns *sandbox.Netns) (*current.Result, error) {
	res, err := result.Decode(rec.Result)
	if err != nil {
		return nil, err
	}
	others := slices.DeleteFunc(slices.Clone(rec.Steps), func(delegate chain.Step) bool { return delegate.Type == s.input.Type() })
	rec.Steps = slices.Concat(others, p.Steps(nil))
	return res, p.Describe(rec, netns, res)
}

// complete adds this step's share to the record of a running container, if the record lacks it.
func (s step) complete(ctx context.Context, h *reconcile.Host, rec *model.Attachment) error {
	p, inRecord, err := s.plan(ctx, h, rec)
	if inRecord || err != nil {
		return err
	}
	netns, err := sandbox.OfCall(s.call.Netns)
	if err != nil {
		return err
	}
	defer netns.Close()
	p.Spared, _ = attach.SortListeners(h, p) // The container runs already, so no port is refused.
	if _, err := s.describe(p, rec, netns); err != nil {
		return err
	}
	_, err = h.Update(ctx, reconcile.PutRecord{Record: rec}, reconcile.PutNetwork{Network: p.Network})
	return err
}

func (s step) add(ctx context.Context, h *reconcile.Host, rec *model.Attachment) error {
	if s.settings.err != nil {
		return s.settings.err
	}
	p, inRecord, err := s.plan(ctx, h, rec)
	if err != nil {
		return err
	}
	if err := attach.CheckHostPorts(h, p, rec); err != nil {
		return err
	}
	// A delegate is needed only for an entry that asks for what the stock plugin alone can do.
	delegates := p.Steps(nil)
	isPortmap := s.input.Type() == config.TypePortmap
	doneByBridgeStep := inRecord && !isPortmap && len(delegates) == 0
	if doneByBridgeStep {
		return s.deliverPrev()
	}

	watch := flows.StartWatch(p.Request.Mappings, rec.Network, h.Backlog())
	defer watch.Close()
	deliver := func(*current.Result) error { return s.deliverPrev() }
	if isPortmap && len(rec.Ports.Mappings) > 0 {
		return attach.Repeat(ctx, h, p, rec, watch, deliver)
	}

	netns, err := sandbox.OfCall(s.call.Netns)
	if err != nil {
		return err
	}
	defer netns.Close()
	res, err := s.describe(p, rec, netns)
	if err != nil {
		return err
	}
	if err := s.prepare(ctx, h, p, rec, delegates, res); err != nil {
		// The delegates never ran, or have been undone already, so the rollback must not call them.
		rec.Steps = rec.Steps[:len(rec.Steps)-len(delegates)]
		return err
	}
	return attach.Publish(ctx, h, p, rec, watch, deliver)
}

// prepare stores the network and runs the step's delegates. Most calls need neither, and are
// spared the transaction.
func (s step) prepare(
	ctx context.Context, h *reconcile.Host, p *plan.Plan, rec *model.Attachment, delegates []chain.Step, prev *current.Result,
) error {
	if len(delegates) == 0 && networkIsStored(p) {
		return nil
	}
	if _, err := attach.Prepare(ctx, h, p, rec); err != nil {
		return err
	}
	_, err := h.Plugins.Runner(rec, s.call.Netns).Add(ctx, delegates, prev)
	return err
}

// networkIsStored reports whether the ledger has the plan's network just as it is planned.
func networkIsStored(p *plan.Plan) bool {
	return p.Stored != nil && p.Stored.Revision() == p.Network.Revision()
}
