package registry

import (
	"net/netip"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad/journal"
)

// change is the journal's item for one write of a record. It has the whole record, or a difference, or
// neither if those are too large. A reader that cannot use it reads the variable.
type change struct {
	journal.Stamp
	// Subnet is the node's first.
	Subnet netip.Prefix `json:"subnet"`

	Record     *record     `json:"record,omitempty"`
	Difference *difference `json:"difference,omitempty"`
}

// Key implements journal.Change.
func (c change) Key() journal.Key {
	if !c.Subnet.IsValid() {
		return journal.Key{}
	}
	return keyOf(c.Subnet)
}

// WithTag implements journal.Change.
func (c change) WithTag(tag uint64) change {
	c.Tag = tag
	return c
}

// bareChange has the readers read a node's variable.
func bareChange(subnet netip.Prefix, index uint64) change {
	return change{Stamp: journal.Stamp{Index: index}, Subnet: subnet}
}

// difference leads from one record to a later one of the same node, which differs only in its workload.
type difference struct {
	// From and To are their sequences.
	From uint64            `json:"from"`
	To   uint64            `json:"to"`
	Gone topology.Workload `json:"gone,omitzero"`
	New  topology.Workload `json:"new,omitzero"`
}

// changeTo describes a write. before is the record that readers are likely to have, or nil.
func changeTo(after version, before *version) change {
	bare := bareChange(after.Subnets[0], after.index)
	c := bare
	if before != nil && differsOnlyInWorkload(before.record, after.record) {
		c.Difference = &difference{
			From: before.Sequence,
			To:   after.Sequence,
			Gone: before.workload().Without(after.workload()),
			New:  after.workload().Without(before.workload()),
		}
	} else {
		c.Record = &after.record
	}
	if !journal.Fits(c) {
		return bare
	}
	return c
}

func differsOnlyInWorkload(a, b record) bool {
	return a.Sequence != 0 && a.Released == b.Released && reflect.DeepEqual(a.Node, b.Node)
}

// applyTo returns the record after the change, if that can be told from what an entry has.
func (c change) applyTo(e entry) (after record, known bool) {
	if c.Record != nil {
		return *c.Record, true
	}
	// An entry that has never been read whole has a lower bound for a sequence.
	hasBase := c.Difference != nil && e.latest != nil && e.latest.index != 0 && e.latest.Sequence == c.Difference.From
	if !hasBase {
		return record{}, false
	}

	kept := e.latest.workload().Without(c.Difference.Gone)
	after = e.latest.record
	after.Sequence = c.Difference.To
	after.Jobs = byJob(slices.Concat(kept.Containers, c.Difference.New.Containers))
	after.Ports = slices.Concat(kept.Ports, c.Difference.New.Ports)
	return after, true
}
