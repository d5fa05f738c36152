package member

import (
	"errors"
	"slices"
	"testing"
	"time"

	"nomad-bridge-cni/internal/feature/cluster/topology"
)

func TestTheWaitForPeersEndsWithTheirNames(t *testing.T) {
	m := &member{}
	m.policyLookedAt = true
	m.mesh.Peers = []topology.Node{{Name: "up", Release: "2.0.0", Lists: true}, {Name: "down", Release: "2.0.0"}}

	if _, ready := m.replyTo(&call{at: time.Now().Add(time.Hour)}); ready {
		t.Error("a call does not wait for a peer's list")
	}
	overdue := &call{at: time.Now().Add(-peersWait)}
	if reply, ready := m.replyTo(overdue); !ready || reply.Failure != "" || !slices.Equal(reply.Silent, []string{"down"}) {
		t.Errorf("after the wait the reply is %+v, %t", reply, ready)
	}
	m.faults.chores = errors.New("the roll call cannot be answered")
	if reply, _ := m.replyTo(overdue); reply.Failure != "" {
		t.Errorf("a chore has failed the call: %s", reply.Failure)
	}
	m.faults.step = errors.New("no servers")
	if reply, _ := m.replyTo(overdue); reply.Failure == "" {
		t.Error("a step that has failed is reported as done")
	}
}
