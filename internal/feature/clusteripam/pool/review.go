package pool

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad"
)

// review is one comparison of a node's journal with the store.
type review struct {
	Node
	// host looks at the node on first use, which is after its claims have been read.
	host func() Host
	// ended has the tokens of the claims that the node has given up.
	ended map[string]bool
	// changes describes what the review has written.
	changes []string
}

func (n Node) newReview(ctx context.Context) *review {
	return &review{Node: n, host: sync.OnceValue(func() Host { return n.LAN.Look(ctx) }), ended: map[string]bool{}}
}

// Review makes the store agree with the node's journal again, after a restore has made it forget. It
// writes back the leases that are in use here, then the names that the node has held, and ends the
// leases that it has given up. It returns a sentence for each change, and needs no lock.
func (n Node) Review(ctx context.Context) (changes []string, err error) {
	live, liveErr := n.Journal.AllLive()
	withdrawn, withdrawnErr := n.Journal.Withdrawn()
	settled, settledErr := n.Journal.Settled()
	err = errors.Join(liveErr, withdrawnErr, settledErr)

	r := n.newReview(ctx)
	for _, claim := range slices.Concat(withdrawn, settled) {
		r.ended[claim.Holder.Claim] = true
	}
	for _, claim := range live {
		err = errors.Join(err, r.writeBack(ctx, claim))
		if ctx.Err() != nil {
			return r.changes, errors.Join(err, ctx.Err())
		}
	}
	err = errors.Join(err, r.keepNames(ctx, slices.Concat(live, withdrawn, settled)))
	if ctx.Err() != nil {
		return r.changes, errors.Join(err, ctx.Err())
	}
	err = errors.Join(err, r.dropRevived(ctx, settled))
	return r.changes, err
}

func (r *review) notef(format string, args ...any) {
	r.changes = append(r.changes, fmt.Sprintf(format, args...))
}

// errWithdrawn says that a claim has got its DEL during the review.
var errWithdrawn = errors.New("the claim has been withdrawn")

// writeBack gives a live claim the leases that it has lost. It leaves alone one whose addresses are
// not in use any more, since an operator may have released those.
func (r *review) writeBack(ctx context.Context, claim *Claim) error {
	lost, err := r.lostBy(ctx, claim)
	if err != nil || len(lost) == 0 || r.host().Judge(claim) == liveness.Gone {
		return err
	}
	var contests error
	var uncontested []Entry
	for _, entry := range lost {
		contest := r.checkVacant(claim, entry)
		if contest == nil {
			uncontested = append(uncontested, entry)
		}
		contests = errors.Join(contests, contest)
	}
	// The name comes first, because only a lost lease makes a later review look at it.
	if contests == nil {
		err = r.rebind(ctx, claim)
	}
	for _, entry := range uncontested {
		if err == nil {
			err = r.reenter(ctx, claim, entry)
		}
	}
	if errors.Is(err, errWithdrawn) {
		return nil
	}
	return errors.Join(contests, err)
}

// lostBy returns what the store has for those of a claim's addresses that it does not show as the claim's.
func (r *review) lostBy(ctx context.Context, claim *Claim) (lost []Entry, err error) {
	for _, addr := range claim.Addrs {
		b, _, err := load[block](ctx, r.Pool, r.blockPath(addr))
		if err != nil {
			return nil, err
		}
		if b.Leases[addr].Holder.Claim != claim.Holder.Claim {
			lost = append(lost, Entry{addr, b.Leases[addr]})
		}
	}
	return lost, nil
}

// checkVacant returns nil if the claim may have the entry's address. A restore brings back holders that
// have long gone, but only their own node can tell them from one that is starting, or does not answer.
func (r *review) checkVacant(claim *Claim, entry Entry) error {
	if !entry.Held() || r.ended[entry.Holder.Claim] {
		return nil
	}
	const fix = "if that has ended, run `nomad-cluster-ipam gc` on its node, or `release` if the node is gone; otherwise stop one of the two"
	return cnierr.Retry.Errorf("%s still has %s, which is leased to %s; %s", claim.Holder, entry.Addr, entry.Holder, fix)
}

// checkLive must be called between a read and the write that rests on it. A DEL that comes later
// writes to the same variables, so it either voids that write or undoes it.
func (r *review) checkLive(claim *Claim) error {
	now, err := r.Journal.Live(claim.Holder.Attachment)
	if err == nil && (now == nil || now.Holder.Claim != claim.Holder.Claim) {
		return errWithdrawn
	}
	return err
}

// rebind makes a live claim's name stand for its addresses, and for no others.
func (r *review) rebind(ctx context.Context, claim *Claim) error {
	if claim.Name.IsZero() {
		return nil
	}
	var before []netip.Addr
	_, err := update(ctx, r.Pool, r.namePath(claim.Name), func(b *binding, _ uint64) error {
		before = append(before, b.Addrs...)
		*b = bindingOf(claim.Name, claim.Addrs)
		return r.checkLive(claim)
	})
	for _, addr := range before {
		if err == nil && !slices.Contains(claim.Addrs, addr) {
			err = r.unreserve(ctx, claim.Name, addr)
		}
	}
	return err
}

// reenter writes the claim's lease in place of the entry.
func (r *review) reenter(ctx context.Context, claim *Claim, entry Entry) error {
	_, err := r.updateBlock(ctx, entry.Addr, func(b *block) error {
		holder := b.Leases[entry.Addr].Holder.Claim
		if !slices.Contains([]string{"", entry.Holder.Claim, claim.Holder.Claim}, holder) {
			return cnierr.Retry.Errorf("another node took the lease of %s while it was being written back", entry.Addr)
		}
		b.put(entry.Addr, claim.stored())
		return r.checkLive(claim)
	})
	if err == nil {
		r.notef("wrote back the lease of %s for %s", entry.Addr, claim.Holder)
	}
	return err
}

// keepNames reserves the addresses of claims for their names, where the store knows nothing of
// the name. The latest claim comes first, and decides.
func (r *review) keepNames(ctx context.Context, claims []*Claim) error {
	seen := map[Name]bool{}
	for _, claim := range claims {
		if claim.Name.IsZero() || len(claim.Addrs) == 0 || seen[claim.Name] {
			continue
		}
		seen[claim.Name] = true
		if err := r.keepName(ctx, claim); err != nil {
			return err
		}
	}
	return nil
}

func (r *review) keepName(ctx context.Context, claim *Claim) error {
	// No variable is ever deleted, so even a name that an operator has forgotten has one.
	_, index, err := load[binding](ctx, r.Pool, r.namePath(claim.Name))
	if err != nil || index != 0 {
		return err
	}
	_, err = nomad.Replace(ctx, r.Cluster, r.namePath(claim.Name), bindingOf(claim.Name, claim.Addrs), 0)
	if errors.Is(err, nomad.ErrConflict) {
		return nil
	}
	if err != nil {
		return err
	}
	for _, addr := range claim.Addrs {
		_, err := r.updateBlock(ctx, addr, func(b *block) error {
			if _, leased := b.Leases[addr]; !leased {
				b.put(addr, Lease{Name: claim.Name})
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	r.notef("wrote back the name %s for %v", claim.Name, claim.Addrs)
	return nil
}

// dropRevived ends the leases of settled claims, which only a restore can have brought back.
func (r *review) dropRevived(ctx context.Context, settled []*Claim) error {
	paths := map[string]bool{}
	for _, claim := range settled {
		for _, base := range claim.Blocks {
			paths[r.blockPath(base)] = true
		}
	}
	entries, err := r.entriesIn(ctx, slices.Sorted(maps.Keys(paths)))
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if !entry.Held() || !r.ended[entry.Holder.Claim] {
			continue
		}
		if err := r.Release(ctx, entry); err != nil {
			return err
		}
		r.notef("released %s again from %s", entry.Addr, entry.Holder)
	}
	return nil
}
