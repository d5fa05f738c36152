package registry

import (
	"errors"
	"fmt"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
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
	// Sequence is greater in each new record of the variable, whoever writes it. Unlike Nomad's index, it
	// shows that a restored snapshot has brought an earlier record back. Release 1.1.0 leaves it out.
	Sequence uint64 `json:"sequence,omitempty"`
}

func (rec record) workload() topology.Workload {
	return topology.Workload{Containers: rec.Jobs, Ports: rec.Ports}
}

func (rec record) list(network string) topology.PeerContainers {
	return topology.PeerContainers{Network: network, Node: rec.ID, Subnets: rec.Subnets, Sequence: rec.Sequence, Workload: rec.workload()}
}

// check fails unless a record can be that of the variable at path.
func (r Registry) check(path string, rec record) error {
	// A release counts even if the ranges have changed since, so it is not checked further.
	isRelease := rec.Released && len(rec.Subnets) > 0 && r.NodePath(rec.Subnets[0]) == path
	if isRelease {
		return nil
	}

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
	return rec.list(r.Network).Check()
}

// version is a record, and the index at which its variable had it.
type version struct {
	record
	index uint64
}

// precedes reports whether v is the earlier of two versions of one variable.
func (v version) precedes(other version) bool {
	writtenByRelease110 := v.Sequence == 0
	if writtenByRelease110 {
		return other.Sequence != 0 && v.index < other.index
	}
	return v.Sequence < other.Sequence
}

// isRewriteOf reports whether v is another record than an earlier version, and not the same one written back.
func (v version) isRewriteOf(earlier version) bool {
	writtenByRelease110 := v.Sequence == 0
	if writtenByRelease110 {
		return v.index != earlier.index
	}
	return v.Sequence != earlier.Sequence
}
