package registry

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
)

// After a restore, or on rebuilt servers, each running agent writes its own record again. The others
// do so for a node whose agent is stopped, since a new node could otherwise claim its subnets.

// ServersLackAny reports whether the directory has a record that the servers have lost.
func (d *Directory) ServersLackAny() bool {
	return len(d.paths(func(e entry) bool { return e.lost })) > 0
}

// WriteBack writes the records that the servers have lost, among those of the next reach nodes after
// the one with this first subnet. That keeps all agents from writing all records.
func (d *Directory) WriteBack(ctx context.Context, own netip.Prefix, reach int) error {
	ring := d.paths(func(entry) bool { return true })
	at, _ := slices.BinarySearch(ring, d.NodePath(own))
	for step := 1; step <= min(reach, len(ring)); step++ {
		path := ring[(at+step)%len(ring)]
		if !d.entries[path].lost {
			continue
		}
		// After a conflict somebody else has been faster, and the variable has been read again.
		err := d.write(ctx, d.entries[path].latest.record)
		if err != nil && !errors.Is(err, nomad.ErrConflict) {
			return err
		}
	}
	return d.Announce(ctx)
}

// AwaitWitness precedes a node's first claim, since the servers may just have lost some. It calls a few
// nodes, which answer only once they have written back all that they know. If none answers, all running
// agents have had the time to write their own records.
func (d *Directory) AwaitWitness(ctx context.Context) error {
	const witnesses = 3
	nodes := d.Nodes()
	d.Rand.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
	// An agent of that release answers without writing anything back.
	nodes = slices.DeleteFunc(nodes, topology.Node.IsRelease110)
	if err := d.callAny(ctx, nodes[:min(witnesses, len(nodes))]); err != nil {
		return err
	}
	return d.CatchUp(ctx)
}
