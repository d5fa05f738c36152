package detach

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
)

// Withdraw closes rec's ports, and marks it as being removed, so that some later call
// finishes the job if this one does not. It needs the attachment's lock.
func Withdraw(ctx context.Context, h *reconcile.Host, rec *model.Attachment) error {
	h.Tolerate("cannot note the removal", h.Store.BeginRemoval(rec.Key()))
	h.Helper.Start() // this teardown will hand it a socket to close or a link to delete
	rec.Phase = model.Removing
	rec.RetryAt = 0
	out, err := h.Update(ctx, reconcile.PutRecord{Record: rec})
	// If iptables cannot read the table, stock portmap's DEL would fail for ever. The transaction has
	// removed the ports without it, so that step is dropped.
	if err == nil && out.Firewall.Fault != nil && rec.Ports.Backend != model.NFTables {
		rec.Steps = slices.DeleteFunc(slices.Clone(rec.Steps), func(s chain.Step) bool { return s.Type == config.TypePortmap })
	}
	return err
}

// Teardown undoes all that rec describes, in the reverse order of ADD. It goes on past a delegate's
// error, but keeps the address taken if ports, connections or links cannot be removed. If anything
// is left, the record stays pending for a later call.
//
// hint is a path that may lead to the namespace. It needs the attachment's lock.
func Teardown(ctx context.Context, h *reconcile.Host, rec *model.Attachment, hint string) error {
	if rec.Tag == "" {
		rec.Tag = model.NewTag()
	}
	rulesErr := Withdraw(ctx, h, rec)
	if rulesErr != nil && h.Store.Has(ledger.Ready, rec.Key()) {
		return rulesErr // its ports still lead to its address, so that must stay taken
	}
	finishEviction := evictFlows(h, *rec, hint)
	err := errors.Join(rulesErr, removeInterfaces(ctx, h, rec, hint))
	hung := ctx.Err() != nil
	finishEviction()
	ctx, cancel := h.Cleanup(ctx)
	defer cancel()
	if err == nil {
		err = deleteRecord(ctx, h, rec)
	}
	if err == nil {
		return nil
	}
	// The address may have a new owner by the time of the retry, so stock rules that have been
	// removed must not be removed again.
	if rulesErr == nil {
		rec.StockRules = false
	}
	rec.Tag = ""
	if hung {
		rec.RetryAt = ledger.Now() + reconcile.RetryPause
	}
	h.Tolerate("cannot note what is left", h.Store.Put(rec))
	return fmt.Errorf("%s is not fully removed; a later call or `%s gc` will finish: %w", rec, config.PluginName, err)
}

// RollBack is Teardown for a call that has failed with cause, perhaps for lack of time.
func RollBack(ctx context.Context, h *reconcile.Host, rec *model.Attachment, hint string, cause error) error {
	ctx, cancel := h.Cleanup(ctx)
	defer cancel()
	return errors.Join(cause, Teardown(ctx, h, rec, hint))
}

// removeInterfaces has the driver do its DEL, and removes the links and leases that
// it leaves.
func removeInterfaces(ctx context.Context, h *reconcile.Host, rec *model.Attachment, hint string) error {
	// While connections are left, the driver must not free the addresses: their next owner would inherit them.
	if err := h.ReleaseAddrs(rec); err != nil {
		return errors.Join(err, removeLinks(h, rec))
	}
	path := ""
	if netns := reopenForSteps(rec, hint); netns != nil {
		defer netns.Close()
		if occupiedByOthers(rec, netns) {
			h.Log.Warn("an interface of that name is not the attachment's, and stays", "attachment", rec.Key())
		} else {
			path = netns.Path
		}
	}
	// Without a namespace the driver would free the address and leave the link.
	if path == "" {
		if err := removeLinks(h, rec); err != nil {
			return err
		}
	}
	if err := spareSuccessor(h.Store, rec); err != nil {
		return errors.Join(err, removeLinks(h, rec))
	}
	driverErr := h.Driver.Del(ctx, rec, path)
	if err := removeLinks(h, rec); err != nil {
		return errors.Join(driverErr, err)
	}
	ctx, cancel := h.Cleanup(ctx)
	defer cancel()
	return errors.Join(driverErr, ipam.Release(ctx, h.Store, rec))
}

// reopenForSteps returns nil if there is no delegate that would need the namespace.
func reopenForSteps(rec *model.Attachment, hint string) *sandbox.Netns {
	if len(rec.Steps) == 0 {
		return nil
	}
	return sandbox.Reopen(rec.Sandbox, hint)
}

// occupiedByOthers reports whether one of rec's interface names may have passed to a
// link that is not rec's, which a delegate's DEL would remove.
func occupiedByOthers(rec *model.Attachment, netns *sandbox.Netns) bool {
	return slices.ContainsFunc(rec.Interfaces, func(iface model.Interface) bool {
		have, err := netns.Link(iface.Name)
		if err != nil {
			return true
		}
		return have != nil && rec.LinksBefore == nil && have.Index != iface.Index
	})
}

// spareSuccessor drops the stock firewall plugin's DEL if another container has rec's
// address now. That plugin goes by the address alone, and would take the other's rules.
func spareSuccessor(store ledger.Store, rec *model.Attachment) error {
	firewall := func(s chain.Step) bool { return s.Type == config.TypeFirewall }
	if !slices.ContainsFunc(rec.Steps, firewall) {
		return nil
	}
	successors, err := store.Successors(rec)
	if len(successors) > 0 {
		rec.Steps = slices.DeleteFunc(slices.Clone(rec.Steps), firewall)
	}
	return err
}

func removeLinks(h *reconcile.Host, rec *model.Attachment) (err error) {
	var names []string
	for _, iface := range rec.Interfaces {
		names = append(names, iface.Name)
		err = errors.Join(err, sandbox.Remove(rec.Sandbox, iface.LinkID, h.Helper.DeleteLink))
	}
	// An ADD that did not finish may have made links that its record does not name.
	if rec.LinksBefore != nil {
		err = errors.Join(err, sandbox.RemoveNew(rec.Sandbox, rec.LinksBefore, names))
	}
	return err
}

// deleteRecord ends a teardown: it removes what rec was the last to need, and the record.
func deleteRecord(ctx context.Context, h *reconcile.Host, rec *model.Attachment) error {
	if h.BridgeAwaitsRemoval(rec) || hasSiblingAttachment(h.Store, rec) {
		// A transaction with no edit compares the whole host, and mends it.
		if _, err := h.Update(ctx); err != nil {
			return err
		}
	}
	if len(rec.Network.Links.HostLinks) > 0 {
		return releaseHostLinksAndRecord(ctx, h, rec)
	}
	return h.Store.Delete(ledger.Pending, rec.Key())
}

// hasSiblingAttachment reports whether the container has another attachment, whose rules stock
// portmap may just have removed with the chain that they share.
func hasSiblingAttachment(store ledger.Store, rec *model.Attachment) bool {
	if rec.Ports.Backend != model.IPTables {
		return false
	}
	keys, _ := store.Keys(ledger.Ready)
	return slices.ContainsFunc(keys, func(key model.Key) bool { return strings.HasPrefix(string(key), rec.ContainerID+"@") })
}
