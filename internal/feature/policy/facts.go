package policy

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// This file describes the node to nomad-bridge, which puts the views of package inspect together from many nodes.

// NetworkFacts returns those of each of the host's networks.
func NetworkFacts(s desired.Snapshot) (networks []inspect.NetworkFacts) {
	for _, n := range s.Networks {
		realm := realmsWith(s, trialRealm(s, n.Name))[0]
		facts := inspect.NetworkFacts{Name: n.Name, Families: realm.Families, Subnets: realm.Subnets, Gateways: realm.Gateways}
		for _, remote := range realm.Remote {
			facts.Spans = append(facts.Spans, remote.Ranges...)
		}
		for _, m := range realm.Members {
			facts.Containers = append(facts.Containers, inspect.Container{ID: m.ContainerID, Job: m.Job, Addrs: m.Addrs})
		}
		networks = append(networks, facts)
	}
	return networks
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
	facts := inspect.HostFacts{Networks: NetworkFacts(s), Firewall: rules.Shared(), Unchecked: census.Failure}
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
