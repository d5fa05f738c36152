package registry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad"
)

// record is what a node's variable holds.
type record struct {
	topology.Node
	// Released means that any node may claim the subnets. The variable stays, so that no
	// write that is still on its way can create it again.
	Released bool `json:"released,omitempty"`
	// Jobs has one item for each job, with the addresses of all its containers.
	Jobs  []model.Container `json:"jobs,omitempty"`
	Ports topology.Ports    `json:"ports,omitempty"`
	// Sequence is greater in each write of the variable. Unlike Nomad's index, it shows that a restored
	// snapshot has brought an earlier record back.
	Sequence uint64 `json:"sequence,omitempty"`
}

// entry is what is known of one path below nodes/.
type entry struct {
	// index is 0 if there is no such variable.
	index uint64
	// holder is the last node that is known to have had the subnets. Only a release or
	// another claim takes it away: a variable that is lost or damaged changes nothing.
	holder *topology.Node
	// sequence is that of the holder's latest record.
	sequence uint64
	// fault is why the variable cannot be used.
	fault *cluster.Problem
}

// Directory is one process's knowledge of the nodes. It is not safe for concurrent use.
type Directory struct {
	Registry
	// Lists has the containers that have been read and not yet taken, by their node's path.
	Lists map[string]topology.PeerContainers

	entries map[string]entry
	// followed has the index that each marker had before its shard was last listed.
	followed Markers
}

// Known is a node that an earlier process has read.
type Known struct {
	topology.Node
	// Index is what Seen had for it then, or 0 to have it read again.
	Index uint64
	// Sequence is that of its list, or 0. No earlier record is taken.
	Sequence uint64
}

// Open starts from the nodes that were known before.
func Open(r Registry, known []Known) *Directory {
	d := &Directory{Registry: r, Lists: map[string]topology.PeerContainers{}, entries: map[string]entry{}, followed: Markers{}}
	for _, k := range known {
		if r.CheckNode(k.Node) == nil {
			d.entries[r.NodePath(k.Subnets[0])] = entry{index: k.Index, holder: &k.Node, sequence: k.Sequence}
		}
	}
	return d
}

// IsSound reports whether the variable of a node could be used when it was last read.
func (d *Directory) IsSound(n topology.Node) bool {
	return d.entries[d.NodePath(n.Subnets[0])].fault == nil
}

// Seen returns the index at which each node was last read whole, by its first subnet.
func (d *Directory) Seen() map[netip.Prefix]uint64 {
	seen := make(map[netip.Prefix]uint64, len(d.entries))
	for _, e := range d.entries {
		if e.holder != nil && e.fault == nil {
			seen[e.holder.Subnets[0]] = e.index
		}
	}
	return seen
}

// Nodes returns all nodes that hold subnets, sorted.
func (d *Directory) Nodes() (nodes []topology.Node) {
	for _, e := range d.entries {
		if e.holder != nil {
			nodes = append(nodes, *e.holder)
		}
	}
	slices.SortFunc(nodes, topology.Node.Compare)
	return nodes
}

// Of returns the claims in one node's name.
func (d *Directory) Of(id string) (claims []topology.Node) {
	for _, e := range d.entries {
		if e.holder != nil && e.holder.ID == id {
			claims = append(claims, *e.holder)
		}
	}
	slices.SortFunc(claims, topology.Node.Compare)
	return claims
}

// Problems returns what is wrong with single variables, by their paths.
func (d *Directory) Problems() (problems []cluster.Problem) {
	for _, path := range d.faulty() {
		problems = append(problems, *d.entries[path].fault)
	}
	return problems
}

func (d *Directory) faulty() (paths []string) {
	for path, e := range d.entries {
		if e.fault != nil {
			paths = append(paths, path)
		}
	}
	slices.Sort(paths)
	return paths
}

// Recheck reads the first few faulty variables again, since whoever mends one by hand changes no marker.
func (d *Directory) Recheck(ctx context.Context) error {
	const most = 20
	paths := d.faulty()
	for _, path := range paths[:min(most, len(paths))] {
		if err := d.note(path, d.read(ctx, path)); err != nil {
			return err
		}
	}
	return nil
}

// Refresh lists every node, and reads those that have changed. What it has read stays known after an error.
func (d *Directory) Refresh(ctx context.Context) error {
	markers, _, err := d.AwaitMarkers(ctx, 0)
	if err != nil {
		return err
	}
	if err := d.refresh(ctx, d.nodesDir()); err != nil {
		return err
	}
	delete(markers, callMarker) // A roll call is still to be answered.
	maps.Copy(d.followed, markers)
	return nil
}

// CatchUp reads every change that has been marked by now, and returns the markers. After MarkChanged,
// either this node has thus read another's change, or that one will read this node's in its own CatchUp.
func (d *Directory) CatchUp(ctx context.Context) (Markers, error) {
	markers, _, err := d.AwaitMarkers(ctx, 0)
	if err != nil {
		return nil, err
	}
	return markers, d.Follow(ctx, markers)
}

// Follow is Refresh for the shards whose markers have changed.
func (d *Directory) Follow(ctx context.Context, markers Markers) error {
	for _, shard := range slices.Sorted(maps.Keys(markers)) {
		if shard == callMarker || markers[shard] == d.followed[shard] {
			continue
		}
		if err := d.refresh(ctx, d.nodesDir()+shard+"/"); err != nil {
			return err
		}
		d.followed[shard] = markers[shard]
	}
	return nil
}

// refresh lists the variables below prefix, and reads those whose index has changed.
func (d *Directory) refresh(ctx context.Context, prefix string) error {
	listed, err := d.Store.List(ctx, prefix)
	if err != nil {
		return err
	}
	for path := range d.entries {
		if _, exists := listed[path]; !exists && strings.HasPrefix(path, prefix) {
			_ = d.note(path, reading{}) // It fails only for a failed read.
		}
	}
	maps.DeleteFunc(listed, func(path string, index uint64) bool { return d.entries[path].index == index })
	for batch := range slices.Chunk(slices.Sorted(maps.Keys(listed)), max(1, d.Readers)) {
		for i, found := range d.readAll(ctx, batch) {
			if found.err == nil && found.index < listed[batch[i]] {
				found.err = fmt.Errorf("%s has changed while it was read: %w", batch[i], nomad.ErrConflict)
			}
			err = cmp.Or(err, d.note(batch[i], found))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// reading is the outcome of one read.
type reading struct {
	record
	index uint64
	err   error
}

func (r Registry) read(ctx context.Context, path string) (found reading) {
	found.record, found.index, found.err = nomad.Load[record](ctx, r.Store, path)
	return found
}

func (r Registry) readAll(ctx context.Context, paths []string) []reading {
	found := make([]reading, len(paths))
	var others sync.WaitGroup
	for i := 1; i < len(paths); i++ {
		others.Go(func() { found[i] = r.read(ctx, paths[i]) })
	}
	found[0] = r.read(ctx, paths[0])
	others.Wait()
	return found
}

// whileAgentRuns follows the advice to purge a node's variable.
const whileAgentRuns = "while its node's agent runs, which writes it anew"

// note takes in a reading. It fails only if that says nothing about the variable.
func (d *Directory) note(path string, found reading) error {
	e := entry{index: found.index, holder: d.entries[path].holder, sequence: d.entries[path].sequence}
	format, malformed := errors.AsType[nomad.FormatError](found.err)
	// A release counts even if the ranges have changed since, so it is not checked further.
	released := found.Released && len(found.Subnets) > 0 && d.NodePath(found.Subnets[0]) == path
	switch {
	case malformed:
		e.fault = new(unreadable(format, whileAgentRuns))
	case found.err != nil:
		return found.err
	case found.index == 0 && e.holder == nil:
		delete(d.entries, path)
		return nil
	case found.index == 0:
		e.fault = new(missing(path, *e.holder))
	case released:
		delete(d.Lists, path)
		e.holder = nil
	default:
		d.noteClaim(path, found.record, &e)
	}
	d.entries[path] = e
	return nil
}

// noteClaim makes a record's node the holder of an entry, unless the record is not valid, or is
// older than one that is known.
func (d *Directory) noteClaim(path string, rec record, e *entry) {
	list := topology.PeerContainers{Network: d.Network, Node: rec.ID, Subnets: rec.Subnets, Sequence: rec.Sequence}
	list.Workload = topology.Workload{Containers: rec.Jobs, Ports: rec.Ports}
	if err := d.check(path, rec, list); err != nil {
		e.fault = new(unusable(path, fmt.Sprintf("is ignored: node %.64q: %.300s", rec.Name, err), whileAgentRuns))
		return
	}
	wentBack := e.holder != nil && e.holder.ID == rec.ID && rec.Sequence < e.sequence
	if wentBack {
		return // Its node writes it again as soon as it notices.
	}

	e.holder = new(rec.Node)
	e.sequence = rec.Sequence
	delete(d.Lists, path)
	if rec.HasList() {
		d.Lists[path] = list
	}
}

func missing(path string, holder topology.Node) cluster.Problem {
	fix := fmt.Sprintf("start the agent there, or if the node is gone, run `nomad-bridge-agent release %s`", holder.Subnets[0])
	return cluster.Problemf(cluster.VariableProblem, fix, "variable %s of node %q is missing", path, holder.Name)
}

func (r Registry) check(path string, rec record, list topology.PeerContainers) error {
	const longestName = 255
	if err := r.CheckNode(rec.Node); err != nil {
		return err
	}
	switch {
	case r.NodePath(rec.Subnets[0]) != path:
		return fmt.Errorf("it claims %s, whose variable is another", rec.Subnets[0])
	case rec.ID == "" || len(rec.ID) > longestName || len(rec.Name) > longestName:
		return errors.New("its ID is missing, or that or its name is too long")
	}
	return list.Check()
}
