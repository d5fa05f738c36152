package clusteripam

import (
	"context"
	"errors"
	"os"
	"slices"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/pkg/lock"
)

// Tidy does what only this node can: it gives up the claims of allocations that
// ended here without a DEL, and settles all withdrawn claims, which it returns.
func (n *Network) Tidy(ctx context.Context) ([]*pool.Claim, error) {
	claims, err := n.allocationClaims()
	if len(claims) == 0 {
		return n.tidy(ctx, nil, err)
	}
	stopped, listErr := n.Nomad.Stopped(ctx)
	// A path may outlast its namespace or its interface, so go by the addresses.
	scan := liveness.ScanNamespaces(ctx, liveness.Everything)
	suspects := slices.DeleteFunc(claims, func(claim *pool.Claim) bool {
		return !stopped[claim.Holder.ContainerID] && !isGone(claim, scan)
	})
	return n.tidy(ctx, suspects, errors.Join(err, listErr, scan.Err()))
}

// tidying is Tidy, or a part of its work.
type tidying func(*Network, context.Context) ([]*pool.Claim, error)

// tidyOne is Tidy for at most one live claim, chosen from those that pass the test.
func tidyOne(test func(*pool.Claim) bool) tidying {
	return func(n *Network, ctx context.Context) ([]*pool.Claim, error) {
		claims, err := n.allocationClaims()
		claims = slices.DeleteFunc(claims, func(claim *pool.Claim) bool { return !test(claim) })
		if len(claims) > 1 {
			claims = []*pool.Claim{claims[n.Rand.IntN(len(claims))]}
		}
		return n.tidy(ctx, claims, err)
	}
}

// pathIsMissing reports whether the path of a claim's namespace is gone. That proves nothing,
// but it costs little, and says where to look.
func pathIsMissing(claim *pool.Claim) bool {
	_, err := os.Stat(claim.Netns)
	return err != nil
}

func subjectOf(claim *pool.Claim) liveness.Subject {
	return liveness.Subject{ContainerID: claim.Holder.ContainerID, IfName: claim.Holder.IfName, Addrs: claim.Addrs}
}

func isGone(claim *pool.Claim, scan *liveness.Scan) bool {
	return scan.Judge(subjectOf(claim)) == liveness.Gone
}

func (n *Network) allocationClaims() ([]*pool.Claim, error) {
	claims, err := n.Config.Journal.AllLive()
	return slices.DeleteFunc(claims, func(claim *pool.Claim) bool { return !claim.Holder.IsAllocation() }), err
}

// tidy withdraws the suspects that are over, and settles. It adds its errors to err.
func (n *Network) tidy(ctx context.Context, suspects []*pool.Claim, err error) ([]*pool.Claim, error) {
	for _, i := range n.Rand.Perm(len(suspects)) {
		err = errors.Join(err, n.withdrawIfOver(ctx, suspects[i]))
		if ctx.Err() != nil {
			return nil, err
		}
	}
	settled, settleErr := n.Settle(ctx)
	return settled, errors.Join(err, settleErr)
}

// withdrawIfOver withdraws a claim whose allocation no longer runs and whose addresses are unused.
func (n *Network) withdrawIfOver(ctx context.Context, claim *pool.Claim) error {
	state, err := n.Nomad.State(ctx, claim.Holder.ContainerID)
	if err != nil || state == nomad.Running || state == nomad.Disconnected {
		return err
	}
	return withdrawIf(n.Config, claim, func(now *pool.Claim) (bool, error) {
		// No task is left to need the interface, and its DEL may never come.
		if state == nomad.Stopped {
			if err := removeInterface(now); err != nil {
				return false, err
			}
		}
		// Whatever Nomad says, the proof is that no namespace has the addresses.
		scan := liveness.ScanNamespaces(ctx, liveness.Everything)
		return isGone(now, scan), scan.Err()
	})
}

// withdrawIf withdraws another attachment's claim if over says so, unless a call is
// at work on it or has replaced it since it was read.
func withdrawIf(c *Config, claim *pool.Claim, over func(now *pool.Claim) (bool, error)) error {
	held, err := c.Journal.TryLock(claim.Holder.Attachment)
	if errors.Is(err, lock.ErrHeld) {
		return nil
	}
	if err != nil {
		return err
	}
	defer held.Remove()
	now, err := c.Journal.Live(claim.Holder.Attachment)
	if now == nil || now.Holder.Claim != claim.Holder.Claim {
		return err
	}
	isOver, err := over(now)
	if !isOver {
		return err
	}
	return c.Journal.Withdraw(claim.Holder.Attachment)
}
