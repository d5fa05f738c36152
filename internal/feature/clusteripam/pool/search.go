package pool

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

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
	for base, ok := a.choose(set, full); ok; base, ok = a.choose(set, full) {
		if addr, err := a.takeFrom(ctx, set, base); !errors.Is(err, errBlockFull) {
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
	return netip.Addr{}, fmt.Errorf("%w in range set %s; `nomad-cluster-ipam list` shows who holds them", ErrExhausted, set)
}

// choose picks one of the first blocks that are not full.
func (p *Pool) choose(set Set, full map[netip.Addr]bool) (base netip.Addr, ok bool) {
	var open []netip.Addr
	for base := range set.blocks() {
		if !full[base] {
			if open = append(open, base); len(open) == window {
				break
			}
		}
	}
	if len(open) == 0 {
		return netip.Addr{}, false
	}
	return open[p.Rand.IntN(len(open))], true
}
