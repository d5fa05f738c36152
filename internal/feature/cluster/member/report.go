package member

import (
	"errors"
	"log/slog"
	"slices"
	"time"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad"
)

// faults is what is wrong, as each part of the member last found it.
type faults struct {
	// step and chores are the two results of the last step.
	step, chores error
	// settings is why the node goes by other settings than their variable has.
	settings error
	// overlap is a network of the host that the conflist's ranges overlap.
	overlap error
	// namespace says that the cluster runs in a namespace that does not exist.
	namespace error
	// journal, policy and socket are why the member cannot hear of the other nodes, of the policy's variable, and of calls.
	journal, policy, socket error
}

// all returns them in the order in which they are reported. Any may be nil.
func (f faults) all() []error {
	return []error{f.settings, f.step, f.chores, f.overlap, f.journal, f.policy, f.socket, f.namespace}
}

// report logs each problem when it begins, and keeps the network's status file.
func (m *member) report() {
	next := cluster.Status{Network: m.config.Name, Joined: m.mesh.Self.Subnets != nil, Changed: time.Now(), Problems: m.problems()}
	if m.directory == nil {
		stored, _ := cluster.FilesIn(m.Store).Membership(m.config.Name) // agree reports any fault
		next.Joined = stored != nil
	}
	var old []topology.Problem
	if m.status != nil {
		old = m.status.Problems
		if m.status.Joined == next.Joined && slices.EqualFunc(old, next.Problems, topology.Problem.Repeats) {
			return
		}
	}
	for _, p := range next.Problems {
		if !slices.ContainsFunc(old, p.Repeats) {
			m.Log.Warn(p.Cause, "problem", p.Kind, "fix", p.Fix)
		}
	}
	if len(old) > 0 && len(next.Problems) == 0 {
		m.Log.Info("the cluster network has no more problems")
	}
	m.status = &next
	setHealth(m.Agent, next)
	warn(m.Log, "cannot write the network's status", next.Write())
	m.NoteActivity()
}

func (m *member) problems() []topology.Problem {
	const most = 20
	problems := []topology.Problem{}
	add := func(p topology.Problem) {
		if len(problems) < most && !slices.ContainsFunc(problems, p.Repeats) {
			problems = append(problems, p)
		}
	}
	for _, err := range append(m.faults.all(), m.changeProblem()) {
		if err != nil {
			add(m.withReleaseHint(problemOf(err)))
		}
	}
	if m.local.omitted > 0 {
		add(topology.Problemf(topology.VariableProblem, "run fewer jobs on this node, or give them shorter names",
			"%d containers do not fit into this node's variable, so other nodes take them for unknown", m.local.omitted))
	}
	if followsLedger(m.own.node) && m.link != nil && m.link.omittedAddrs > 0 {
		add(topology.Problemf(topology.HostProblem, "remove some, since a container that uses one of them is not judged by its job",
			"the host has %d addresses more than other nodes can be told of", m.link.omittedAddrs))
	}
	if p := policyMismatch(m.mesh); p != nil {
		add(*p)
	}
	for _, peer := range m.mesh.Peers {
		for _, subnet := range peer.Subnets {
			if overlay.PathTo(m.mesh.Membership, peer, subnet) == overlay.NoPath {
				add(topology.Problemf(topology.PathProblem, overlay.NoPathFix(m.mesh.Membership, peer),
					"there is no way to %s of node %q at %v", subnet, peer.Name, peer.Addrs))
			}
		}
	}
	if m.directory != nil {
		for _, p := range m.directory.Problems() {
			add(p)
		}
	}
	return problems
}

// policyMismatch returns the problem that only some nodes are under a policy, or nil.
func policyMismatch(m topology.Mesh) *topology.Problem {
	const fix = `give "policyFile" to every node or to none, and reload their agents`
	for _, peer := range m.Peers {
		switch {
		case peer.IsRelease110() || peer.Policy == m.Self.Policy:
		case peer.Policy:
			return new(topology.Problemf(topology.PolicyProblem, fix,
				"node %q is under a policy and this one is not, so nothing limits this node's containers among themselves", peer.Name))
		default:
			return new(topology.Problemf(topology.PolicyProblem, fix,
				"node %q is under no policy, so its containers can use each other's addresses", peer.Name))
		}
	}
	return nil
}

func isProblem(err error) bool {
	_, ok := errors.AsType[topology.Problem](err)
	return ok
}

// problemOf words any error of a cluster network for the operator.
func problemOf(err error) topology.Problem {
	if p, ok := errors.AsType[topology.Problem](err); ok {
		return p
	}
	message := cnierr.Message(err)
	if errors.Is(err, nomad.ErrUnreachable) || errors.Is(err, nomad.ErrConflict) {
		const fix = "check the Nomad agent and its servers, without which this node keeps the peers that it knows"
		return topology.Problem{Kind: topology.ServersProblem, Cause: message, Fix: fix}
	}
	p := topology.Problem{Kind: topology.HostProblem}
	if _, ok := errors.AsType[nomad.ConfigError](err); ok {
		p.Kind = topology.AccessProblem
	}
	p.Cause, p.Fix = cnierr.CauseAndFix(message, "remove that cause, and the agent tries again")
	return p
}

func warn(log *slog.Logger, what string, err error) {
	if err != nil {
		log.Warn(what, "error", cnierr.Message(err))
	}
}
