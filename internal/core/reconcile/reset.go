package reconcile

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/host/firewalld"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/nft"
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

// Reset removes everything that the networks share, and forgets them. The caller must
// have proved that no container runs, and have removed the records of the dead.
//
// The ledger goes last, so that a reset that stops short can be run again.
func (h *Host) Reset(ctx context.Context, dryRun bool) (c Cleared, err error) {
	clearHost := func() error { return h.clearHost(ctx, &c, dryRun) }
	if dryRun {
		defer h.nft.Close()
		err = errors.Join(clearHost(), c.clearFirewalld(ctx, true))
		return c, err
	}
	if err := h.locked(ctx, clearHost); err != nil {
		return c, err
	}
	err = h.lockedFirewalld(ctx, func(s desired.Snapshot) error {
		if len(s.InForce()) > 0 {
			return ErrInUse
		}
		return c.clearFirewalld(ctx, false)
	})
	return c, err
}

func (c *Cleared) clearFirewalld(ctx context.Context, dryRun bool) error {
	removed, err := firewalld.Syncer{DryRun: dryRun, Vacant: func(netip.Prefix) bool { return true }}.Reset(ctx)
	if c.Changes = append(c.Changes, removed...); err != nil {
		return fmt.Errorf("%w; firewalld keeps what %s lists until it runs and this command is repeated", err, firewalld.OwnedFile)
	}
	return nil
}

// stillForwarded returns the families whose switch is not among those that have been turned back.
func stillForwarded(closed []model.Transit, undone []model.Switched) []model.Transit {
	return slices.DeleteFunc(closed, func(transit model.Transit) bool {
		return slices.ContainsFunc(undone, func(s model.Switched) bool { return s.Key == string(hostnet.ForwardingSwitch(transit.Family)) })
	})
}

// clearTransit removes the table that keeps the host's networks apart, or else cuts it down
// to the families that are still forwarded.
func (c *Cleared) clearTransit(ctx context.Context, t *tx, out *Outcome, closed []model.Transit, sync syncers) error {
	drift, err := sync.transit(ctx, &t.nft, model.Rules{Transit: closed})
	if len(closed) == 0 {
		out.addDrift(drift)
	} else if err == nil {
		c.Kept = append(c.Kept, "nftables table "+nftables.TransitTableName+", which keeps the host's own networks apart while forwarding is on; "+
			"`nft delete table inet "+nftables.TransitTableName+"` joins them")
	}
	if nft.Absent(err) {
		return nil
	}
	return err
}

// releaseGuards returns the guards that may go once what is unused is undone. The rest
// have a link on which a delegate, or someone else, has turned route_localnet on.
func (c *Cleared) releaseGuards(guards []model.LinkPattern, unused model.Unused) []model.LinkPattern {
	undone := slices.Concat(unused.Links, unused.Localnet)
	return slices.DeleteFunc(slices.Clone(guards), func(guard model.LinkPattern) bool {
		links, err := hostnet.WithLocalnet(func(name string) bool { return guard.Matches(name) && !slices.Contains(undone, name) })
		if len(links) > 0 {
			c.Kept = append(c.Kept, "the guard of 127.0.0.0/8, while route_localnet is on for "+strings.Join(links, ", ")+"; turn that off and reset again")
		}
		return len(links) > 0 || err != nil
	})
}

func (h *Host) clearHost(ctx context.Context, c *Cleared, dryRun bool) error {
	contents, err := h.Contents()
	if err != nil {
		return err
	}
	claims := h.Store.Owned()
	if claims == nil { // an earlier release kept none
		claims = &model.Owned{Bridges: desired.Of(contents.Snapshot).Links.Bridges}
	}
	inventory, err := hostnet.TakeInventory(*claims)
	if err != nil {
		return err
	}
	sync := look
	if !dryRun {
		if len(contents.Attachments)+len(contents.Pending)+len(contents.Damaged)+len(inventory.Occupied) > 0 {
			return ErrInUse
		}
		if err := h.Store.DeleteDigest(); err != nil {
			return err
		}
		sync = mend
	}

	// The links go first, so that route_localnet is never on without its guard.
	out := &Outcome{State: desired.Of(desired.Snapshot{Attachments: contents.In(model.Dead)})}
	defer func() { c.Changes = out.Drift }()
	c.Kept = inventory.Kept
	if out.addLinks(sync.links(model.Links{Unused: inventory.Unused})); out.Err() != nil {
		return out.Err()
	}
	// With no record asking for them, all of our rules are orphans.
	t, seen, vacancy := &tx{Host: h}, &Outcome{State: out.State}, newVacancy(ctx, desired.Snapshot{})
	out.leaveTransit, seen.leaveTransit = true, true // until forwarding is off
	transit, err := t.closedTransit(ctx, model.Links{}, false)
	if err != nil {
		return err
	}
	t.syncOverlay(out, sync, overlay.Syncer.Prune)
	t.syncOverlay(out, sync, overlay.Syncer.Sync)
	t.syncRules(ctx, seen, vacancy, look)
	out.State.Rules.Vacant, out.State.Rules.Unguarded = seen.Firewall.Orphans, c.releaseGuards(seen.Firewall.OrphanGuards, inventory.Unused)
	t.syncRules(ctx, out, vacancy, sync)
	if used := len(out.Drift)+len(contents.Networks)+len(contents.Meshes) > 0 || h.Store.Owned() != nil; out.Err() != nil || !used {
		return out.Err()
	}
	shared, err := iptables.RetireShared(ctx, out.State.Rules.Removals, dryRun)
	out.addDrift(shared.Removed)
	if c.Kept = append(c.Kept, shared.Kept...); err != nil {
		return err
	}

	switched := h.Store.Switched()
	switch {
	case len(switched) == 0:
	case inventory.Router != "":
		c.Kept, switched = append(c.Kept, "forwarding, which "+inventory.Router+" may need"), nil
	case shared.OthersForward:
		c.Kept, switched = append(c.Kept, "forwarding, for which other programs have iptables rules"), nil
	}
	out.addLinks(hostnet.SwitchBack(switched, dryRun))
	if out.Err() != nil {
		return out.Err()
	}
	if err := c.clearTransit(ctx, t, out, stillForwarded(transit, switched), sync); err != nil {
		return err
	}
	for _, n := range contents.Networks {
		out.addDrift([]model.Drift{{Kind: model.Stale, What: "record of network " + n.Name}})
	}
	for _, m := range contents.Meshes {
		out.addDrift([]model.Drift{{Kind: model.Stale, What: "peers of cluster network " + m.Network}})
		c.Kept = append(c.Kept, fmt.Sprintf("the claim on %s in Nomad's variables; `nomad-bridge-agent release` frees it", m.Self.Subnets[0]))
	}
	if out.Err() != nil || dryRun {
		return out.Err()
	}
	return errors.Join(err, h.Store.DeleteMeshes(), t.deleteOld(contents.Snapshot, desired.Snapshot{}), h.Store.DeleteNotes())
}
