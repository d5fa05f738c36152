package member

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/pace"
)

// countLooks returns how often some agents with the same standing list Nomad's clients in all.
func countLooks(t *testing.T, agents int, s standing, during time.Duration) int {
	var looks atomic.Int64
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), during)
		defer cancel()
		var running sync.WaitGroup
		for range agents {
			d := newDepartures()
			d.seen.Store(&s)
			if s.needsRoom {
				pace.Wake(d.lookNow)
			}
			running.Go(func() { d.takeTurns(ctx, func(standing) { looks.Add(1) }) })
		}
		running.Wait()
	})
	return int(looks.Load())
}

func TestLooksDoNotGrowWithTheCluster(t *testing.T) {
	self := topology.Node{ID: "self", Subnets: make([]netip.Prefix, 1)}
	clients := func(count int) []topology.Node {
		nodes := append(make([]topology.Node, count), self)
		nodes[0].Client = "some"
		return nodes
	}
	const hour = time.Hour + time.Second
	for _, c := range []struct {
		what        string
		agents      int
		standing    standing
		during      time.Duration
		least, most int
	}{
		{"the survivor of two nodes", 1, standing{self: self, nodes: clients(1)}, lookTime + time.Second, 1, 1},
		{"ten nodes", 10, standing{self: self, nodes: clients(9)}, hour, 120, 145},
		{"a hundred nodes", 100, standing{self: self, nodes: clients(99)}, hour, 95, 200},
		{"a thousand nodes", 1000, standing{self: self, nodes: clients(999)}, hour, 10, 130},
		{"nodes without clients", 10, standing{self: self, nodes: make([]topology.Node, 9)}, hour, 0, 0},
		{"a node that needs room", 1, standing{self: self, nodes: clients(1024), needsRoom: true}, time.Second, 1, 1},
	} {
		if got := countLooks(t, c.agents, c.standing, c.during); got < c.least || got > c.most {
			t.Errorf("%s: %d looks in %s, want %d to %d", c.what, got, c.during, c.least, c.most)
		}
	}
}
