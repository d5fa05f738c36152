package catalog

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Name identifies a service, in Nomad's own spelling.
type Name struct {
	Namespace string `json:"namespace"`
	Service   string `json:"service"`
}

// String returns the name as it stands before the domain, like "api.prod".
func (n Name) String() string { return n.Service + "." + n.Namespace }

// Compare sorts by namespace, and then by service.
func (n Name) Compare(o Name) int {
	return cmp.Or(cmp.Compare(n.Namespace, o.Namespace), cmp.Compare(n.Service, o.Service))
}

// State says whether an instance should get traffic.
type State string

// The states. The zero value is not ready.
const (
	// Ready means that its checks pass.
	Ready State = "ready"
	// Unchecked means that it has no checks.
	Unchecked State = "unchecked"
	// Unwatched means that its node has no agent, so nobody tells the results of its checks.
	Unwatched State = "unwatched"
	// NotReady means that its checks have not passed yet, or fail.
	NotReady State = "not-ready"
)

// TakesTraffic reports whether nothing is known against an instance in this state.
func (s State) TakesTraffic() bool { return s == Ready || s == Unchecked || s == Unwatched }

// Instance is one registration of a service.
type Instance struct {
	// At is the address and port as registered. The port is 0 if the service has none.
	At  netip.AddrPort `json:"at"`
	Job model.Job      `json:"job"`
	// Node is the ID of the Nomad client that runs it.
	Node  string `json:"node"`
	State State  `json:"state"`
	// Reason says why it is not ready, as far as this node knows.
	Reason string `json:"reason,omitempty"`
	// NoShutdownDelay means that its task is known to be stopped as soon as it is deregistered, which
	// is before the nodes have stopped sending to it.
	NoShutdownDelay bool `json:"noShutdownDelay,omitempty"`
}

// Compare sorts by address, and then by allocation.
func (i Instance) Compare(o Instance) int {
	return cmp.Or(i.At.Compare(o.At), cmp.Compare(i.Job.Alloc, o.Job.Alloc))
}

// Service is a name with all that is known of it. Nobody changes its slices.
type Service struct {
	Name
	// Addrs are this node's addresses for it, at most one of each family. A service gets one with its first
	// instance of that family.
	Addrs     []netip.Addr `json:"addrs"`
	Instances []Instance   `json:"instances"`
}

// Counted returns the instances that get traffic. If none is fit for it, all get it: a fault in a check
// should not take down a service that still works.
func (s Service) Counted() []Instance {
	fit := slices.DeleteFunc(slices.Clone(s.Instances), func(i Instance) bool { return !i.State.TakesTraffic() })
	if len(fit) == 0 {
		return s.Instances
	}
	return fit
}

// Addr returns the service's address of a family. It is not valid if there is none.
func (s Service) Addr(family model.Family) netip.Addr {
	for _, addr := range s.Addrs {
		if model.FamilyOf(addr) == family {
			return addr
		}
	}
	return netip.Addr{}
}

// Answer returns the address that a client of a family is to be told. There is none if only instances of
// the other family get traffic. A service with no instance keeps its answers, so that no client caches their absence.
func (s Service) Answer(family model.Family) (addr netip.Addr, ok bool) {
	addr = s.Addr(family)
	counted := s.Counted()
	inFamily := func(i Instance) bool { return model.FamilyOf(i.At.Addr()) == family }
	leadsSomewhere := len(counted) == 0 || slices.ContainsFunc(counted, inFamily)
	return addr, addr.IsValid() && leadsSomewhere
}

// Equal reports whether both are the same in everything.
func (s Service) Equal(o Service) bool {
	return s.Name == o.Name && slices.Equal(s.Addrs, o.Addrs) && slices.Equal(s.Instances, o.Instances)
}
