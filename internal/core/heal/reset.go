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
	"nomad-bridge-cni/internal/host/docker"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
)

// Reset removes our links, rules, sysctls and part of firewalld's configuration, and
// what dead containers of ours have left. It changes nothing with dryRun, or if any
// container runs or might.
func Reset(ctx context.Context, h *reconcile.Host, dryRun bool) (reconcile.Cleared, error) {
	contents, seen, err := h.Compare(ctx)
	if err != nil {
		return reconcile.Cleared{}, err
	}
	if err := seen.RulesErr(); err != nil {
		return reconcile.Cleared{}, err
	}
	dead, err := proveEmpty(ctx, h, contents, seen.Firewall.Orphans)
	if err != nil {
		return reconcile.Cleared{}, err
	}
	if !dryRun {
		if err := removeDead(ctx, h, dead, contents.Networks); err != nil {
			return reconcile.Cleared{}, err
		}
	}
	cleared, err := h.Reset(ctx, dryRun)
	for _, rec := range contents.In(model.Dead) {
		removed := model.Drift{Kind: model.Stale, What: "record and leases of dead " + rec.String()}
		cleared.Changes = slices.Insert(cleared.Changes, 0, removed)
	}
	return cleared, err
}

// removeDead evicts the dead, and frees the addresses of host-side links that outlived their containers.
func removeDead(ctx context.Context, h *reconcile.Host, dead []liveness.Proof, networks []model.Network) error {
	err := h.Store.Create()
	for _, proof := range dead {
		err = errors.Join(err, detach.Evict(ctx, h, proof))
	}
	for _, n := range networks {
		err = errors.Join(err, detach.ReleaseUnusedHostLinks(ctx, h, n))
	}
	return err
}

// proveEmpty returns a proof for each record, or else an error with every reason to think that a
// container needs the host as it is. orphans are the prefixes that rules of ours serve without a record.
func proveEmpty(ctx context.Context, h *reconcile.Host, contents reconcile.Contents, orphans []netip.Prefix) ([]liveness.Proof, error) {
	dead, doubts := judgeRecords(ctx, h, contents.In(model.Attached, model.Dead))
	unsettled, err := unsettledDoubts(h.Store, contents)
	doubts = append(doubts, unsettled...)
	if len(doubts) == 0 && err == nil {
		doubts, err = unrecordedDoubts(ctx, h.Store, contents.Networks, orphans)
	}
	if len(doubts) == 0 {
		return dead, err
	}
	const most = 10
	if len(doubts) > most {
		doubts = append(doubts[:most], fmt.Sprintf("and %d more", len(doubts)-most))
	}
	advice := errors.New("nothing was changed; stop the containers, run `gc`, and try again")
	return nil, errors.Join(err, errors.New(strings.Join(doubts, "\n")), advice)
}

// judgeRecords returns a proof for each container that is gone for good, and a doubt for each other.
func judgeRecords(ctx context.Context, h *reconcile.Host, records []*model.Attachment) (dead []liveness.Proof, doubts []string) {
	judge := newJudge(h)
	for _, rec := range records {
		proof, err := judge.ProveGone(ctx, rec)
		switch {
		case errors.Is(err, liveness.ErrMayReturn):
			doubts = append(doubts, fmt.Sprintf("%s is kept: %v; with dockerd running, remove its container %s",
				rec, err, docker.PauseContainer(rec.ContainerID)))
		case err != nil:
			doubts = append(doubts, rec.String()+" is attached")
		default:
			dead = append(dead, proof)
		}
	}
	return dead, doubts
}

// unsettledDoubts names the records that cannot be judged: those of unfinished calls, and damaged ones.
func unsettledDoubts(store ledger.Store, contents reconcile.Contents) (doubts []string, err error) {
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
func unrecordedDoubts(ctx context.Context, store ledger.Store, networks []model.Network, orphans []netip.Prefix) ([]string, error) {
	var doubts []string
	inventory, err := hostnet.TakeInventory(model.Owned{})
	for _, bridge := range inventory.Occupied {
		doubts = append(doubts, "a container is on bridge "+bridge)
	}
	leases, listErr := leasesOf(networks)
	err = errors.Join(err, listErr)
	scan := liveness.ScanNamespaces(ctx, liveness.Everything)
	if scan.Err() != nil {
		return append(doubts, fmt.Sprintf("cannot tell which containers live: %v", scan.Err())), err
	}
	subnets := slices.Concat(orphans, routedSubnets(networks))
	slices.SortFunc(subnets, netip.Prefix.Compare)
	noneRecorded := func(netip.Addr) bool { return false }
	for _, subnet := range slices.Compact(subnets) {
		if scan.JudgeSubnet(subnet, noneRecorded) != liveness.Gone {
			doubts = append(doubts, "a container has an address in "+subnet.String())
		}
	}
	for _, l := range leases {
		if !l.IsHost() && ipam.JudgeLease(store, scan, l) != liveness.Gone {
			doubts = append(doubts, fmt.Sprintf("container %s may still use the address %s", l.ContainerID, l.Addr))
		}
	}
	return doubts, err
}

func routedSubnets(networks []model.Network) (prefixes []netip.Prefix) {
	for _, n := range networks {
		for _, subnet := range n.Subnets {
			if subnet.Routed {
				prefixes = append(prefixes, subnet.Prefix)
			}
		}
	}
	return prefixes
}

func leasesOf(networks []model.Network) (leases []ipam.Lease, err error) {
	for _, n := range networks {
		for _, pool := range n.Pools {
			if pool.Dir == "" {
				continue
			}
			listed, listErr := ipam.Dir(pool.Dir).List(nil)
			leases = append(leases, listed...)
			err = errors.Join(err, listErr)
		}
	}
	return leases, err
}
