package reconcile

import (
	"context"
	"fmt"
	"net/netip"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// This file keeps the policy tables' elements, and the tracked connections, in line with
// the containers of each domain.

// finishPolicies follows a comparison that has left the tables in order. It ends the
// connections that they would not allow, and forgets the domains whose tables are gone.
//
// It runs under the host lock, or a container that starts meanwhile would lose its
// connections. If it is cut short, the next call finds no digest and does it again.
func (t *tx) finishPolicies(out *Outcome) (err error) {
	report := out.Policy
	if rec := t.Put; rec != nil && rec.Phase == model.Removing { // its teardown does that, without the lock
		report.Left = slices.DeleteFunc(slices.Clone(report.Left), rec.Has)
	}
	domains, err := t.PolicyDomains(out.State.Rules.Policies)
	// An agent may have been killed before it had ended those of a remote container.
	unsure := t.digest == nil || (t.Thorough && len(out.Snapshot.Remote.Published) > 0)
	if len(domains) > 0 && (report.Outdated || len(report.Left) > 0 || unsure) {
		err = flows.Forbidden(domains, report.Left, report.Orphans.Addrs)
	}
	for _, d := range out.Snapshot.Domains {
		if len(d.Networks) == 0 {
			t.Tolerate("cannot update the ledger", t.Store.DeleteDomain(d.File))
		}
	}
	if err != nil {
		return fmt.Errorf("end the connections that the policy forbids: %w", err)
	}
	return nil
}

// withoutRecord returns the addresses that have elements in the policy tables, and no record.
func (o *Outcome) withoutRecord() []netip.Addr {
	addrs := slices.Clone(o.Policy.Orphans.Addrs)
	for _, d := range o.Snapshot.Domains {
		for _, n := range d.Networks {
			for _, m := range n.Unrecorded {
				addrs = append(addrs, m.Addrs...)
			}
		}
	}
	return addrs
}

func memberAddrs(s desired.Snapshot) (addrs []netip.Addr) {
	for _, scope := range s.Scopes() {
		for _, m := range scope.Members {
			addrs = append(addrs, m.Addrs...)
		}
	}
	return addrs
}

// updateMembers is updatePorts for the policy tables. It declines a change of identity,
// after which the container's connections must be judged again.
func (t *tx) updateMembers(ctx context.Context, change desired.Change) bool {
	for i, after := range change.ScopesAfter {
		if before := change.ScopesBefore[i]; len(before.Members) == len(after.Members) && !reflect.DeepEqual(before.Members, after.Members) {
			return false
		}
	}
	_, commits, err := t.updateElements(ctx, policyTables(change.ScopesBefore), policyTables(change.ScopesAfter))
	t.lastStamp = t.lastStamp.after(commits)
	return err == nil && (commits == 0 || t.readStamp(ctx) == t.lastStamp)
}

// ForgetConnections deletes those of an attachment that has been withdrawn from under a
// policy. It must come before the addresses are freed.
func (h *Host) ForgetConnections(rec *model.Attachment) error {
	domains, err := h.Store.Domains()
	if (desired.Snapshot{Domains: domains}).DomainOf(rec.Network.Name) == nil {
		return err
	}
	// By the time of a retry, an address may have a new owner.
	successors, err := h.Store.Successors(rec)
	if err != nil {
		return err
	}
	return flows.Forget(slices.DeleteFunc(rec.Addrs(), func(addr netip.Addr) bool { return successors[addr] != "" }))
}
