package attach

import (
	"context"
	"errors"
	"slices"
	"time"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/lock"
)

const (
	// sweepTime bounds what a call spends on other attachments' unfinished work.
	sweepTime = 3 * time.Second
	// sweepPause is the rest after such work has failed.
	sweepPause = 30 * time.Second
)

// Del removes an attachment. cfg is nil if it is unusable, for the reason cfgErr;
// it matters only if there is no record.
func (e *Engine) Del(ctx context.Context, cfg *config.Network, cfgErr error, call config.Call) error {
	key := ledger.KeyOf(call.ContainerID, call.IfName)
	held, err := e.lockAttachment(ctx, key)
	switch {
	case errors.Is(err, lock.ErrHeld):
		return err
	case err != nil:
		e.tolerate("going on without the attachment's lock", err) // /run is full
	default:
		defer held.Remove()
	}

	rec, _, damage := e.load(key)
	if rec != nil && cfg != nil && slices.Contains(rec.Refused, cfg.Name) && rec.Alive() {
		return nil
	}
	if rec == nil {
		e.tolerate("removing the attachment by its conflist", damage)
		if rec, err = e.inferForDel(ctx, cfg, cfgErr, call, damage != nil); rec == nil {
			return err
		}
	}
	if !slices.Equal(rec.Path, call.Path) {
		rec.Path = slices.Concat(call.Path, slices.DeleteFunc(rec.Path, func(dir string) bool { return slices.Contains(call.Path, dir) }))
	}
	err = e.teardown(ctx, rec, call.Netns)
	if err == nil && cfg != nil {
		e.tolerate("cannot change the backend", e.supersede(ctx, cfg, call))
	}
	e.sweep(ctx, key)
	return cnierr.Incomplete.Wrap(err)
}

// load returns an attachment's record, or nil. unfinished means that a call on it
// died or failed. The error is for a record that is damaged.
func (e *Engine) load(key ledger.Key) (rec *ledger.Record, unfinished bool, err error) {
	unfinished = e.Store.Has(ledger.Pending, key)
	rec, err = e.Store.Get(ledger.Ready, key)
	// The pending record is the later one, unless it is the mere intent of an ADD.
	if pending, pendingErr := e.Store.Get(ledger.Pending, key); pending != nil && (rec == nil || pending.Result != nil) {
		rec, err = pending, nil
	} else if rec == nil && err == nil {
		err = pendingErr
	}
	if rec != nil && unfinished {
		e.tolerate("cannot end the delegates of a killed call", chain.Reap(rec.Tag))
	}
	return rec, unfinished, err
}

// sweep undoes other attachments whose ADD or DEL died or failed.
func (e *Engine) sweep(ctx context.Context, self ledger.Key) {
	keys, err := e.Store.Keys(ledger.Pending)
	e.tolerate("cannot look for unfinished calls", err)
	ctx, cancel := context.WithTimeout(ctx, sweepTime)
	defer cancel()
	for _, key := range keys {
		if key != self && ctx.Err() == nil && !e.Store.Postponed(key) {
			if _, err := e.finish(ctx, key); err != nil {
				e.tolerate("cannot finish an earlier call", err)
				e.Store.Postpone(key, sweepPause)
			}
		}
	}
}

// finish undoes an attachment if it is unfinished and no call is at work on it.
func (e *Engine) finish(ctx context.Context, key ledger.Key) (done bool, err error) {
	held, err := lock.Try(e.Store.AttachmentLock(key))
	if err != nil {
		return false, nil
	}
	defer held.Remove()
	rec, unfinished, err := e.load(key)
	if rec == nil || !unfinished {
		return false, err
	}
	e.Log.Info("undoing an unfinished call", "attachment", key)
	return true, e.teardown(ctx, rec, "")
}

// supersede replaces the stored description of a network whose conflist now names
// the other backend, so that the old one's rules go with its last container.
func (e *Engine) supersede(ctx context.Context, cfg *config.Network, call config.Call) error {
	stored := e.Store.Network(cfg.Name)
	if stored == nil || stored.Backend == e.chooseBackend(ctx, cfg, stored) {
		return nil
	}
	p := e.plan(ctx, cfg, call)
	return e.locked(ctx, func(h *host) error { return h.prepare(ctx, p.network, "") })
}
