package catalog

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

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
	// Via is zero unless At is a mapped port whose container this node knows.
	Via Via `json:"via,omitzero"`
}

// Via is the container's port behind a mapped one.
type Via struct {
	To netip.AddrPort `json:"to"`
	// Network is empty for a container of this node. Otherwise it names the cluster network that leads there.
	Network string `json:"network,omitempty"`
}

func (i Instance) fit() bool { return i.State.TakesTraffic() }

// inFamily counts an instance that has no address to IPv4, so that its service has an address that refuses.
func (i Instance) inFamily(family model.Family) bool {
	return i.At.Addr().Is6() == (family == model.IPv6)
}

// Obstacle says why no connection can be sent to the instance, or returns "". Any job can register any
// address, and must not lead containers to the host's loopback by that.
func (i Instance) Obstacle() string {
	switch {
	case !i.At.Addr().IsValid():
		return "it is registered by a name, and not by an address"
	case i.At.Port() == 0:
		return "it has no port"
	case !i.At.Addr().IsGlobalUnicast() && !i.Via.To.IsValid():
		return "its address is not one that is routed"
	case slices.Contains(model.RoutedMetadataAddrs(), i.At.Addr()):
		return "its address is that of a cloud's metadata service"
	}
	return ""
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
	// Omitted counts the instances that are beyond a limit.
	Omitted int `json:"omitted,omitempty"`
	// GoneSince is when it lost its last instance. It is zero while it has one.
	GoneSince time.Time `json:"goneSince,omitzero"`
}

// Counted returns the instances that get traffic. If none is fit for it, all get it: a fault in a check
// should not take down a service that still works.
func (s Service) Counted() []Instance {
	isUnfit := func(i Instance) bool { return !i.fit() }
	isMixed := slices.ContainsFunc(s.Instances, Instance.fit) && slices.ContainsFunc(s.Instances, isUnfit)
	if !isMixed {
		return s.Instances
	}
	return slices.DeleteFunc(slices.Clone(s.Instances), isUnfit)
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
	anyFit := slices.ContainsFunc(s.Instances, Instance.fit)
	countsInFamily := func(i Instance) bool { return (i.fit() || !anyFit) && i.inFamily(family) }
	leadsSomewhere := len(s.Instances) == 0 || slices.ContainsFunc(s.Instances, countsInFamily)
	return addr, addr.IsValid() && leadsSomewhere
}

// Equal reports whether both are the same in everything.
func (s Service) Equal(o Service) bool {
	sameCounts := s.Omitted == o.Omitted && s.GoneSince.Equal(o.GoneSince)
	return s.Name == o.Name && sameCounts && slices.Equal(s.Addrs, o.Addrs) && slices.Equal(s.Instances, o.Instances)
}
