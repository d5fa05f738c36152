package policy

import (
	"context"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// This file describes the node to nomad-bridge, which puts the views of package inspect together from many nodes.

// NetworkFacts returns those of each of the host's networks, without the containers' lookups.
func NetworkFacts(s desired.Snapshot) (networks []inspect.NetworkFacts) {
	for _, n := range s.Networks {
		networks = append(networks, factsOf(n.Name, realmOfNetwork(s, n.Name)))
	}
	return networks
}

// realmOfNetwork returns the realm that a network would have to itself, or all networks together if that is empty.
func realmOfNetwork(s desired.Snapshot, network string) spec.Realm {
	return realmsWith(s, trialRealm(s, network))[0]
}

func factsOf(network string, realm spec.Realm) inspect.NetworkFacts {
	facts := inspect.NetworkFacts{Name: network, Families: realm.Families, Subnets: realm.Subnets, Gateways: realm.Gateways}
	for _, remote := range realm.Remote {
		facts.Spans = append(facts.Spans, remote.Ranges...)
	}
	for _, m := range realm.Members {
		facts.Containers = append(facts.Containers, inspect.Container{ID: m.ContainerID, Job: m.Job, Addrs: m.Addrs, Lookups: m.Lookups})
	}
	if realm.UsesResolver() {
		facts.Naming = &inspect.Naming{
			Resolvers: realm.Resolvers, NotByName: realm.NotByName, ServiceDomain: realm.ServiceDomain, ServiceRanges: realm.ServiceRanges,
		}
	}
	return facts
}

// OwnServices returns the host's services, less the instances that other nodes of its cluster networks tell of.
func OwnServices(_ context.Context, h *reconcile.Host) ([]model.Service, error) {
	contents, err := h.WholeContents()
	if err != nil {
		return nil, err
	}
	realm := realmOfNetwork(contents.Snapshot, "")
	if realm.ServiceDomain == "" {
		return nil, nil
	}
	addrs, err := hostnet.Addrs()
	if err != nil {
		return nil, err
	}
	known := new(spec.Policy).In(realm, addrs)
	isElsewhere := func(instance netip.AddrPort) bool {
		_, inAnothersSubnet := known.Elsewhere(instance.Addr())
		return inAnothersSubnet || known.At(instance.Addr()).Kind == spec.OtherHost
	}
	all, err := servicesOn(h, realm.ServiceDomain)
	var own []model.Service
	for _, s := range all {
		hadNone := len(s.Instances) == 0
		s.Instances = slices.DeleteFunc(s.Instances, isElsewhere)
		if hadNone || len(s.Instances) > 0 {
			own = append(own, s)
		}
	}
	return own, err
}

// HostFacts returns all that `policy explain` needs of a host.
func (f Feature) HostFacts(ctx context.Context, h *reconcile.Host) (inspect.HostFacts, error) {
	contents, err := h.WholeContents()
	if err != nil {
		return inspect.HostFacts{}, err
	}
	s := contents.Snapshot
	rules := desired.Of(s, desired.Facts{}).Rules
	census := f.census(ctx, h)
	facts := inspect.HostFacts{Firewall: rules.Shared(), Unchecked: census.Failure}
	for _, n := range s.Networks {
		facts.Networks = append(facts.Networks, factsOf(n.Name, withAllLookups(h.Store, realmOfNetwork(s, n.Name))))
	}
	facts.Firewall.Transit = rules.Transit
	facts.Firewall.PortSets = rules.PortSets
	for _, p := range census.Allocations {
		facts.Allocations = append(facts.Allocations, allocationFacts(s, p)...)
	}
	facts.Addrs, err = hostnet.Addrs()
	return facts, err
}

// allocationFacts returns nothing for an allocation that has no network at all.
func allocationFacts(s desired.Snapshot, p model.Placement) (facts []inspect.Allocation) {
	for _, outsider := range (StoredRealm{}).outsiders(Census{Allocations: []model.Placement{p}}) {
		allocation := inspect.Allocation{Outsider: outsider}
		holds := func(n model.Network) bool { return trialRealm(s, n.Name).wayAround(p) == "" }
		if at := slices.IndexFunc(s.Networks, holds); at >= 0 {
			allocation.Network = s.Networks[at].Name
		}
		facts = append(facts, allocation)
	}
	return facts
}
