package pool

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/cnierr"
)

const (
	// window is how many blocks nodes spread over. More means fewer conflicts, but
	// each block that was ever used stays as a variable.
	window = 256
	// maxFullBlocks covers a /16, and keeps a fullBlocks within the size of a variable.
	maxFullBlocks = 1024
	// noteTime bounds the upkeep of fullBlocks, which no ADD depends on.
	noteTime = 500 * time.Millisecond
)

// ErrExhausted says that a set has no address to give. These are host-local's
// words, which callers look for.
var ErrExhausted = cnierr.NoAddress.Errorf("no IP addresses available")

// takeAny takes some address of the set. It tries a block at random, then one that
// is not known to be full, and only then looks for stopped holders. So short of
// exhaustion, the number of requests does not depend on the number of leases.
func (a *acquisition) takeAny(ctx context.Context, set Set) (netip.Addr, error) {
	full := map[netip.Addr]bool{}
	for base, ok := a.choose(set, full); ok; base, ok = a.choose(set, full) {
		if addr, err := a.takeFrom(ctx, set, base, nil); !errors.Is(err, errBlockFull) {
			return addr, err
		}
		if len(full) == 0 {
			if err := a.survey(ctx, set, full); err != nil {
				return netip.Addr{}, err
			}
		} else {
			a.noteFull(ctx, set, base, a.seen) // the survey missed it
		}
		full[base] = true
	}

	stopped, err := a.Cluster.Stopped(ctx)
	if err != nil {
		return netip.Addr{}, err
	}
	if len(stopped) > 0 {
		blocks := slices.Collect(set.blocks())
		for _, i := range a.Rand.Perm(len(blocks)) {
			if addr, err := a.takeFrom(ctx, set, blocks[i], stopped); !errors.Is(err, errBlockFull) {
				return addr, err
			}
		}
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

// survey adds to full each block that has not changed since it was noted as full.
func (p *Pool) survey(ctx context.Context, set Set, full map[netip.Addr]bool) error {
	noted, _, err := load[fullBlocks](ctx, p, p.fullPath(set))
	if err != nil {
		return err
	}
	indexes, err := p.Cluster.List(ctx, p.blockDir())
	for base, index := range noted {
		if indexes[p.blockPath(base)] == index {
			full[base] = true
		}
	}
	return err
}

// updateBlock changes the block of addr, and notes it if that leaves it full.
func (a *acquisition) updateBlock(ctx context.Context, set Set, addr netip.Addr, change func(*block) error) (err error) {
	var full bool
	a.seen, err = update(ctx, a.Pool, a.blockPath(addr), func(b *block, _ uint64) error {
		err := change(b)
		full = !slices.ContainsFunc(set.within(addr), func(addr netip.Addr) bool { return b.Leases[addr] == Lease{} })
		return err
	})
	if err == nil && full {
		a.noteFull(ctx, set, blockOf(addr), a.seen)
	}
	return err
}

var errNoted = errors.New("already noted")

func (p *Pool) noteFull(ctx context.Context, set Set, base netip.Addr, index uint64) {
	ctx, cancel := context.WithTimeout(ctx, noteTime)
	defer cancel()
	// After a failure, the next node to find the block full notes it.
	_, _ = update(ctx, p, p.fullPath(set), func(noted *fullBlocks, _ uint64) error {
		if known, ok := (*noted)[base]; (ok && known >= index) || (!ok && len(*noted) >= maxFullBlocks) {
			return errNoted
		}
		all := fullBlocks{}
		maps.Copy(all, *noted)
		all[base], *noted = index, all
		return nil
	})
}
