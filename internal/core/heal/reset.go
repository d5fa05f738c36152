package heal

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/lease"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
)

// This file takes all that we have made off a host that has no containers.

// Reset removes our links, rules, sysctls and part of firewalld's configuration, and
// what dead containers of ours have left. It changes nothing with dryRun, or if any
// container runs or might.
func Reset(ctx context.Context, h *reconcile.Host, dryRun bool) (reconcile.Cleared, error) {
	contents, seen, err := h.Compare(ctx)
	if err == nil {
		err = seen.RulesErr()
	}
	if err == nil {
		err = proveEmpty(ctx, h.Store, contents, seen.Firewall.Orphans)
	}
	if err == nil && !dryRun {
		err = removeDead(ctx, h, contents)
	}
	if err != nil {
		return reconcile.Cleared{}, err
	}
	cleared, err := h.Reset(ctx, dryRun)
	for _, rec := range contents.In(model.Dead) {
		cleared.Changes = slices.Insert(cleared.Changes, 0, model.Drift{Kind: model.Stale, What: "record and leases of dead " + rec.String()})
	}
	return cleared, err
}

// removeDead also frees the addresses of host-side links that outlived their containers.
func removeDead(ctx context.Context, h *reconcile.Host, contents reconcile.Contents) error {
	err := h.Store.Create()
	for _, rec := range contents.In(model.Dead) {
		err = errors.Join(err, detach.Evict(ctx, h, rec))
	}
	for _, n := range contents.Networks {
		if len(n.Links.HostLinks) > 0 {
			err = errors.Join(err, detach.ReleaseHostLinks(ctx, h, &model.Attachment{Network: n, Path: h.PluginDirs}))
		}
	}
	return err
}

// proveEmpty returns every reason to think that a container needs the host as it is.
// orphans are the prefixes that rules of ours serve without a record.
func proveEmpty(ctx context.Context, store ledger.Store, contents reconcile.Contents, orphans []netip.Prefix) error {
	doubts, err := recordedDoubts(store, contents)
	if len(doubts) == 0 && err == nil {
		doubts, err = unrecordedDoubts(ctx, store, contents, orphans)
	}
	if len(doubts) == 0 {
		return err
	}
	const most = 10
	if len(doubts) > most {
		doubts = append(doubts[:most], fmt.Sprintf("and %d more", len(doubts)-most))
	}
	return errors.Join(err, errors.New(strings.Join(doubts, "\n")), errors.New("nothing was changed; stop the containers, run `gc`, and try again"))
}

func recordedDoubts(store ledger.Store, contents reconcile.Contents) (doubts []string, err error) {
	for _, rec := range contents.In(model.Attached, model.Dead) {
		if rec.Phase == model.Attached || liveness.OfAddrs(rec) != liveness.Gone {
			doubts = append(doubts, rec.String()+" is attached")
		}
	}
	pending, err := store.Keys(ledger.Pending)
	for _, key := range pending {
		id, _ := key.Split()
		doubts = append(doubts, "a call for container "+id+" has not finished")
	}
	for _, key := range contents.Damaged {
		id, _ := key.Split()
		doubts = append(doubts, "the record of container "+id+" is damaged, so it may be running")
	}
	return doubts, err
}

// unrecordedDoubts looks for stock containers on our networks, and for ours whose
// records are lost.
func unrecordedDoubts(ctx context.Context, store ledger.Store, contents reconcile.Contents, orphans []netip.Prefix) (doubts []string, err error) {
	inventory, err := hostnet.TakeInventory(model.Owned{})
	for _, bridge := range inventory.Occupied {
		doubts = append(doubts, "a container is on bridge "+bridge)
	}
	subnets := slices.Clone(orphans)
	var leases []lease.Lease
	for _, n := range contents.Networks {
		for _, subnet := range n.Subnets {
			if subnet.Routed {
				subnets = append(subnets, subnet.Prefix)
			}
		}
		for _, pool := range n.Pools {
			if pool.Dir != "" {
				listed, listErr := lease.Dir(pool.Dir).List(nil)
				leases, err = append(leases, listed...), errors.Join(err, listErr)
			}
		}
	}
	scan := liveness.ScanNamespaces(ctx, liveness.Everything)
	if scan.Err() != nil {
		return append(doubts, fmt.Sprintf("cannot tell which containers live: %v", scan.Err())), err
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	for _, subnet := range slices.Compact(subnets) {
		if scan.JudgeSubnet(subnet, func(netip.Addr) bool { return false }) != liveness.Gone {
			doubts = append(doubts, "a container has an address in "+subnet.String())
		}
	}
	for _, l := range leases {
		if !strings.HasPrefix(l.ContainerID, ipam.HostOwnerPrefix) && ipam.Judge(store, scan, l) != liveness.Gone {
			doubts = append(doubts, fmt.Sprintf("container %s may still use the address %s", l.ContainerID, l.Addr))
		}
	}
	return doubts, err
}
