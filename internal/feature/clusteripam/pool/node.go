package pool

import (
	"context"
	"crypto/rand"
	"errors"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad"
)

// Journal is a node's durable list of its claims. A claim is live until it is
// withdrawn, and then waits to be settled with the cluster. It never lives again.
type Journal interface {
	// Live returns an attachment's claim, or nil.
	Live(Attachment) (*Claim, error)
	Save(*Claim) error
	// Withdraw does nothing if the attachment has no live claim.
	Withdraw(Attachment) error
	// Withdrawn lists the claims to settle, the latest withdrawn first. Some may come with an error.
	Withdrawn() ([]*Claim, error)
	// Forget turns a withdrawn claim into a settled one.
	Forget(*Claim) error
	// AllLive lists the live claims, and Settled those that were settled lately, the latest first.
	AllLive() ([]*Claim, error)
	Settled() ([]*Claim, error)
}

// Node is one machine's access to a pool. The caller keeps calls for the same
// attachment apart.
type Node struct {
	*Pool
	Journal Journal
	LAN     LAN
}

// Request is what an ADD asks for.
type Request struct {
	// Lease is the lease to take. Acquire fills in the holder's Claim.
	Lease
	Netns string
	Sets  []Set
	// Fixed holds addresses that must be in the result.
	Fixed []netip.Addr
}

func (r Request) validate() error {
	for _, addr := range r.Fixed {
		i := slices.IndexFunc(r.Sets, func(s Set) bool { return s.Has(addr) })
		if i < 0 {
			return cnierr.Config.Errorf("the requested address %s is a gateway or outside the ranges %v; ask for one within them",
				addr, r.Sets)
		}
		if first := r.Sets[i].among(r.Fixed); first != addr {
			return cnierr.Config.Errorf("the requested addresses %s and %s are in the same range set; ask for one of them", first, addr)
		}
	}
	return nil
}

// Acquire returns one address of each set, in order. If the attachment has them
// already it gets the same again. After an error, whatever this call took is
// withdrawn and waits for Settle.
func (n Node) Acquire(ctx context.Context, req Request) ([]netip.Addr, error) {
	if err := req.validate(); err != nil {
		return nil, err
	}
	claim, err := n.Journal.Live(req.Holder.Attachment)
	if err != nil {
		return nil, err
	}
	if claim != nil && len(claim.Addrs) > 0 {
		if addrs, err := n.renew(ctx, claim, req); !errors.Is(err, errOvertaken) {
			return addrs, err
		}
	}
	var wary bool
	for attempt := 0; ; attempt++ {
		if claim != nil { // from a killed call, overtaken, or answered
			if err := n.Journal.Withdraw(req.Holder.Attachment); err != nil {
				return nil, err
			}
			if err := n.settle(ctx, claim); err != nil {
				return nil, err
			}
		}
		claim = &Claim{Lease: req.Lease, Netns: req.Netns}
		claim.Holder.Claim = rand.Text()
		work := &acquisition{Node: n, claim: claim, asked: map[netip.Addr]Answer{}, wary: wary}
		err := work.run(ctx, req)
		if err == nil {
			return claim.Addrs, nil
		}
		if errors.Is(err, errAnswered) {
			wary = true
			continue
		}
		again := errors.Is(err, errOvertaken)
		if again {
			outOfTime := nomad.Pause(ctx, n.Rand, attempt)
			again = outOfTime == nil
		}
		if !again {
			return nil, errors.Join(err, n.Journal.Withdraw(req.Holder.Attachment))
		}
	}
}

// errOvertaken says that a claim cannot stand, but that a new one might.
var errOvertaken = cnierr.Retry.Errorf("another node changed the address's owner meanwhile")

// renew serves a repeated ADD. The journal alone will not do: while the node was
// down, an operator may have given its addresses away.
func (n Node) renew(ctx context.Context, claim *Claim, req Request) ([]netip.Addr, error) {
	var addrs []netip.Addr
	for _, set := range req.Sets {
		addrs = append(addrs, set.among(claim.Addrs))
	}
	lacksSet := slices.Contains(addrs, netip.Addr{})
	lacksFixed := slices.ContainsFunc(req.Fixed, func(addr netip.Addr) bool { return !slices.Contains(addrs, addr) })
	if claim.Name != req.Name || lacksSet || lacksFixed {
		return nil, cnierr.AddressTaken.Errorf("%s already holds %v under another name, requested address or range; send DEL first",
			claim.Holder, claim.Addrs)
	}
	err := n.checkHeld(ctx, claim, addrs)
	if errors.Is(err, errOvertaken) {
		// A restore may have taken the lease from a container that still runs.
		err = n.newReview(ctx).writeBack(ctx, claim)
		if err == nil {
			err = n.checkHeld(ctx, claim, addrs)
		}
	}
	if err != nil {
		return nil, err
	}
	claim.Netns = req.Netns
	return addrs, n.Journal.Save(claim)
}

// checkHeld returns errOvertaken unless the claim has the leases of addrs.
func (n Node) checkHeld(ctx context.Context, claim *Claim, addrs []netip.Addr) error {
	for _, addr := range addrs {
		var ours bool
		_, err := n.updateBlock(ctx, addr, func(b *block) error {
			ours = b.Leases[addr].Holder.Claim == claim.Holder.Claim
			return nil
		})
		if err != nil {
			return err
		}
		if !ours {
			return errOvertaken
		}
	}
	return nil
}

// Settle frees the addresses of withdrawn claims. It needs no lock.
func (n Node) Settle(ctx context.Context) (settled []*Claim, err error) {
	claims, err := n.Journal.Withdrawn()
	for _, claim := range claims {
		settleErr := n.settle(ctx, claim)
		if settleErr == nil {
			settled = append(settled, claim)
			continue
		}
		err = errors.Join(err, settleErr)
		if ctx.Err() != nil {
			break
		}
	}
	return settled, err
}

func (n Node) settle(ctx context.Context, claim *Claim) error {
	if err := n.drop(ctx, claim.Lease, claim.Blocks); err != nil {
		return err
	}
	return n.Journal.Forget(claim)
}
