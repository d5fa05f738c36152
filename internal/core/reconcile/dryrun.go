package reconcile

import "context"

// The methods in this file go through a transaction's steps, but take no lock and change nothing.
// So a call that is under way can look like drift.

// Compare finds what a thorough Update would mend, except in firewalld. See CompareFirewalld.
func (h *Host) Compare(ctx context.Context) (Contents, *Outcome, error) {
	defer h.nft.Close()
	contents, err := h.read(Thorough, nil)
	if err != nil {
		return contents, nil, err
	}
	t := h.newTransaction(ctx, nil)
	t.Depth = Thorough
	t.looksOnly = true
	change, err := t.changeOf(ctx, contents.Snapshot, t.observationOf(contents.Snapshot))
	if err != nil {
		return contents, nil, err
	}
	return contents, t.compare(ctx, change.Before, change.After).Outcome, nil
}

// CompareCore is Compare without the features, whose tables may be large. The contents have the depth Local.
func (h *Host) CompareCore(ctx context.Context) (Contents, *Outcome, error) {
	defer h.nft.Close()
	contents, err := h.Contents()
	if err != nil {
		return contents, nil, err
	}
	t := h.newTransaction(ctx, nil)
	t.Depth = Local
	t.looksOnly = true
	c := &comparison{transaction: t, Outcome: &Outcome{Snapshot: contents.Snapshot}}
	c.run(ctx, contents.Snapshot)
	return contents, c.Outcome, nil
}

// Preview returns what a thorough Update with these edits would do to the ledger, or why it would
// refuse them.
func (h *Host) Preview(ctx context.Context, edits ...Edit) (Change, error) {
	defer h.nft.Close()
	contents, err := h.read(Thorough, edits)
	if err != nil {
		return Change{}, err
	}
	t := h.newTransaction(ctx, edits)
	t.Depth = Thorough
	change, err := t.changeOf(ctx, contents.Snapshot, t.observationOf(contents.Snapshot))
	if err != nil {
		return change, err
	}
	return change, t.validate(ctx, change)
}
