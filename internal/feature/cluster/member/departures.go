package member

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/local"
)

// A node is released without an operator once Nomad has forgotten its client, and its agent does not answer.
// The token need not have the right for that, so whatever fails here is no problem of the network's.
// The loops run beside the member, since a roll call takes seconds.

const (
	// lookTime is about how often one node of a small cluster lists Nomad's clients.
	lookTime = 30 * time.Second
	// confirmTime is how often a node makes sure that the servers still know its own client.
	confirmTime = 10 * time.Minute
)

// departures is what the member shares with the loops that ask about Nomad's clients.
type departures struct {
	// seen is what the member knew after its last step, or nil before the first.
	seen atomic.Pointer[standing]
	// confirmNow and lookNow wake the loops.
	confirmNow, lookNow chan struct{}
	// clients gets the ID of this node's client as the servers know it, or "".
	clients chan string
	// nodesHidden means that the token could not list Nomad's clients at the last look.
	nodesHidden atomic.Bool
}

// standing is a node's place among the others.
type standing struct {
	// self has no subnets unless the servers have it.
	self topology.Node
	// nodes are all that hold subnets: this one, its peers, and those that another has superseded.
	nodes []topology.Node
	// cluster has the settings in force.
	cluster topology.Cluster
	// needsRoom means that the node has no subnet, because other nodes have all that it could take.
	needsRoom bool
}

func newDepartures() *departures {
	return &departures{
		confirmNow: make(chan struct{}, 1),
		lookNow:    make(chan struct{}, 1),
		clients:    make(chan string),
	}
}

// ownClient returns the ID to publish. That of an earlier process holds until the servers have been asked.
func (m *member) ownClient() string {
	if m.clientID == nil {
		return m.mesh.Self.Client
	}
	return *m.clientID
}

// shareStanding passes the outcome of a step to the loops.
func (m *member) shareStanding() {
	d := m.departures
	now := standing{self: m.mesh.Self}
	if m.directory != nil {
		problem, _ := errors.AsType[topology.Problem](m.faults.step)
		now.needsRoom = m.own.subnets == nil && problem.Kind == topology.SubnetProblem
		now.cluster = m.inForce.Cluster
		now.nodes = m.directory.SharedNodes()
	}
	before := d.seen.Swap(&now)
	if before == nil {
		before = &standing{}
	}
	if !slices.Equal(now.self.Subnets, before.self.Subnets) {
		pace.Wake(d.confirmNow)
	}
	if now.needsRoom && !before.needsRoom {
		pace.Wake(d.lookNow)
	}
}

// withReleaseHint adds to the problem of a full range that a right would have freed some of it.
func (m *member) withReleaseHint(p topology.Problem) topology.Problem {
	isFull := p.Kind == topology.SubnetProblem && m.directory != nil && len(m.directory.SharedNodes()) >= m.inForce.Slots()
	if isFull && m.departures.nodesHidden.Load() {
		p.Fix += `; with node { policy = "read" } in the token's policy, nodes that Nomad has forgotten are released without you`
	}
	return p
}

// withRoll runs f over a connection of its own.
func withRoll(ctx context.Context, n *config.Network, f func(context.Context, registry.Roll) error) error {
	client, err := connect(cluster.SettingsOf(n))
	if err != nil {
		return err
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	return f(ctx, registry.Roll{Registry: Registry(client, n), Leader: client, Nearest: client.AnyServer()})
}

// confirmClient tells the member which of Nomad's clients this machine is, until ctx ends.
func (d *departures) confirmClient(ctx context.Context, n *config.Network) {
	// The client may start after the agent, or may have yet to register.
	retry := pace.Backoff{First: time.Second, Longest: confirmTime}
	failures := 0
	pace.Runner{Wake: d.confirmNow, Period: confirmTime}.Run(ctx, func(bool) pace.Next {
		seen := d.seen.Load()
		if seen == nil || seen.self.Subnets == nil {
			return pace.Next{}
		}
		id, err := confirmedClient(ctx, n, seen.self)
		hidden := errors.Is(err, nomad.ErrNodesHidden)
		if err == nil || hidden {
			send(ctx, d.clients, id)
		}
		if id != "" || hidden {
			failures = 0
			return pace.Next{}
		}
		pause := retry.Pause(failures)
		failures++
		return pace.Next{Due: time.Now().Add(pause)}
	})
}

// confirmedClient returns "" unless the servers know the machine's client. One that has stopped counts until
// they forget it. A machine whose agent outlives that is no client any more, and stays until it is released by hand.
func confirmedClient(ctx context.Context, n *config.Network, self topology.Node) (id string, err error) {
	if running := local.RunningNodeID(); running != "" {
		self.Client = running
	}
	if !nomad.IsNodeID(self.Client) {
		return "", nil
	}
	err = withRoll(ctx, n, func(ctx context.Context, roll registry.Roll) error {
		known, err := roll.Confirm(ctx, self)
		if known {
			id = self.Client
		}
		return err
	})
	return id, err
}

// releaseDeparted frees the subnets of the nodes that are gone, until ctx ends. The member hears of that
// from the journal, as all others do.
func (d *departures) releaseDeparted(ctx context.Context, n *config.Network, log *slog.Logger) {
	d.takeTurns(ctx, func(seen standing) {
		var released []topology.Node
		err := withRoll(ctx, n, func(ctx context.Context, roll registry.Roll) (err error) {
			roll.Cluster = seen.cluster
			released, err = roll.ReleaseDeparted(ctx, seen.others())
			return err
		})
		d.nodesHidden.Store(errors.Is(err, nomad.ErrNodesHidden))
		for _, node := range released {
			log.Info("released a node that Nomad has forgotten", "node", node.Name, "subnets", node.Subnets)
		}
	})
}

// takeTurns calls look so seldom that all nodes together do so about once in lookTime, without agreeing on
// who is next. A node that needs room looks at once, and then as often as all the others together.
func (d *departures) takeTurns(ctx context.Context, look func(standing)) {
	const leastPause = 5 * time.Second
	// credit starts at random, so that nodes which start together do not look together. A look costs 1.
	credit := rand.Float64() //nolint:gosec // this only spreads load
	start := time.Now()
	pace.Runner{Wake: d.lookNow, Period: lookTime}.Run(ctx, func(woken bool) pace.Next {
		seen := d.seen.Load()
		justStarted := !woken && time.Since(start) < lookTime
		if seen == nil || justStarted {
			return pace.Next{}
		}
		credit += seen.share()
		if credit < 1 && !woken {
			return pace.Next{}
		}
		credit = max(0, credit-1)
		look(*seen)
		return pace.Next{NotBefore: time.Now().Add(leastPause)}
	})
}

// others returns the nodes without this one.
func (s standing) others() []topology.Node {
	return keep(s.nodes, func(n topology.Node) bool { return n.ID != s.self.ID })
}

// share returns how much of a look falls to this node in each lookTime.
func (s standing) share() float64 {
	// Each look lists all clients, so a large cluster looks less often: every five minutes with 5,000 nodes.
	const peersPerLookTime = 550
	peers := max(1, len(s.nodes)-1)
	ofCluster := 1 / float64(1+peers/peersPerLookTime)
	isOtherClient := func(n topology.Node) bool { return n.Client != "" && n.ID != s.self.ID }
	switch {
	case s.needsRoom:
		return ofCluster
	case s.self.Subnets == nil || !slices.ContainsFunc(s.nodes, isOtherClient):
		return 0
	}
	return ofCluster / float64(peers)
}
