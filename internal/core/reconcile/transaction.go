package reconcile

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/pkg/lock"
)

// transaction is one turn under the host lock.
type transaction struct {
	*Host
	edits []Edit
	Requirements
	// looksOnly means that it holds no lock, and changes nothing.
	looksOnly bool
	// keepsInForce means that it cannot write the ledger, and so takes nothing new from the operator's files.
	keepsInForce bool
	// followsUp means that it runs as the later work of another transaction, and so leaves
	// delegates and firewalld alone. That keeps the two from calling each other for ever.
	followsUp bool

	began time.Time
	// cache is the digest, and how far the host still matches it.
	cache cache
	// scan looks into the containers' namespaces. It does so at most once, and only if asked.
	scan func() *liveness.Scan
	// tasksNote is held from the end of the transaction until its later work is done.
	tasksNote *lock.Lock
}

// Update makes the edits, which take effect together, and makes the host match the ledger. With no
// edit it only mends the host.
//
// It fails, with the ledger as it was, if an edit would harm another container. It also fails if
// what an edit itself needs cannot be built. Trouble with other networks is only reported, in the
// Outcome.
//
// There is an Outcome, even with an error, once the edits are stored and the host has been looked at.
// With no edit, the host is mended even if the ledger cannot be written.
// Edits of the depth RecordsOnly never have one.
func (h *Host) Update(ctx context.Context, edits ...Edit) (*Outcome, error) {
	h.History.Saw(RecordPut(edits))
	for _, preparer := range Implementing[Preparer](h.Features) {
		preparer.Prepare(ctx, h, edits)
	}
	return h.newTransaction(ctx, edits).run(ctx)
}

func (h *Host) newTransaction(ctx context.Context, edits []Edit) *transaction {
	scan := sync.OnceValue(func() *liveness.Scan { return liveness.ScanNamespaces(ctx, liveness.Numbered) })
	return &transaction{Host: h, edits: edits, began: time.Now(), scan: scan}
}

func (t *transaction) run(ctx context.Context) (out *Outcome, err error) {
	err = t.underHostLock(ctx, func() error {
		out, err = t.commit(ctx)
		return err
	})
	if out == nil {
		return nil, err
	}
	later := t.runTasks(ctx, out)
	return out, errors.Join(err, t.stoppingErr(later))
}

// underHostLock is the only place that takes the host lock in order to change something.
func (t *transaction) underHostLock(ctx context.Context, work func() error) error {
	held, err := t.acquire(ctx, t.Store.HostLock(), "the host lock")
	if err != nil {
		return err
	}
	defer t.closeRuleset()
	defer held.Release()
	return work()
}

// commit takes the cheapest way that serves the edits.
func (t *transaction) commit(ctx context.Context) (*Outcome, error) {
	t.Requirements = requirementsOf(t.Store, t.edits)
	if t.Depth == RecordsOnly {
		return nil, t.commitRecords()
	}
	t.cache = t.checkCache(ctx)
	if t.Depth == Sample {
		out, err := t.commitDifference(ctx)
		if !errors.Is(err, ErrNoFastPath) {
			return out, err
		}
	}
	t.Depth = max(t.Depth, Whole)
	return t.commitAll(ctx)
}

// commitRecords serves edits that change nothing that the host should have.
func (t *transaction) commitRecords() error {
	var before desired.Snapshot
	for _, key := range t.Keys {
		rec, err := t.Store.Get(ledger.Ready, key)
		if rec == nil {
			return err
		}
		before = before.With(rec)
	}
	return t.storeReadyRecords(Change{Before: before, After: t.applyEdits(before, &blind{})})
}

// commitAll reads every record, and compares every rule.
func (t *transaction) commitAll(ctx context.Context) (*Outcome, error) {
	t.Reached("comparing everything")
	contents, err := t.read(t.Depth, t.edits)
	if err != nil {
		return nil, err
	}
	change, err := t.changeOf(ctx, contents.Snapshot, t.observationOf(contents.Snapshot))
	if err != nil {
		return nil, err
	}
	if err := t.validate(ctx, change); err != nil {
		return nil, err
	}
	// The ledger changes before the kernel does, so that whatever a kill interrupts can be finished.
	err = t.forgetDigest()
	if err == nil {
		err = t.store(change)
	}
	if err != nil && t.mendsOnly() {
		out, mendErr := t.mendWithoutStoring(ctx)
		return out, errors.Join(err, mendErr)
	}
	if err != nil {
		return nil, err
	}

	result := t.converge(ctx, change.Before, change.After)
	t.planLaterWork(result, change)
	err = errors.Join(t.stoppingErr(result.Report), result.refusal())
	if err != nil && (t.AllOrNothing || result.refusal() != nil) {
		return result.Outcome, errors.Join(err, t.takeBack(ctx, change, result))
	}
	if err := t.deleteDisowned(change); err != nil {
		return result.Outcome, err
	}
	t.remember(result)
	if err == nil {
		t.recordRivals(result.Outcome)
	}
	return result.Outcome, err
}

// mendsOnly reports whether no edit asks for a change of the ledger.
func (t *transaction) mendsOnly() bool {
	return len(EditsOf[CompareThoroughly](t.edits)) == len(t.edits)
}

// mendWithoutStoring makes the host match what is in force, for a transaction that cannot write the
// ledger. It reads that again, since some of the writes may have succeeded.
func (t *transaction) mendWithoutStoring(ctx context.Context) (*Outcome, error) {
	contents, err := t.read(t.Depth, nil)
	if err != nil {
		return nil, err
	}
	t.keepsInForce = true
	change, err := t.changeOf(ctx, contents.Snapshot, t.observationOf(contents.Snapshot))
	if err != nil {
		return nil, err
	}
	result := t.converge(ctx, change.Before, change.After)
	t.planLaterWork(result, change)
	return result.Outcome, nil
}

// changeOf returns what the edits, and all that follows from them, make of the ledger.
func (t *transaction) changeOf(ctx context.Context, before desired.Snapshot, host observation) (Change, error) {
	after := withLostNetworks(t.applyEdits(t.withKeptNetworks(before), host))
	after = withoutIdleNetworks(after, t.edits, host)
	change := Change{Before: before, After: after, Edits: t.edits, Depth: t.Depth, LooksOnly: t.looksOnly || t.keepsInForce}
	for _, follower := range Implementing[Follower](t.Features) {
		part, err := follower.Follow(ctx, t.Host, change)
		if err != nil {
			return change, err
		}
		change.After = change.After.WithPart(part)
	}
	return change, nil
}

func (t *transaction) applyEdits(s desired.Snapshot, unrecorded model.Unrecorded) desired.Snapshot {
	for _, edit := range t.edits {
		s = edit.Apply(s, unrecorded)
	}
	return s
}

// stoppingErr returns those of a report's failures that keep an edit from taking effect.
func (t *transaction) stoppingErr(report model.Report) error {
	return cnierr.Host.Wrap(report.ErrOf(func(f model.Failure) bool {
		return slices.ContainsFunc(t.edits, func(edit Edit) bool { return edit.StoppedBy(f) })
	}))
}

// takeBack undoes a change that the kernel would not follow, so that no network is left open and
// later calls do not keep trying to build it. A published record stays, for its caller to tear down.
func (t *transaction) takeBack(ctx context.Context, change Change, failed *comparison) (err error) {
	restored := t.withKeptNetworks(change.Before)
	restored.Notes = failed.Snapshot.Notes
	// A feature's files stay unless its own rules were refused: a failure elsewhere must lift no limit.
	// Disowned networks are the exception, since they have to come back under all of their limits.
	for i, part := range change.After.Parts {
		if len(change.After.Disowned) == 0 && !failed.features[i].refused() {
			restored = restored.WithPart(part)
		}
	}
	switch rec := RecordPut(t.edits); {
	case rec == nil:
	case rec.Phase == model.Adding:
		err = t.Store.Delete(ledger.Pending, rec.Key())
	default:
		restored = restored.With(rec)
	}

	cleanup, cancel := t.Cleanup(ctx)
	defer cancel()
	undo := t.newTransaction(cleanup, nil)
	undo.Depth = Whole
	undo.followsUp = true
	err = errors.Join(err, undo.store(Change{Before: failed.Snapshot, After: restored, Depth: Whole}))
	// Access that was widened must be narrowed again even if the call has run out of time.
	if ctx.Err() != nil && len(t.accessSet()) == 0 {
		return err
	}
	undone := undo.converge(cleanup, change.After, restored)
	failed.Later = append(failed.Later, undone.Later...)
	undone.Later = failed.Later
	t.remember(undone)
	return err
}

// accessSet returns the networks whose access the edits put into force.
func (t *transaction) accessSet() (networks []model.Network) {
	for _, edit := range EditsOf[SetAccess](t.edits) {
		networks = append(networks, edit.Network)
	}
	for _, edit := range EditsOf[PutNetwork](t.edits) {
		if edit.WithAccess {
			networks = append(networks, edit.Network)
		}
	}
	return networks
}
