package pool

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"time"
)

const (
	// maxFullBlocks covers a /16, and keeps a fullBlocks within the size of a variable.
	maxFullBlocks = 1024
	// noteTime bounds the upkeep of fullBlocks, which no call depends on.
	noteTime = 500 * time.Millisecond
)

// fullBlocks lists the blocks that were last seen full. Any change to a block
// outdates its note, so a release need not come here, and a lost update costs one
// read and never an address.
type fullBlocks map[netip.Addr]fullNote

// fullNote describes one version of a block. The keys are short so that all fit.
type fullNote struct {
	Index uint64 `json:"i"`
	// Free has a bit for each address without a lease. Those were outside the noting
	// node's ranges, but another node's, or next week's, may include them.
	Free uint64 `json:"f,omitempty"`
}

// mask returns a bit for each address in addr's block that passes the test.
func mask(addr netip.Addr, test func(netip.Addr) bool) (bits uint64) {
	for offset := range byte(blockSize) {
		if test(atOffset(addr, offset)) {
			bits |= 1 << offset
		}
	}
	return bits
}

func (s Set) maskIn(addr netip.Addr) uint64 { return mask(addr, s.Has) }

func (b *block) free(addr netip.Addr) uint64 {
	return mask(addr, func(addr netip.Addr) bool { return b.Leases[addr] == Lease{} })
}

// updateBlock changes the block of addr, and renews its note if it is then full. It
// describes the version that it wrote, or that change refused.
func (p *Pool) updateBlock(ctx context.Context, addr netip.Addr, change func(*block) error) (note fullNote, err error) {
	var full bool
	note.Index, err = update(ctx, p, p.blockPath(addr), func(b *block, _ uint64) error {
		before := len(b.Leases)
		err := change(b)
		b.Full = b.Full && len(b.Leases) >= before
		full = b.Full
		note.Free = b.free(addr)
		return err
	})
	if err == nil && full {
		p.noteFull(ctx, blockOf(addr), note)
	}
	return note, err
}

var errNoted = errors.New("already noted")

func (p *Pool) noteFull(ctx context.Context, base netip.Addr, note fullNote) {
	ctx, cancel := context.WithTimeout(ctx, noteTime)
	defer cancel()
	// After a failure, the next node to find the block full notes it.
	_, _ = update(ctx, p, p.fullPath(), func(noted *fullBlocks, _ uint64) error {
		known, listed := (*noted)[base]
		upToDate := listed && known.Index >= note.Index
		noRoom := !listed && len(*noted) >= maxFullBlocks
		if upToDate || noRoom {
			return errNoted
		}
		all := fullBlocks{}
		maps.Copy(all, *noted)
		all[base] = note
		*noted = all
		return nil
	})
}

// survey adds to full each block that is known to have no address for the set.
func (p *Pool) survey(ctx context.Context, set Set, full map[netip.Addr]bool) error {
	noted, _, err := load[fullBlocks](ctx, p, p.fullPath())
	if err != nil {
		return err
	}
	indexes, err := p.Cluster.List(ctx, p.blockDir())
	for base, note := range noted {
		unchanged := indexes[p.blockPath(base)] == note.Index
		if unchanged && (note.Free == 0 || note.Free&set.maskIn(base) == 0) {
			full[base] = true
		}
	}
	return err
}
