package reconcile

import (
	"context"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/model"
)

// Slow work waits until the host lock is free: running a delegate, calling firewalld, and walking the
// connection table. A syncer returns such work in its report, and the transaction runs it before
// Update returns. The only programs that run under the lock are iptables' own.

// planLaterWork adds the work that follows from having mended other containers' rules.
func (t *transaction) planLaterWork(c *comparison, change Change) {
	own := RecordPut(t.edits)
	othersRun := slices.ContainsFunc(c.Snapshot.In(model.Attached), func(rec *model.Attachment) bool {
		return own == nil || rec.Key() != own.Key()
	})
	mendedFlush := c.Firewall.Flushed && othersRun
	// The flows of the edit's own attachment are its caller's to deal with.
	rewired := slices.DeleteFunc(slices.Clone(c.Firewall.Rewired), func(addr netip.Addr) bool { return own != nil && own.Has(addr) })

	var first []model.Task
	if mendedFlush || len(rewired) > 0 {
		first = append(first, func(context.Context) model.Report {
			t.Tolerate("cannot clear stale UDP flows", flows.Mended(c.State.Rules, rewired))
			return model.Report{}
		})
	}
	// The history notes a repair that a call has made in passing, since `repair` writes its own line.
	// The rules of a network that is new were missing without being lost.
	inPassing := t.Depth != Thorough && !t.followsUp
	if mendedFlush && inPassing && len(change.ChangedNetworks()) == 0 {
		first = append(first, func(context.Context) model.Report {
			t.History.Repaired(c.Drift, t.began, c.Err())
			return model.Report{}
		})
	}
	c.Later = slices.Concat(first, c.Later)
}

// noteTasks leaves a note in the ledger that work is due, in case this process dies before it is
// done. It needs the host lock, and reports whether the next call can tell.
func (t *transaction) noteTasks(later []model.Task) (noted bool) {
	if len(later) == 0 || t.tasksNote != nil {
		return true
	}
	note, err := t.Store.BeginTasks()
	t.Tolerate("cannot note the work that is due", err)
	t.tasksNote = note
	return err == nil
}

// runTasks does the work that a transaction has left, adds its reports to out, and returns their sum.
func (t *transaction) runTasks(ctx context.Context, out *Outcome) (sum model.Report) {
	for _, task := range out.Later {
		sum.Add(task(ctx))
	}
	out.Later = nil
	out.Add(sum)

	switch {
	case t.tasksNote == nil:
	case sum.ErrIn(model.InFeatureRules) != nil:
		t.tasksNote.Release() // the next call does the work again
	default:
		t.tasksNote.Remove()
	}
	return sum
}

// compareAgain runs another transaction, after later work that may have changed the rules.
func (h *Host) compareAgain(ctx context.Context) {
	t := h.newTransaction(ctx, nil)
	t.followsUp = true
	_, err := t.run(ctx)
	h.Tolerate("cannot reconcile the host", err)
}
