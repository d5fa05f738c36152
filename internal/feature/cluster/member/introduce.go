package member

import (
	"context"
	"errors"

	"nomad-bridge-cni/internal/feature/cluster"
)

// A container is introduced in two steps: this node writes it to the servers, and then reads all other
// nodes. The cluster package's introduce.go says why.

// progress is how far the containers of the node's last write have come.
type progress int

const (
	// settled means that nothing is left to do for them.
	settled progress = iota
	// sent means that the servers have them.
	sent
	// caughtUp means that the other nodes have been read since.
	caughtUp
)

// catchUp reads the other nodes once more after this one has been written, or if a call waits.
func (m *member) catchUp(ctx context.Context) error {
	needed := m.own.progress == sent || len(m.waitingCalls()) > 0
	if !m.own.node.Lists || !needed {
		return nil
	}
	if err := m.directory.CatchUp(ctx); err != nil {
		return err
	}
	m.own.progress = caughtUp
	return nil
}

// introductionErr returns why the last step may not have written this node, read the others, or put
// them into the tables. A peer that is only out of reach makes no container unsafe.
func (m *member) introductionErr() error {
	if tablesHave(m.faults.step) {
		return nil
	}
	return m.faults.step
}

// tablesHave reports whether the tables have what the member has read, after work that ended so.
func tablesHave(err error) bool {
	_, onlyRoutes := errors.AsType[cluster.RoutesError](err)
	return err == nil || onlyRoutes
}

// noteIntroduced stores the node's containers, once a step has put into force what catchUp has read.
func (m *member) noteIntroduced() {
	if m.own.progress != caughtUp || m.introductionErr() != nil {
		return
	}
	m.own.progress = settled
	if err := cluster.FilesIn(m.Store).PutIntroduced(m.config.Name, m.own.workload.Containers); err != nil {
		m.Log.Warn("after a reboot, this node's containers will need the servers to start", "error", err)
	}
}
