package registry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
)

// TakenError says that the subnets that a node must have are another's.
type TakenError struct{ Holder topology.Node }

func (e TakenError) Error() string {
	return fmt.Sprintf("subnet %s belongs to node %q at %s", e.Holder.Subnets[0], e.Holder.Name, e.Holder.Addrs[0].Addr())
}

// Index returns the index that the variable of these subnets had when it was last seen.
func (d *Directory) Index(subnets []netip.Prefix) uint64 {
	return d.entries[d.NodePath(subnets[0])].index
}

// Hold writes a node's variable, and returns its subnets. A node without any gets free ones.
// They are its own only if there is no error. The caller must then call MarkChanged.
//
// After a success, no earlier write to that variable can be applied any more.
func (d *Directory) Hold(ctx context.Context, self topology.Node, workload topology.Workload) (subnets []netip.Prefix, err error) {
	for attempt := 0; ; attempt++ {
		rec := record{Node: self, Jobs: workload.Containers, Ports: workload.Ports}
		if self.Subnets == nil {
			rec.Subnets, err = d.choose(self.ID, attempt)
			if err != nil {
				return nil, err
			}
		}
		path := d.NodePath(rec.Subnets[0])
		e := d.entries[path]
		switch {
		case e.fault != nil && e.index != 0:
			return nil, *e.fault
		case e.holder != nil && e.holder.ID != self.ID:
			return nil, TakenError{*e.holder}
		}
		err = d.write(ctx, rec)
		if !errors.Is(err, nomad.ErrConflict) {
			return rec.Subnets, err
		}
		// The caller must find out whether that was this machine, or a copy of it.
		now := d.entries[path].holder
		if wroteFromElsewhere(self, e.holder, now) {
			return nil, fmt.Errorf("a node with this one's ID has written from %s: %w", now.Addrs[0].Addr(), err)
		}
		if err := nomad.Pause(ctx, d.Rand, attempt); err != nil {
			return nil, fmt.Errorf("other nodes keep claiming the same subnets: %w", err)
		}
	}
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
	// The clock keeps the sequence rising if the servers have gone back in time and the agent restarts.
	rec.Sequence = max(d.entries[path].sequence+1, uint64(time.Now().UnixMicro()))
	index, err := nomad.Replace(ctx, d.Store, path, rec, d.entries[path].index)
	switch {
	case errors.Is(err, nomad.ErrConflict):
		return cmp.Or(d.note(path, d.read(ctx, path)), err)
	case err != nil:
		return err
	}
	return d.note(path, reading{record: rec, index: index})
}

// choose returns the subnets that the node has already, or else free ones. A released node
// may still be running, so its subnets come last, those released earliest first. Nodes that
// start together spread out with each attempt.
func (d *Directory) choose(id string, attempt int) ([]netip.Prefix, error) {
	if own := d.Of(id); own != nil {
		return own[0].Subnets, nil
	}
	var unused, released [][]netip.Prefix
	entryOf := func(subnets []netip.Prefix) entry { return d.entries[d.NodePath(subnets[0])] }
	spread := 1 << min(2*attempt, 12)
	for slot := 0; slot < d.Slots() && len(unused) < spread; slot++ {
		subnets := d.SubnetsAt(slot)
		if e := entryOf(subnets); e == (entry{}) {
			unused = append(unused, subnets)
		} else if e.holder == nil && e.fault == nil {
			released = append(released, subnets)
		}
	}
	if unused == nil {
		slices.SortFunc(released, func(a, b []netip.Prefix) int { return cmp.Compare(entryOf(a).index, entryOf(b).index) })
		unused = released[:min(spread, len(released))]
	}
	if len(unused) == 0 {
		const fix = "free that of a node that is gone with `nomad-bridge-agent release`, or widen cluster.ranges"
		return nil, cluster.Problemf(cluster.SubnetProblem, fix, "all %d subnets of %v are taken", d.Slots(), d.Prefixes())
	}
	return unused[d.Rand.IntN(len(unused))], nil
}

// Release frees a node's subnets, unless another node has them by now, and marks the change.
func (d *Directory) Release(ctx context.Context, n topology.Node) error {
	for attempt := 0; ; attempt++ {
		e := d.entries[d.NodePath(n.Subnets[0])]
		switch {
		case e.fault != nil && e.index != 0:
			return *e.fault
		case e.holder == nil || e.holder.ID != n.ID:
			return d.MarkChanged(ctx, n.Subnets[0])
		}
		// After a write that succeeds, the next round finds no holder.
		err := d.write(ctx, record{Node: n, Released: true})
		if errors.Is(err, nomad.ErrConflict) {
			if err := nomad.Pause(ctx, d.Rand, attempt); err != nil {
				return fmt.Errorf("node %q keeps writing its variable: %w", n.Name, err)
			}
		} else if err != nil {
			return err
		}
	}
}
