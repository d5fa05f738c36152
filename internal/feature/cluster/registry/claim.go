package registry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
)

// TakenError says that the subnets that a node must have are another's.
type TakenError struct{ Holder topology.Node }

func (e TakenError) Error() string {
	return fmt.Sprintf("subnet %s belongs to node %q at %s", e.Holder.Subnets[0], e.Holder.Name, e.Holder.Addrs[0].Addr())
}

// Hold writes a node's variable, and returns the node as that has it. A node without subnets gets free
// ones. They are its own only if there is no error. The caller must then call Announce.
//
// After a success, no earlier write to that variable can be applied any more.
func (d *Directory) Hold(ctx context.Context, self topology.Node, workload topology.Workload) (held topology.Node, err error) {
	for attempt := 0; ; attempt++ {
		rec := record{Node: self, Jobs: workload.Containers, Ports: workload.Ports}
		if self.Subnets == nil {
			rec.Subnets, err = d.choose(self.ID, attempt)
			if err != nil {
				return held, err
			}
		}
		path := d.NodePath(rec.Subnets[0])
		e := d.entries[path]
		before := e.holder()
		switch {
		case e.fault != nil:
			return held, *e.fault
		case before != nil && before.ID != self.ID:
			return held, TakenError{*before}
		}

		rec.Sequence = nextSequence(e)
		rec.Claimed, rec.Replaced = originOf(e, rec.Sequence)
		err = d.write(ctx, rec)
		if !errors.Is(err, nomad.ErrConflict) {
			return rec.Node, err
		}
		// The caller must find out whether that was this machine, or a copy of it.
		now := d.entries[path].holder()
		if wroteFromElsewhere(self, before, now) {
			return held, fmt.Errorf("a node with this one's ID has written from %s: %w", now.Addrs[0].Addr(), err)
		}
		if err := nomad.Pause(ctx, d.Rand, attempt); err != nil {
			return held, fmt.Errorf("other nodes keep claiming the same subnets: %w", err)
		}
	}
}

// nextSequence returns that of an entry's next record. The clock keeps it rising if the servers have
// gone back in time, and the writer has not seen the latest.
func nextSequence(e entry) uint64 { return max(e.sequence()+1, uint64(time.Now().UnixMicro())) }

// originOf returns Claimed and Replaced for the next record of an entry, which has this sequence.
func originOf(e entry, sequence uint64) (claimed, replaced uint64) {
	before := e.holder()
	switch {
	case before == nil:
		return sequence, e.sequence()
	case before.Claimed == 0: // Release 1.1.0 has not noted what it replaced, so the claim counts as informed.
		return sequence, sequence
	}
	return before.Claimed, before.Replaced
}

// wroteFromElsewhere reports whether a variable, whose holder was before and is now, has been
// written with self's ID from a new address that is not self's.
func wroteFromElsewhere(self topology.Node, before, now *topology.Node) bool {
	if now == nil || now.ID != self.ID || now.Addrs[0] == self.Addrs[0] {
		return false
	}
	return before == nil || now.Addrs[0] != before.Addrs[0]
}

// write replaces a variable if it is as the directory has it, and otherwise reads it again.
func (d *Directory) write(ctx context.Context, rec record) error {
	path := d.NodePath(rec.Subnets[0])
	index, err := nomad.Replace(ctx, d.Store, path, rec, d.entries[path].index)
	switch {
	case errors.Is(err, nomad.ErrConflict):
		return cmp.Or(d.Reread(ctx, d.Store, path), err)
	case err != nil:
		return err
	}
	d.noteWritten(path, version{rec, index})
	return nil
}

// choose returns the subnets that the node has already, or else free ones. Those are picked at random,
// so that a claim which the servers have lost is unlikely to be among them. A released node may still
// be running, so its subnets come last, those released earliest first.
func (d *Directory) choose(id string, attempt int) ([]netip.Prefix, error) {
	if own := d.Of(id); own != nil {
		return own[0].Subnets, nil
	}
	var released [][]netip.Prefix
	entryOf := func(subnets []netip.Prefix) entry { return d.entries[d.NodePath(subnets[0])] }
	first := d.Rand.IntN(d.Slots())
	for i := range d.Slots() {
		subnets := d.SubnetsAt((first + i) % d.Slots())
		e := entryOf(subnets)
		if e == (entry{}) {
			return subnets, nil
		}
		if e.holder() == nil && e.fault == nil {
			released = append(released, subnets)
		}
	}
	if len(released) == 0 {
		const fix = "free that of a node that is gone with `nomad-bridge-agent release`, or widen cluster.ranges"
		return nil, topology.Problemf(topology.SubnetProblem, fix, "all %d subnets of %v are taken", d.Slots(), d.Prefixes())
	}

	// Nodes that start together spread out with each attempt.
	slices.SortFunc(released, func(a, b []netip.Prefix) int { return cmp.Compare(entryOf(a).index, entryOf(b).index) })
	spread := 1 << min(2*attempt, 12)
	return released[d.Rand.IntN(min(spread, len(released)))], nil
}

// Release frees a node's subnets, unless another node has them by now, and announces that.
//
// The caller has judged the node by the record that the directory has. If the node turns out to have written
// a later one, it keeps its subnets, and the error wraps nomad.ErrConflict.
func (d *Directory) Release(ctx context.Context, n topology.Node) error {
	path := d.NodePath(n.Subnets[0])
	judged := d.entries[path].latest
	for attempt := 0; ; attempt++ {
		e := d.entries[path]
		switch {
		case e.fault != nil:
			return *e.fault
		case e.holder() == nil || e.holder().ID != n.ID:
			// This may be the work of a write whose answer was lost.
			if !d.IsUnannounced(keyOf(n.Subnets[0])) {
				d.NoteWrite(bareChange(n.Subnets[0], e.index))
			}
			return d.Announce(ctx)
		case e.latest.isRewriteOf(*judged):
			return fmt.Errorf("node %q has just written its variable, so its agent runs: %w", n.Name, nomad.ErrConflict)
		}
		// After a write that succeeds, the next round finds no holder.
		err := d.write(ctx, record{Node: n, Released: true, Sequence: nextSequence(e)})
		if errors.Is(err, nomad.ErrConflict) {
			if err := nomad.Pause(ctx, d.Rand, attempt); err != nil {
				return fmt.Errorf("the variable of node %q keeps changing: %w", n.Name, err)
			}
		} else if err != nil {
			return err
		}
	}
}
