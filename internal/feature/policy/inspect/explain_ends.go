package inspect

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/command"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

// end is one end of a connection, as the operator has named it.
type end struct {
	spec.Party
	// addr is set if the name stands for one container or machine.
	addr netip.Addr
	// addrs are all that the end may use. The host has none unless it was named by one.
	addrs []netip.Addr
	// outside says how the end runs outside the policy, if it does.
	outside string
	// domain is set for a machine outside that is known only by this name.
	domain string
	// service names the one that this end is an instance of, and port is that instance's.
	service string
	port    uint16
}

func (e end) String() string { return cmp.Or(e.domain, e.Party.String()) }

func namesJob(name string) bool { return strings.Contains(name, "/") }

// namesWorkload reports whether a name is that of a job or an allocation, and not of a machine.
func namesWorkload(name string) bool {
	_, err := netip.ParseAddr(name)
	return err != nil && name != "host"
}

// endsOutside returns an end for each allocation that runs outside the policy, and whose job is chosen.
func (v View) endsOutside(chosen func(model.Job) bool) (ends []end) {
	for _, o := range v.Outsiders {
		if chosen(o.Job) {
			party := v.Party(spec.Endpoint{Kind: spec.Container, Job: o.Job.Identity()})
			ends = append(ends, end{Party: party, outside: o.How})
		}
	}
	return ends
}

func (v View) runsOutside(allocID string) bool {
	return len(v.endsOutside(func(job model.Job) bool { return job.Alloc == allocID })) > 0
}

// resolve reads "host", an address, the start of a container's ID, or NAMESPACE/JOB with
// or without /GROUP. Such a job need not be running.
func (v View) resolve(name string) ([]end, error) {
	if addr, err := netip.ParseAddr(name); err == nil {
		return v.resolveAddr(addr.Unmap())
	}
	switch {
	case name == "host":
		return []end{{Party: spec.Party{Endpoint: spec.Endpoint{Kind: spec.Host}}}}, nil
	case namesJob(name):
		return v.resolveJob(name)
	}
	return v.resolveContainer(name)
}

func (v View) resolveAddr(addr netip.Addr) ([]end, error) {
	if v.Vacant(addr) {
		return nil, command.Usagef("no running container has %s, so only the host can reach it; name a job instead, as NAMESPACE/JOB", addr)
	}
	return []end{v.endAt(addr)}, nil
}

// endAt returns whoever has one of the addresses, which all belong to one container or machine.
func (v View) endAt(addrs ...netip.Addr) end {
	return end{Party: v.At(addrs[0]), addr: addrs[0], addrs: addrs}
}

// resolveContainer finds the container whose ID is id, or else the only one whose ID starts with it.
func (v View) resolveContainer(id string) ([]end, error) {
	ends := v.endsOutside(func(job model.Job) bool { return id != "" && strings.HasPrefix(job.Alloc, id) })
	for _, m := range v.Members {
		if id == "" || !strings.HasPrefix(m.ContainerID, id) || v.runsOutside(m.ContainerID) {
			continue
		}
		if m.ContainerID == id {
			return []end{v.endAt(m.Addrs...)}, nil
		}
		ends = append(ends, v.endAt(m.Addrs...))
	}
	if len(ends) != 1 {
		return nil, command.Usagef("%d running containers have an ID that starts with %.60q; "+
			"give NAMESPACE/JOB, an address, an allocation's ID or host", len(ends), id)
	}
	return ends, nil
}

// resolveJob returns an end for each running task group that has the name, or else one for
// a job of that name that may yet start. If any of its allocations run outside the policy, no verdict
// holds for the job, and it returns one of those for each group instead.
func (v View) resolveJob(name string) ([]end, error) {
	namespace, rest, _ := strings.Cut(name, "/")
	isNamed := func(job model.Job) bool { return job.Namespace == namespace && hasName(job, rest) }
	if outside := v.endsOutside(isNamed); len(outside) > 0 {
		slices.SortStableFunc(outside, byName)
		return slices.CompactFunc(outside, func(a, b end) bool { return byName(a, b) == 0 }), nil
	}
	var jobs []model.Job
	for _, job := range v.Jobs() {
		job.Alloc = ""
		if isNamed(job) && !slices.Contains(jobs, job) {
			jobs = append(jobs, job)
		}
	}
	if jobs == nil {
		job := parseJob(namespace, rest)
		if job.Namespace == "" || job.ID == "" {
			return nil, command.Usagef("%.60q lacks a namespace or a job; write it like prod/db", name)
		}
		jobs = []model.Job{job}
	}
	var ends []end
	for _, job := range jobs {
		party := v.Party(spec.Endpoint{Kind: spec.Container, Job: job})
		ends = append(ends, end{Party: party, addrs: v.addrsOf(job)})
	}
	slices.SortFunc(ends, byName)
	return ends, nil
}

func byName(a, b end) int { return strings.Compare(a.String(), b.String()) }

// hasName reports whether name is JOB or JOB/GROUP, for a job or the one that launched it.
func hasName(job model.Job, name string) bool {
	root := job.Root()
	return slices.Contains([]string{job.ID, job.ID + "/" + job.Group, root.ID, root.ID + "/" + job.Group}, name)
}

// parseJob reads JOB or JOB/GROUP. The ID of a periodic or dispatched launch has a slash of its own.
func parseJob(namespace, name string) model.Job {
	whole := model.Job{Namespace: namespace, ID: name}
	_, isLaunch := whole.Parent()
	cut := strings.LastIndex(name, "/")
	if cut < 0 || isLaunch {
		return whole
	}
	return model.Job{Namespace: namespace, ID: name[:cut], Group: name[cut+1:]}
}

// addrsOf returns the addresses of a task group's containers, those on this node first.
// One that runs nowhere may start in any subnet of the realm, so each subnet's own address,
// which no container has, stands in for it.
func (v View) addrsOf(job model.Job) []netip.Addr {
	belongs := func(running model.Job) bool { return running.Identity() == job || running.Root() == job }
	var addrs []netip.Addr
	for _, m := range v.Members {
		if belongs(m.Job) {
			addrs = append(addrs, m.Addrs...)
		}
	}
	for _, network := range v.Remote {
		for _, c := range network.Containers {
			if belongs(c.Job) {
				addrs = append(addrs, c.Addrs...)
			}
		}
	}
	if len(addrs) > 0 {
		return addrs
	}
	for _, subnet := range v.Subnets {
		addrs = append(addrs, subnet.Addr())
	}
	return addrs
}
