package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// survey is the cluster's networks, by their names.
type survey map[string]*network

// network is one of them, on all nodes together.
type network struct {
	families []model.Family
	jobs     map[model.Job]bool
	// withoutResolver means that the containers of some node do not ask its agent for names.
	withoutResolver bool
	// nodes has the names of its nodes, by the policy that they have it under. That is zero for none.
	nodes map[inForce][]string
}

// inForce is a policy as a node has it.
type inForce struct {
	origin
	revision string
}

// origin is where a policy comes from: a variable, or else a file that each node has.
type origin struct{ variable, file string }

func (o origin) String() string { return cmp.Or(o.variable, o.file) }

func inForceOf(policy toolcommand.Input) inForce {
	if policy.Variable != "" {
		return inForce{origin{variable: policy.Variable}, policy.Revision}
	}
	return inForce{origin{file: policy.File}, policy.Revision}
}

func (c commands) takeSurvey(ctx context.Context) (survey, error) {
	s := survey{}
	return s, toolcommand.Ask(ctx, c.Program, JobsQuestion, s.add)
}

func (s survey) add(node inquiry.Node, answer Jobs) {
	policies := map[string]inForce{}
	for _, facts := range answer.Networks {
		n := s.network(facts.Name)
		n.families = model.Union(n.families, facts.Families...)
		n.withoutResolver = n.withoutResolver || facts.WithoutResolver
		for _, job := range facts.Jobs {
			n.jobs[job] = true
		}
		policies[facts.Name] = inForce{}
	}
	for _, policy := range answer.Policies {
		policies[policy.Network] = inForceOf(policy)
	}
	for name, policy := range policies {
		n := s.network(name)
		n.nodes[policy] = append(n.nodes[policy], node.Name)
	}
}

func (s survey) network(name string) *network {
	if s[name] == nil {
		s[name] = &network{jobs: map[model.Job]bool{}, nodes: map[inForce][]string{}}
	}
	return s[name]
}

// named returns the name of the network that --network gives, or of all if that is empty. It fails if there is none.
func (s survey) named(name string) ([]string, error) {
	switch {
	case len(s) == 0:
		return nil, errors.New("no node that has answered has a network yet")
	case name == "":
		return slices.Sorted(maps.Keys(s)), nil
	case s[name] == nil:
		return nil, command.Usagef("--network: no node has a network %q; they have %s", name, command.CommaList(slices.Sorted(maps.Keys(s))))
	}
	return []string{name}, nil
}

// nodesOf returns the nodes of some networks, by the policy that they have.
func (s survey) nodesOf(networks []string) map[inForce][]string {
	nodes := map[inForce][]string{}
	for _, name := range networks {
		for policy, names := range s[name].nodes {
			nodes[policy] = append(nodes[policy], names...)
		}
	}
	for policy, names := range nodes {
		slices.Sort(names)
		nodes[policy] = slices.Compact(names)
	}
	return nodes
}

// usual returns the policy that most nodes of some networks have in force. It is zero if none has any.
func (s survey) usual(networks []string) (usual inForce) {
	most := 0
	for policy, names := range s.nodesOf(networks) {
		beatsIt := cmp.Or(len(names)-most, cmp.Compare(fmt.Sprint(policy.origin, policy.revision), fmt.Sprint(usual.origin, usual.revision))) > 0
		if policy.revision != "" && beatsIt {
			usual, most = policy, len(names)
		}
	}
	return usual
}

// under returns the networks whose policy comes from an origin on any node.
func (s survey) under(o origin) (networks []string) {
	for name, n := range s {
		for policy := range n.nodes {
			if policy.origin == o {
				networks = model.Union(networks, name)
			}
		}
	}
	slices.Sort(networks)
	return networks
}

// realmNetworks returns the networks that share a policy with the one that --network gives, or with the only
// policy if that is empty. If there is no policy, they are those that a draft would be tried on.
func (s survey) realmNetworks(name string) ([]string, error) {
	networks, err := s.named(name)
	var origins []origin
	for _, name := range networks {
		if policy := s.usual([]string{name}); policy.revision != "" {
			origins = model.Union(origins, policy.origin)
		}
	}
	switch len(origins) {
	case 0:
		return networks, err
	case 1:
		return s.under(origins[0]), nil
	}
	return nil, command.Usagef("the cluster has %d policies in force; choose one with --network", len(origins))
}

// realm returns one that has the jobs of some networks, without their addresses.
func (s survey) realm(networks []string) (realm spec.Realm) {
	jobs := map[model.Job]bool{}
	for _, name := range networks {
		realm.Families = model.Union(realm.Families, s[name].families...)
		maps.Copy(jobs, s[name].jobs)
		if s[name].withoutResolver {
			realm.WithoutResolver = append(realm.WithoutResolver, name)
		}
	}
	slices.Sort(realm.Families)
	var remote model.RemoteNetwork
	for _, job := range slices.SortedFunc(maps.Keys(jobs), compareJobs) {
		remote.Containers = append(remote.Containers, model.Container{Job: job})
	}
	realm.Remote = []model.RemoteNetwork{remote}
	return realm
}

func compareJobs(a, b model.Job) int {
	return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.ID, b.ID), cmp.Compare(a.Group, b.Group))
}
