package registry

import (
	"context"
	"errors"
	"maps"
	"testing"
	"testing/synctest"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/nomadtest"
)

// knownClients are those of one server. Its list leaves out the ones that are false.
type knownClients map[string]bool

func (k knownClients) NodeIDs(context.Context) (map[string]bool, error) { return maps.Clone(k), nil }

func (k knownClients) KnowsNode(_ context.Context, id string) (bool, error) {
	_, known := k[id]
	return known, nil
}

// duringCall is a store in which something happens while a roll call waits for its answers.
type duringCall struct {
	*nomadtest.Memory
	happen func()
}

func (d duringCall) List(ctx context.Context, prefix string) (map[string]uint64, error) {
	d.happen()
	return d.Memory.List(ctx, prefix)
}

func TestOnlyAForgottenAndSilentNodeIsReleased(t *testing.T) {
	const client, another = "11111111-2222-4333-8444-555555555555", "99999999-2222-4333-8444-555555555555"
	type scene struct {
		*Roll
		store *nomadtest.Memory
		node  *topology.Node
		// agent is the node's own directory.
		agent *Directory
	}
	whileCalled := func(happen func(scene)) func(scene) {
		return func(s scene) { s.Store = duringCall{s.store, func() { happen(s) }} }
	}
	answer := func(s scene) { must(t, s.agent.Answer(t.Context(), s.node.Subnets[0])) }
	write := func(s scene) { hold(t, s.agent, *s.node, nil) }
	writeBack := func(s scene) {
		must(t, s.agent.write(t.Context(), s.agent.entries[s.NodePath(s.node.Subnets[0])].latest.record))
	}
	becomeAnother := func(s scene) {
		later := *s.node
		later.Client = another
		hold(t, s.agent, later, nil)
	}
	for what, c := range map[string]struct {
		alter    func(scene)
		departed int
	}{
		"forgotten and silent":         {func(scene) {}, 1},
		"merely down":                  {func(s scene) { s.Nearest, s.Leader = knownClients{client: true}, knownClients{client: true} }, 0},
		"left out of the list":         {func(s scene) { s.Nearest, s.Leader = knownClients{client: false}, knownClients{client: false} }, 0},
		"unknown to a lagging server":  {func(s scene) { s.Leader = knownClients{client: true} }, 0},
		"its agent answers":            {whileCalled(answer), 0},
		"it writes during the call":    {whileCalled(write), 0},
		"its record is written back":   {whileCalled(writeBack), 1},
		"it has a new client by now":   {becomeAnother, 0},
		"no client":                    {func(s scene) { s.node.Client = "" }, 0},
		"a client without a receipt":   {func(s scene) { s.node.Client = another }, 0},
		"the former holder's receipt":  {func(s scene) { s.node.ID = "next" }, 0},
		"rebuilt servers":              {func(s scene) { clear(s.store.Versions) }, 0},
		"a restore that a server lags": {func(s scene) { s.AnyServer, s.Store = s.store, nomadtest.NewMemory() }, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			store, node := nomadtest.NewMemory(), newNode(1)
			node.Subnets, node.Client = fourSlots.SubnetsAt(1), client
			roll := Roll{Registry: registry(store, fourSlots, 1), Leader: knownClients{client: true}, Nearest: knownClients{client: true}}
			if known, err := roll.Confirm(t.Context(), node); !known {
				t.Fatalf("the client is not confirmed: %v", err)
			}
			roll.Leader, roll.Nearest = knownClients{}, knownClients{}
			agent := Open(registry(store, fourSlots, 2), nil)
			hold(t, agent, node, nil)
			c.alter(scene{&roll, store, &node, agent})
			released, err := roll.ReleaseDeparted(t.Context(), []topology.Node{node})
			if errors.Is(err, nomad.ErrConflict) {
				err = nil
			}
			must(t, agent.Refresh(t.Context()))
			if left := agent.Nodes(); err != nil || len(released) != c.departed || len(left) != 1-c.departed {
				t.Errorf("%s: released %v and left %v, want %d released: %v", what, released, left, c.departed, err)
			}
		})
	}
}

func TestClientThatTheLeaderLacksGetsNoReceipt(t *testing.T) {
	store, node := nomadtest.NewMemory(), newNode(1)
	node.Subnets, node.Client = fourSlots.SubnetsAt(1), "11111111-2222-4333-8444-555555555555"
	roll := Roll{Registry: registry(store, fourSlots, 1), Leader: knownClients{}, Nearest: knownClients{node.Client: true}}
	if known, err := roll.Confirm(t.Context(), node); known || err != nil || len(store.Versions) > 0 {
		t.Errorf("known is %v, and the store has %v: %v", known, store.Versions, err)
	}
}
