package registry

import (
	"context"
	"maps"
	"testing"
	"testing/synctest"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/nomad/nomadtest"
)

// knownClients are those of one server. Its list leaves out the ones that are false.
type knownClients map[string]bool

func (k knownClients) NodeIDs(context.Context) (map[string]bool, error) { return maps.Clone(k), nil }

func (k knownClients) KnowsNode(_ context.Context, id string) (bool, error) {
	_, known := k[id]
	return known, nil
}

// answering is a store in which an agent answers each roll call.
type answering struct {
	*nomadtest.Memory
	answerPath string
}

func (a answering) List(ctx context.Context, prefix string) (map[string]uint64, error) {
	if _, err := a.Put(ctx, a.answerPath, nil); err != nil {
		return nil, err
	}
	return a.Memory.List(ctx, prefix)
}

func TestOnlyAForgottenAndSilentNodeHasDeparted(t *testing.T) {
	const client, another = "11111111-2222-4333-8444-555555555555", "99999999-2222-4333-8444-555555555555"
	type scene struct {
		*Roll
		store *nomadtest.Memory
		node  *topology.Node
	}
	for what, c := range map[string]struct {
		alter    func(scene)
		departed int
	}{
		"forgotten and silent":         {func(scene) {}, 1},
		"merely down":                  {func(s scene) { s.Nearest, s.Leader = knownClients{client: true}, knownClients{client: true} }, 0},
		"left out of the list":         {func(s scene) { s.Nearest, s.Leader = knownClients{client: false}, knownClients{client: false} }, 0},
		"unknown to a lagging server":  {func(s scene) { s.Leader = knownClients{client: true} }, 0},
		"its agent answers":            {func(s scene) { s.Store = answering{s.store, s.answerPath(s.node.Subnets[0])} }, 0},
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
			c.alter(scene{&roll, store, &node})
			departed, err := roll.Departed(t.Context(), []topology.Node{node})
			if err != nil || len(departed) != c.departed {
				t.Errorf("%s: got %v, want %d nodes: %v", what, departed, c.departed, err)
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
