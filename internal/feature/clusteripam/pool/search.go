package pool

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model/cnierr"
)

// window is how many blocks nodes spread over. More means fewer conflicts, but each
// block that was ever used stays as a variable.
const window = 256

// ErrExhausted says that a set has no address to give. These are host-local's
// words, which callers look for.
var ErrExhausted = cnierr.NoAddress.Errorf("no IP addresses available")

// takeAny takes some address of the set. It tries a block at random, and then those
// that are not known to be full. So the number of requests does not depend on the
// number of leases.
func (a *acquisition) takeAny(ctx context.Context, set Set) (netip.Addr, error) {
	full := map[netip.Addr]bool{}
	for {
		base, ok := a.choose(set, full)
		if !ok {
			break
		}
		addr, err := a.takeFrom(ctx, set, base)
		if !errors.Is(err, errBlockFull) {
			return addr, err
		}
		if len(full) == 0 {
			if err := a.survey(ctx, set, full); err != nil {
				return netip.Addr{}, err
			}
		} else {
			a.noteFull(ctx, base, a.seen) // the survey missed it
		}
		full[base] = true
	}
	if a.passedOver != "" {
		return netip.Addr{}, fmt.Errorf("%w in range set %s: somebody has each address that has no lease, as %s; "+
			`widen the range, or set ipam.probeTime to "0s" if a proxy answers for all addresses`, ErrExhausted, set, a.passedOver)
	}
	return netip.Addr{}, fmt.Errorf("%w in range set %s; `nomad-cluster-ipam list` shows who holds them", ErrExhausted, set)
}

// choose picks one of the first blocks that are not full.
func (p *Pool) choose(set Set, full map[netip.Addr]bool) (base netip.Addr, ok bool) {
	var open []netip.Addr
	for base := range set.blocks() {
		if !full[base] {
			open = append(open, base)
		}
		if len(open) == window {
			break
		}
	}
	if len(open) == 0 {
		return netip.Addr{}, false
	}
	return open[p.Rand.IntN(len(open))], true
}

var errBlockFull = errors.New("the block is full")

// takeFrom takes a free address of one block.
func (a *acquisition) takeFrom(ctx context.Context, set Set, base netip.Addr) (addr netip.Addr, err error) {
	err = a.take(ctx, set, base, func(b *block) error {
		var free []netip.Addr
		for _, addr = range set.within(base) {
			lease, leased := b.Leases[addr]
			if lease.Holder.Claim == a.claim.Holder.Claim {
				return nil // an earlier write was applied after all
			}
			if !leased {
				free = append(free, addr)
			}
		}
		// The next is the first after b.Last, or else the first of all.
		next := max(0, slices.IndexFunc(free, b.Last.Less))
		silent, err := a.firstSilent(ctx, slices.Concat(free[next:], free[:next]))
		if err != nil {
			return err
		}
		addr = silent
		b.Last = addr
		return a.enter(b, addr)
	})
	return addr, err
}
