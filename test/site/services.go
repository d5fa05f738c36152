package site

import (
	"encoding/json"
	"fmt"
	"slices"

	"nomad-bridge-cni/test/agent"
)

// Service is one in `services --json`.
type Service struct {
	Namespace, Service string
	Addresses          []string
	Instances          []Instance
}

// Instance is one of a Service.
type Instance struct {
	Address, State, Reason string
	Job                    struct{ ID, Alloc string }
	Traffic                bool
}

// Service returns what the node has in force for a name like "api.prod". It is zero if there is no such service.
func (n *Node) Service(name string) Service {
	n.h.T.Helper()
	var list struct{ Services []Service }
	out, _ := n.Program(Plugin, "services", "--json", name).Output() // It fails for a name that it does not know.
	if json.Unmarshal(out, &list) != nil || len(list.Services) == 0 {
		return Service{}
	}
	return list.Services[0]
}

// AwaitStates waits until a service's instances are in these states, in any order, and returns it.
func (n *Node) AwaitStates(name string, states ...string) (s Service) {
	n.h.T.Helper()
	agent.Wait(n.h, func() error {
		s = n.Service(name)
		var got []string
		for _, i := range s.Instances {
			got = append(got, i.State)
		}
		if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(states))) {
			return fmt.Errorf("on %s, %s has %+v, want %q", n.Name, name, s.Instances, states)
		}
		return nil
	})
	return s
}
