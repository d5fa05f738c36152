package reconcile

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/host/firewalld"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// Cleared is what Reset removed, and what it left.
type Cleared struct {
	Changes []model.Drift
	// Kept says what stays although we have used it, and why.
	Kept []string
}

// ErrInUse means that a container may need what Reset would remove.
var ErrInUse = errors.New("a container has started meanwhile; stop the runtime, and try again")

// Reset removes everything that the networks share, and forgets them. The caller must have proved
// that no container runs, and have removed the records of the dead.
//
// It is a transaction whose desired state is that of an empty ledger. The ledger itself goes last,
// so that a reset that stops short can be run again.
func (h *Host) Reset(ctx context.Context, dryRun bool) (Cleared, error) {
	t := h.newTransaction(ctx, nil)
	t.Depth = Whole
	t.looksOnly = dryRun
	r := &reset{comparison: t.newComparison(desired.Snapshot{})}

	var err error
	if dryRun {
		defer h.nft.Close()
		err = errors.Join(r.clearHost(ctx), r.clearFirewalld(ctx))
		return Cleared{r.Drift, r.kept}, err
	}
	err = t.underHostLock(ctx, func() error { return r.clearHost(ctx) })
	if err == nil {
		err = h.underFirewalldLock(ctx, func(s desired.Snapshot) error {
			if len(s.InForce()) > 0 {
				return ErrInUse
			}
			return r.clearFirewalld(ctx)
		})
	}
	return Cleared{r.Drift, r.kept}, err
}

// reset is one run of Reset.
type reset struct {
	*comparison
	kept []string
}

func (r *reset) clearHost(ctx context.Context) error {
	contents, err := r.Contents()
	if err != nil {
		return err
	}
	inventory, err := hostnet.TakeInventory(ownedIn(contents.Snapshot, contents.Notes.Owned))
	if err != nil {
		return err
	}
	transit, err := r.transitNote(ctx, contents.Notes.Transit)
	if err != nil {
		return err
	}
	if !r.looksOnly {
		if len(contents.Attachments)+len(contents.Pending)+len(contents.Damaged)+len(inventory.Occupied) > 0 {
			return ErrInUse
		}
		if err := r.forgetDigest(); err != nil {
			return err
		}
	}
	r.kept = inventory.Kept
	if err := r.clearLinksAndRules(ctx, contents.Snapshot, inventory.Unused); err != nil {
		return err
	}

	features, err := r.resetFeatures(contents.Snapshot, true)
	everUsed := len(r.Drift)+len(contents.Networks)+len(features.Changes) > 0 || contents.Notes.Owned != nil
	if err != nil || !everUsed {
		return err
	}
	if err := r.clearSharedSettings(ctx, inventory.Router, transit.Closed); err != nil {
		return err
	}
	for _, n := range contents.Networks {
		r.Note(model.Stale, "record of network "+n.Name)
	}
	r.Add(model.Report{Drift: features.Changes})
	r.kept = append(r.kept, features.Kept...)
	if r.looksOnly {
		return nil
	}
	_, err = r.resetFeatures(contents.Snapshot, false)
	return errors.Join(err, r.deleteFiles(Change{Before: contents.Snapshot}), r.Store.DeleteNotes())
}

// clearLinksAndRules runs the stages of a comparison for a ledger that asks for nothing.
func (r *reset) clearLinksAndRules(ctx context.Context, before desired.Snapshot, unused model.Unused) error {
	r.Snapshot.Attachments = before.In(model.Dead) // only a dry run has any
	r.Snapshot.Notes = before.Notes
	r.facts = desired.Facts{Unrecorded: model.NoUnrecorded{}}
	r.transitUnknown = true // its table stays until forwarding is off
	r.desire()

	r.closeLinks(ctx, unused)
	if r.Err() != nil {
		return r.Err()
	}
	undone := slices.Concat(unused.Links, unused.Localnet)
	r.closeGuards(ctx, unused, nil)
	r.syncRules(ctx, undone)
	r.openFeatures(ctx)
	for _, guard := range r.Firewall.OrphanGuards {
		// A delegate, or someone else, has turned route_localnet on there.
		if links, _ := exposedLinks(guard, nil, undone); len(links) > 0 {
			r.kept = append(r.kept, "the guard of 127.0.0.0/8, while route_localnet is on for "+strings.Join(links, ", ")+
				"; turn that off and reset again")
		}
	}
	return r.ErrOf(func(f model.Failure) bool { return f.Area != model.InAdminChains })
}

func (r *reset) resetFeatures(s desired.Snapshot, dryRun bool) (all Cleared, err error) {
	for _, resetter := range Implementing[Resetter](r.Features) {
		one, resetErr := resetter.Reset(r.Store, s, dryRun)
		all.Changes = append(all.Changes, one.Changes...)
		all.Kept = append(all.Kept, one.Kept...)
		err = errors.Join(err, resetErr)
	}
	return all, err
}

// clearSharedSettings undoes what other programs may rely on too, unless one is seen to: the shared
// iptables chains, and forwarding. router names a link that may need forwarding, or is empty.
func (r *reset) clearSharedSettings(ctx context.Context, router string, closed []model.Transit) error {
	shared, err := iptables.RetireShared(ctx, r.State.Rules.Removals, r.looksOnly)
	r.Add(model.Report{Drift: shared.Removed})
	r.kept = append(r.kept, shared.Kept...)
	if err != nil {
		return err
	}

	switched := r.Store.SysctlChanges()
	switch {
	case len(switched) == 0:
	case router != "":
		r.kept = append(r.kept, "forwarding, which "+router+" may need")
		switched = nil
	case shared.OthersForward:
		r.kept = append(r.kept, "forwarding, for which other programs have iptables rules")
		switched = nil
	}
	report := r.sync(ctx, hostnet.SwitchBack(switched))
	r.Add(report)
	if report.Err() != nil {
		return report.Err()
	}
	return r.clearTransit(ctx, closed, switched)
}

// clearTransit removes the table that keeps the host's networks apart, or else cuts it down to the
// families that are still forwarded. undone are the sysctls that have been turned back.
func (r *reset) clearTransit(ctx context.Context, closed []model.Transit, undone []model.SysctlChange) error {
	closed = slices.DeleteFunc(slices.Clone(closed), func(transit model.Transit) bool {
		key := string(hostnet.ForwardingSwitch(transit.Family))
		turnedBack := slices.ContainsFunc(undone, func(s model.SysctlChange) bool { return s.Key == key })
		return turnedBack || !hostnet.Forwards(transit.Family)
	})
	report := r.syncTransit(ctx, model.Rules{Transit: closed})
	if len(closed) == 0 {
		r.Add(model.Report{Drift: report.Drift})
	} else if report.Err() == nil {
		r.kept = append(r.kept, "nftables table "+nftables.TransitTableName+", which keeps the host's own networks apart while "+
			"forwarding is on; `nft delete table inet "+nftables.TransitTableName+"` joins them")
	}
	return report.Err()
}

func (r *reset) clearFirewalld(ctx context.Context) error {
	report := r.sync(ctx, firewalld.Syncer{Unrecorded: model.NoUnrecorded{}, Reset: true})
	r.Add(report)
	if err := report.Err(); err != nil {
		return fmt.Errorf("%w; firewalld keeps what %s lists until it runs and this command is repeated", err, firewalld.OwnedFile)
	}
	return nil
}
