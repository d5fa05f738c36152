package registry

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/journal"
)

// entry is what is known of one path below nodes/.
type entry struct {
	// index is that of the variable when it was last seen, or 0 if there was none, or it is yet to be read.
	index uint64
	// latest is the newest record that the variable is known to have had, or nil. Only a later one
	// replaces it: a variable that is lost, damaged or restored changes nothing.
	latest *version
	// lost means that the servers have an earlier record, or none.
	lost bool
	// fault is why the variable cannot be used.
	fault *topology.Problem
}

// holder returns the node that has the subnets, or nil.
func (e entry) holder() *topology.Node {
	if e.latest == nil || e.latest.Released {
		return nil
	}
	return &e.latest.Node
}

func (e entry) sequence() uint64 {
	if e.latest == nil {
		return 0
	}
	return e.latest.Sequence
}

// Directory is one process's knowledge of the nodes. It is not safe for concurrent use.
type Directory struct {
	Registry
	*journal.Follower[change]
	// Lists has the containers that have been read and not yet taken, by their node's path.
	Lists map[string]topology.PeerContainers

	entries map[string]entry
	// nodes is what SharedNodes returns, or nil if that must be made again.
	nodes []topology.Node
	// nodesVersion counts the changes of those.
	nodesVersion uint64
	// answeredCall is the index of the latest roll call that needs no answer any more.
	answeredCall uint64
	// hasRefreshed means that the entries have been compared with the servers, and are not just what the disk had.
	hasRefreshed bool
}

// Known is a node that an earlier process has read.
type Known struct {
	topology.Node
	// Index is what Seen had for it then, or 0 to have it read again.
	Index uint64
	// List is its stored list, or the zero value.
	List topology.PeerContainers
}

// Open starts from the nodes that were known before. No record is taken that is older than a
// node's list, or than its claim.
func Open(r Registry, known []Known) *Directory {
	d := &Directory{Registry: r, Lists: map[string]topology.PeerContainers{}, entries: map[string]entry{}}
	d.Follower = journal.NewFollower(replica{d})
	for _, k := range known {
		if r.CheckNode(k.Node) != nil {
			continue
		}
		rec := record{Node: k.Node, Jobs: k.List.Containers, Ports: k.List.Ports, Sequence: max(k.Claimed, k.List.Sequence)}
		d.entries[r.NodePath(k.Subnets[0])] = entry{index: k.Index, latest: &version{rec, k.Index}}
	}
	return d
}

// OfferAllLists puts the containers of every node into Lists again.
func (d *Directory) OfferAllLists() {
	for path, e := range d.entries {
		if holder := e.holder(); holder != nil && holder.HasList() {
			d.Lists[path] = e.latest.list(d.Network)
		}
	}
}

// Index returns the index that the variable of these subnets had when it was last seen.
func (d *Directory) Index(subnets []netip.Prefix) uint64 {
	return d.entries[d.NodePath(subnets[0])].index
}

// Seen returns the index at which each node was last read whole, by its first subnet.
func (d *Directory) Seen() map[netip.Prefix]uint64 {
	seen := make(map[netip.Prefix]uint64, len(d.entries))
	for _, e := range d.entries {
		isSound := e.fault == nil && !e.lost
		if holder := e.holder(); holder != nil && isSound {
			seen[holder.Subnets[0]] = e.index
		}
	}
	return seen
}

// Nodes returns all nodes that hold subnets, sorted.
func (d *Directory) Nodes() []topology.Node { return slices.Clone(d.SharedNodes()) }

// SharedNodes is Nodes without a copy. Nobody may change the slice, so other goroutines may read it.
func (d *Directory) SharedNodes() []topology.Node {
	if d.nodes == nil {
		d.nodes = d.holders(func(*topology.Node) bool { return true })
	}
	return d.nodes
}

// NodesVersion stays the same for as long as the nodes do, whatever becomes of their workloads.
func (d *Directory) NodesVersion() uint64 { return d.nodesVersion }

// Of returns the claims in one node's name.
func (d *Directory) Of(id string) []topology.Node {
	return d.holders(func(n *topology.Node) bool { return n.ID == id })
}

func (d *Directory) holders(wanted func(*topology.Node) bool) (nodes []topology.Node) {
	for _, e := range d.entries {
		if holder := e.holder(); holder != nil && wanted(holder) {
			nodes = append(nodes, *holder)
		}
	}
	slices.SortFunc(nodes, topology.Node.Compare)
	return nodes
}

// Problems returns what is wrong with single variables, by their paths.
func (d *Directory) Problems() (problems []topology.Problem) {
	for _, path := range d.faulty() {
		problems = append(problems, *d.entries[path].fault)
	}
	return problems
}

func (d *Directory) faulty() []string {
	return d.paths(func(e entry) bool { return e.fault != nil })
}

// paths returns those of the entries that are wanted, sorted.
func (d *Directory) paths(wanted func(entry) bool) (paths []string) {
	for path, e := range d.entries {
		if wanted(e) {
			paths = append(paths, path)
		}
	}
	slices.Sort(paths)
	return paths
}

// afterPurge follows the advice to purge a node's variable.
const afterPurge = "and an agent that knows the node writes it anew"

// note takes in what a variable holds, or why that cannot be decoded.
func (d *Directory) note(path string, found reading) {
	e := entry{index: found.index, latest: d.entries[path].latest}
	format, malformed := errors.AsType[nomad.FormatError](found.err)
	switch {
	case malformed:
		e.fault = new(unreadable(format, afterPurge))
	case found.index == 0 && e.holder() == nil:
		delete(d.entries, path)
		return
	case found.index == 0:
		e.lost = true
	default:
		d.noteVersion(path, found.version, &e)
	}
	if !reflect.DeepEqual(e.holder(), d.entries[path].holder()) {
		d.nodes = nil
		d.nodesVersion++
	}
	d.entries[path] = e
}

// noteVersion makes a version the latest of an entry, unless it is not valid, or is older than that.
func (d *Directory) noteVersion(path string, v version, e *entry) {
	if err := d.check(path, v.record); err != nil {
		e.fault = new(unusable(path, fmt.Sprintf("is ignored: node %.64q: %.300s", v.Name, err), afterPurge))
		return
	}
	if e.latest != nil && v.precedes(*e.latest) {
		e.lost = true
		return
	}
	// The node that had the subnets first keeps them. Its record is written back as the later one.
	holder := e.holder()
	if d.hasRefreshed && holder != nil && v.Overlooked(*holder) {
		kept := *e.latest
		kept.Sequence = v.Sequence + 1
		e.latest = &kept
		e.lost = true
		return
	}

	e.latest = &v
	delete(d.Lists, path)
	if !v.Released && v.HasList() {
		d.Lists[path] = v.list(d.Network)
	}
}
