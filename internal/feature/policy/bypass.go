package policy

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// Bypass is an allocation that runs outside a policy which limits its namespace.
type Bypass struct {
	// File is that of the policy.
	File string
	Job  model.Job
	// How says in words which way the allocation takes instead.
	How string
}

// Bypasses returns the allocations that run outside a policy which limits their namespace. Where
// several policies limit it, it is enough to run under one of them.
func (p Part) Bypasses(allocations []model.Placement) (bypasses []Bypass, err error) {
	policies := map[string]*spec.Policy{}
	for _, d := range p.Realms {
		if len(d.Networks) == 0 {
			continue
		}
		policies[d.File], err = tables.Parse(d.File, d.Text)
		if err != nil {
			return nil, err
		}
	}
	for _, allocation := range allocations {
		bypasses = append(bypasses, p.bypassesBy(allocation, policies)...)
	}
	return bypasses, nil
}

// bypassesBy takes the policies in force, by their files.
func (p Part) bypassesBy(allocation model.Placement, policies map[string]*spec.Policy) (bypasses []Bypass) {
	for _, d := range p.Realms {
		policy := policies[d.File]
		if policy == nil || !policy.LimitsNamespace(allocation.Job.Namespace) {
			continue
		}
		how := d.wayAround(allocation)
		if how == "" {
			return nil
		}
		if !policy.LetsOutside(allocation.Job) {
			bypasses = append(bypasses, Bypass{File: d.File, Job: allocation.Job, How: how})
		}
	}
	return bypasses
}

// outsiders returns the allocations of a census whose packets get round the realm.
func (d StoredRealm) outsiders(census Census) (outsiders []inspect.Outsider) {
	for _, p := range census.Allocations {
		if how := d.wayAround(p); how != "" {
			outsiders = append(outsiders, inspect.Outsider{Job: p.Job, How: describeAllocation(p.Job) + ": " + how})
		}
	}
	return outsiders
}

// noNetwork is the mode in which a group or a task has only its loopback link.
const noNetwork = "none"

// wayAround says how an allocation's packets get round the realm, or returns "" if none do.
func (d StoredRealm) wayAround(p model.Placement) string {
	usesGroups := false
	for _, task := range slices.Sorted(maps.Keys(p.TaskModes)) {
		mode := p.TaskModes[task]
		joinsSibling := strings.HasPrefix(mode, "task:") // This is how the podman driver names a task of the same group.
		switch {
		case mode == "":
			usesGroups = true
		case mode != noNetwork && !joinsSibling:
			return fmt.Sprintf("its task %q has network_mode %q, which overrides the group's network", task, mode)
		}
	}
	mode := strings.ToLower(p.GroupMode)
	network, isCNI := strings.CutPrefix(mode, "cni/")
	if mode == "bridge" {
		network, isCNI = conflist.NomadNetwork, true
	}
	switch {
	case !usesGroups || mode == noNetwork:
		return ""
	case mode == "":
		return "its group has no network block, so it is on Docker's own bridge or the host's network"
	case !isCNI:
		return fmt.Sprintf("its group has the network mode %q, so it is on Docker's own bridge or the host's network", mode)
	case d.Network(network) == nil:
		return fmt.Sprintf("its group has the network mode %q, and that network is not under this policy", mode)
	}
	return ""
}

func describeAllocation(job model.Job) string {
	return fmt.Sprintf("allocation %s of %s", job.Alloc, nameOf(job))
}

func nameOf(job model.Job) string { return spec.Endpoint{Kind: spec.Container, Job: job}.String() }
