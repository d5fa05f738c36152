package heal

import (
	"context"
	"errors"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/model"
)

// Inspection is the ledger compared with the host.
type Inspection struct {
	// Contents has the notes and the features' parts as the comparison has brought them up to date.
	reconcile.Contents
	Drift []model.Drift
	// Rules is what the firewall should hold.
	Rules model.Rules
	// Stock are containers that have stock rules and no running record.
	Stock []firewall.StockContainer
	// Err is why some of the kernel's state could not be compared.
	Err error
}

// Inspect finds what Repair would mend. It changes nothing and holds up no call, so one that is
// under way can look like drift. Only what a second look finds too, after that transaction, counts.
func Inspect(ctx context.Context, h *reconcile.Host) (*Inspection, error) {
	first, err := look(ctx, h)
	if err != nil || len(first.Drift) == 0 {
		return first, err
	}
	h.AwaitTransaction(ctx)
	second, err := look(ctx, h)
	if err == nil {
		second.Drift = slices.DeleteFunc(second.Drift, func(d model.Drift) bool { return !slices.Contains(first.Drift, d) })
	}
	return second, err
}

func look(ctx context.Context, h *reconcile.Host) (*Inspection, error) {
	contents, out, err := h.Compare(ctx)
	if err != nil {
		return nil, err
	}
	h.CompareFirewalld(ctx, out)
	cutOff, dockerErr := dueForReattachment(ctx, h, contents.Attachments)
	lostLeases := ipam.Lost(h.Store, contents.In(model.Attached)...)
	unfinished := detach.Unfinished(h.Store, contents.Pending)
	drift := slices.Concat(out.Drift, leaseDrift(lostLeases), unfinishedDrift(unfinished), cutOff)
	contents.Notes = out.Snapshot.Notes
	contents.Parts = out.Snapshot.Parts
	err = errors.Join(out.Err(), dockerErr)
	return &Inspection{Contents: contents, Drift: drift, Rules: out.State.Rules, Stock: out.Firewall.Stock, Err: err}, nil
}

// Repair mends the host's side of every running container, undoes the calls that died,
// and returns what was wrong. It makes the edits first, and goes on past errors.
func Repair(ctx context.Context, h *reconcile.Host, edits ...reconcile.Edit) ([]model.Drift, error) {
	out, mended, err := repairAll(ctx, h, edits)
	if out != nil {
		err = errors.Join(err, out.Err())
	}
	return mended, err
}

// Init stores a network with its access, and repairs the host. It fails only for that network.
// more are the features' edits for it. If the network was stored already, fresh is false, and mended is what had drifted since.
func Init(
	ctx context.Context, h *reconcile.Host, n model.Network, more ...reconcile.Edit,
) (fresh bool, mended []model.Drift, err error) {
	stored := h.Store.Network(n.Name)
	if stored != nil {
		n.Note = stored.Note
	}
	edits := append([]reconcile.Edit{reconcile.PutNetwork{Network: n, WithAccess: true}}, more...)
	out, mended, err := repairAll(ctx, h, edits)
	if out != nil && err == nil {
		err = errors.Join(out.RulesErr(), out.ErrIn(model.InFirewalld)) // on either backend, some of its rules are in iptables
	}
	unchanged := stored != nil && stored.SameRevision(n) && stored.Access.Equal(n.Access)
	if !unchanged {
		return true, nil, err
	}
	return false, mended, err
}

// repairAll makes an edit, and then does all of Repair's work. If the edit stores a network, as that
// of Init does, the troubles of other attachments are only logged.
func repairAll(ctx context.Context, h *reconcile.Host, edits []reconcile.Edit) (*reconcile.Outcome, []model.Drift, error) {
	// The rules are mended even where no folder can be made. Whatever needs one then fails by itself.
	h.Tolerate("cannot update the ledger", h.Store.Create())
	out, mended, err := RepairRunning(ctx, h, edits...)
	if out == nil {
		return nil, nil, err
	}
	// The running containers came first, since what follows may wait for delegates.
	finished, finishErr := detach.FinishAll(ctx, h)
	cutOff, _, dockerErr := Reattach(ctx, h, out.Snapshot.Attachments)
	finishErr = errors.Join(finishErr, dockerErr)
	if storesNetwork(edits) {
		h.Tolerate("cannot finish an earlier call", finishErr)
		finishErr = nil
	}
	return out, slices.Concat(mended, unfinishedDrift(finished), cutOff), errors.Join(err, finishErr)
}

// RepairRunning makes an edit, and restores the rules, links and leases of every running
// container. It also ends the UDP flows that a change of the host's addresses has made
// stale. The Outcome is nil if nothing could be compared.
func RepairRunning(ctx context.Context, h *reconcile.Host, edits ...reconcile.Edit) (*reconcile.Outcome, []model.Drift, error) {
	start := time.Now()
	out, err := h.Update(ctx, append(slices.Clone(edits), reconcile.CompareThoroughly{})...)
	if out == nil {
		return nil, nil, err
	}
	h.Tolerate("cannot clear stale UDP flows", flows.FollowHostAddrs(out.State.Rules.PortSets))
	running := out.Snapshot.In(model.Attached)
	lost := ipam.Lost(h.Store, running...)
	err = errors.Join(err, ipam.Restore(ctx, h.Store, lost))
	seen := map[string]bool{}
	for _, rec := range running {
		if revision := rec.Network.Revision(); !seen[revision] {
			seen[revision] = true
			err = errors.Join(err, ipam.Repair(ctx, h.Store, rec.Network))
		}
	}
	mended := slices.Concat(out.Drift, leaseDrift(lost))
	// What the first init builds was never lost, so it is no repair for the history.
	firstInit := storesNetwork(edits) && len(running) == 0
	if !firstInit {
		h.History.Repaired(mended, start, errors.Join(err, out.Err()))
	}
	return out, mended, err
}

func storesNetwork(edits []reconcile.Edit) bool {
	return len(reconcile.EditsOf[reconcile.PutNetwork](edits)) > 0
}

func leaseDrift(lost []ipam.Owed) (drift []model.Drift) {
	for _, owed := range lost {
		drift = append(drift, owed.Drift())
	}
	return drift
}

func unfinishedDrift(records []*model.Attachment) (drift []model.Drift) {
	for _, rec := range records {
		drift = append(drift, model.Drift{Kind: model.UnfinishedDrift, What: "a call for " + rec.String() + " did not finish"})
	}
	return drift
}
