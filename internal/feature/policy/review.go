package policy

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// review ends the tracked connections that the tables would no longer allow.
//
// It walks the connection table, which is slow, so it runs after the host lock. Containers start
// and policies change meanwhile. So it first only lists the connections that look forbidden, then
// reads the ledger again, and ends those that still are. A container's record is stored before its
// first packet, so that second reading knows the owner of every connection on the list. Reviews
// take no lock against each other: see settle.
type review struct {
	snapshot desired.Snapshot
	realms   []spec.Realm
	failure  model.Failure

	// all says that any connection may be forbidden now. Otherwise only those of the addresses in
	// left and demoted are judged.
	all bool
	// left has the addresses that have lost their container. Each maps to the veth of the container
	// that has it now, or to "".
	left map[netip.Addr]string
	// demoted are the addresses on other nodes that may do less than before.
	demoted map[netip.Addr]bool
	// done says that the review has run.
	done bool
	// succeeded says that it has run without an error.
	succeeded bool
}

// newReview returns a review with nothing to do yet. If an earlier call was interrupted, it may have
// left its own review unfinished, so this one judges all connections.
func newReview(s desired.Snapshot, realms []spec.Realm, failure model.Failure, interrupted bool) *review {
	return &review{
		snapshot: s, realms: realms, failure: failure,
		all: interrupted, left: map[netip.Addr]string{}, demoted: map[netip.Addr]bool{},
	}
}

// add takes in what a change of the tables has done. If there is work, it returns the task, and does
// so each time: a transaction may write the tables several times, and drops the tasks of a write that
// fails. The first task to run does the work of all.
func (r *review) add(h *reconcile.Host, found tables.Findings) []model.Task {
	r.all = r.all || found.Outdated
	maps.Copy(r.demoted, found.Demoted)
	for _, addr := range found.Left {
		// A teardown deletes its own addresses' connections: see ReleaseAddrs.
		inTeardown := slices.ContainsFunc(r.snapshot.In(model.Removing), func(rec *model.Attachment) bool {
			return rec.Has(addr) && len(spec.MemberOf(rec).Veths) > 0
		})
		if !inTeardown {
			r.left[addr] = vethAt(r.realms, addr)
		}
	}

	hasNetworks := slices.ContainsFunc(r.realms, func(d spec.Realm) bool { return len(d.Subnets) > 0 })
	hasWork := r.all || len(r.left) > 0 || len(r.demoted) > 0
	if !hasNetworks || !hasWork {
		return nil
	}
	return []model.Task{func(ctx context.Context) (report model.Report) {
		if r.done {
			return report
		}
		r.done = true
		if err := r.run(ctx, h); err != nil {
			report.Fail(r.failure, fmt.Errorf("end the connections that the policy forbids: %w", err))
		}
		r.succeeded = report.Err() == nil
		return report
	}}
}

// listSuspects returns the connections that may be forbidden now.
func (r *review) listSuspects(h *reconcile.Host) ([]conntrack.Connection, error) {
	if r.all {
		first, err := r.readJudge(h)
		if err != nil {
			return nil, err
		}
		return conntrack.List(func(c conntrack.Connection) bool { return c.Master.IsValid() || first.fateOf(c) != keep })
	}

	// The kernel can pick the connections only if addresses alone tell them.
	if len(remotePortsTo(r.realms, r.demoted)) == 0 {
		return conntrack.ListWithEnd(slices.AppendSeq(slices.Collect(maps.Keys(r.demoted)), maps.Keys(r.left)))
	}
	return conntrack.List(r.concerned())
}

// concerned returns the test for a connection of a container that has left or been demoted.
func (r *review) concerned() func(conntrack.Connection) bool {
	changed := maps.Clone(r.demoted)
	for addr := range r.left {
		changed[addr] = true
	}
	isChanged := func(addr netip.Addr) bool { return changed[addr] }
	// The host's connection to another node's mapped port does not have the container's address.
	ports := remotePortsTo(r.realms, r.demoted)
	return func(c conntrack.Connection) bool { return either(c, isChanged) || ports[c.Reply.Src] }
}

// remotePortsTo returns the other nodes' mapped ports that lead to any of the containers.
func remotePortsTo(realms []spec.Realm, containers map[netip.Addr]bool) map[netip.AddrPort]bool {
	var nodes []model.RemoteNode
	for _, d := range realms {
		for _, network := range d.Remote {
			nodes = append(nodes, network.Nodes...)
		}
	}
	found := map[netip.AddrPort]bool{}
	for _, node := range nodes {
		for _, port := range node.Ports {
			if !containers[port.To.Addr()] {
				continue
			}
			for _, addr := range node.PortAddrs {
				found[netip.AddrPortFrom(addr, port.At.Port())] = true
			}
		}
	}
	return found
}

func (r *review) run(ctx context.Context, h *reconcile.Host) error {
	suspects, err := r.listSuspects(h)
	if err != nil || len(suspects) == 0 {
		return err
	}
	masters, err := mastersOf(suspects)
	if err != nil {
		return err
	}
	latestJudge := func() (*judge, error) {
		j, err := r.readJudge(h)
		if err == nil {
			j.masters = masters
		}
		return j, err
	}
	return settle(ctx, suspects, latestJudge, enact)
}

// readJudge reads the ledger, and returns a judge for it as it is now.
func (r *review) readJudge(h *reconcile.Host) (*judge, error) {
	contents, err := h.WholeContents()
	if err != nil {
		return nil, err
	}
	realms := realmsIn(contents.Snapshot)

	j := &judge{dropAll: map[netip.Addr]bool{}}
	for addr, veth := range r.left {
		// All of its connections go only if the address has not changed hands again since the tables
		// were written. Otherwise some may be the newest holder's.
		j.dropAll[addr] = vethAt(realms, addr) == veth
	}
	for i, d := range realms {
		realms[i] = withListedLookups(h.Store, d)
	}
	j.evaluators, err = evaluatorsOf(realms)
	return j, err
}

// vethAt returns the veth of the container that has an address, or "".
func vethAt(realms []spec.Realm, addr netip.Addr) string {
	for _, d := range realms {
		for _, m := range d.Members {
			if slices.Contains(m.Addrs, addr) && len(m.Veths) > 0 {
				return m.Veths[0].Veth
			}
		}
	}
	return ""
}
