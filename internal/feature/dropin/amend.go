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

// afterBridge serves the firewall and portmap steps. A failed ADD undoes the whole
// attachment, since the runtime's retry starts again from the first step.
func (s Step) afterBridge(ctx context.Context, h *reconcile.Host) error {
	adding := s.Call.Command == config.Add
	if adding && !s.Input.Has("prevResult") {
		return attach.ErrNotOurs // the real plugin has the words for that
	}
	if !h.Store.Recorded(s.key()) {
		return s.unrecorded(ctx, h)
	}
	unlock, err := h.Lock(ctx, s.key())
	if err != nil && !adding {
		h.Tolerate("leaving the attachment to the bridge step", err)
		return nil
	} else if err != nil {
		return err
	}
	defer unlock()
	switch rec, _ := h.Store.Get(ledger.Ready, s.key()); {
	case rec == nil && !adding:
	case rec == nil || rec.Note == nil:
		return attach.ErrNotOurs // as after our own entry in a conflist
	case rec.Network.Name != s.Input.Name():
		return s.unrecorded(ctx, h) // another network has this interface name
	case adding:
		if err := s.add(ctx, h, rec); err != nil {
			return detach.RollBack(ctx, h, rec, s.Call.Netns, blameSettings(h, err))
		}
	case s.Call.Command == config.Del:
		// Some later call finishes the DEL even if the runtime stops short of the
		// bridge step. An error here would make it stop.
		rec.Tag = ""
		h.Tolerate("leaving the rules to the bridge step", detach.Withdraw(ctx, h, rec))
	case rec.StockRules || len(rec.Ports.Mappings) == 0:
		// This CHECK is news if the attachment was just taken over, or if the runtime
		// stopped its ADD between two calls.
		h.Tolerate("cannot take over the attachment", s.check(ctx, h, rec))
	}
	return nil
}

// unrecorded serves a step that has no attachment to add to. If the network remembers
// the entry, the bridge step checks and removes its work.
func (s Step) unrecorded(ctx context.Context, h *reconcile.Host) error {
	n := h.Store.Network(s.Input.Name())
	if n == nil {
		return attach.ErrNotOurs
	}
	remembered := entriesIn(n.Note)
	others := remembered.without(s.Input.Type())
	if len(others) == len(remembered) {
		return attach.ErrNotOurs
	}
	if s.Call.Command != config.Add {
		return nil
	}
	// The conflist no longer leads through our bridge step, so the real plugin must
	// get the DELs as well.
	n.Note = config.Marshal(others)
	_, err := h.Update(ctx, reconcile.PutNetwork{Network: *n})
	h.Tolerate("cannot forget the entry", err)
	return attach.ErrNotOurs
}

// plan returns the plan for rec with this step's entry. known says that the record
// has that entry and its ports already.
func (s Step) plan(ctx context.Context, h *reconcile.Host, rec *model.Attachment) (p *plan.Plan, known bool, err error) {
	cfg, err := entriesIn(rec.Note).with(s.Input).assemble(h.Features.Schema(), s.keys(h), s.Input)
	if err != nil {
		return nil, false, err
	}
	cfg.Backend = rec.Network.Backend // the bridge step has decided
	runOnly(cfg, s.Input.Type())
	p = h.Plan(ctx, cfg, s.Call)
	if s.Input.Type() != config.TypePortmap || (s.Call.Command == config.Check && len(p.Request.Mappings) == 0) {
		p.Request.Mappings = rec.Ports.Mappings
	}
	return p, bytes.Equal(cfg.AttachmentNote, rec.Note) && slices.Equal(p.Request.Mappings, rec.Ports.Mappings), p.Fault
}

// describe makes rec say what this step adds to it.
func (s Step) describe(p *plan.Plan, rec *model.Attachment, netns *sandbox.Netns) (*current.Result, error) {
	res, err := result.Decode(rec.Result)
	if err != nil {
		return nil, err
	}
	others := slices.DeleteFunc(slices.Clone(rec.Steps), func(step chain.Step) bool { return step.Type == s.Input.Type() })
	rec.Steps = slices.Concat(others, p.Steps(nil))
	return res, p.Describe(rec, netns, res)
}

func (s Step) check(ctx context.Context, h *reconcile.Host, rec *model.Attachment) error {
	p, known, err := s.plan(ctx, h, rec)
	if known || err != nil {
		return err
	}
	netns, err := sandbox.OfCall(s.Call.Netns)
	if err != nil {
		return err
	}
	defer netns.Close()
	p.Spared, _ = attach.SortListeners(h, p) // it runs already, so no port is refused
	if _, err := s.describe(p, rec, netns); err != nil {
		return err
	}
	_, err = h.Update(ctx, reconcile.PutRecord{Record: rec}, reconcile.PutNetwork{Network: p.Network})
	return err
}

func (s Step) add(ctx context.Context, h *reconcile.Host, rec *model.Attachment) error {
	if s.Settings.Err != nil {
		return s.Settings.Err
	}
	p, known, err := s.plan(ctx, h, rec)
	if err != nil {
		return err
	}
	if err := attach.CheckHostPorts(h, p, rec); err != nil {
		return err
	}
	steps, ports := p.Steps(nil), s.Input.Type() == config.TypePortmap
	if known && !ports && len(steps) == 0 {
		return s.deliverPrev()
	}
	watch := flows.StartWatch(p.Request.Mappings, rec.Network, h.Backlog())
	defer watch.Close()
	deliver := func(*current.Result) error { return s.deliverPrev() }
	if ports && len(rec.Ports.Mappings) > 0 {
		return attach.Repeat(ctx, h, p, rec, watch, deliver)
	}

	netns, err := sandbox.OfCall(s.Call.Netns)
	if err != nil {
		return err
	}
	defer netns.Close()
	res, err := s.describe(p, rec, netns)
	if err != nil {
		return err
	}
	if len(steps) > 0 || p.Stored == nil || p.Stored.Revision() != p.Network.Revision() {
		if _, err = attach.Prepare(ctx, h, p, rec); err == nil {
			_, err = h.Plugins.Runner(rec, s.Call.Netns).Add(ctx, steps, res)
		}
	}
	if err != nil {
		rec.Steps = rec.Steps[:len(rec.Steps)-len(steps)] // never run, or already undone
		return err
	}
	return attach.Publish(ctx, h, p, rec, watch, deliver)
}
