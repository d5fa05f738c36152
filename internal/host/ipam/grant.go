package ipam

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"net/netip"
	"os"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Why Allocate fails, apart from I/O.
var (
	ErrFull        = errors.New("no IP addresses available")
	ErrUnavailable = errors.New("is not available")
)

// Grant is an address, and the range that it is from.
type Grant struct {
	Addr  netip.Addr
	Range model.Range
}

// Allocate leases to owner one address from each set, as host-local does and under its
// lock: a requested one if the set has it, and otherwise the next that is free. It
// reads no lease, so the caller must know that owner holds none yet. If it fails, it
// leaves none.
func (d Dir) Allocate(ctx context.Context, owner Owner, sets []model.Ranges, requested []netip.Addr) (grants []Grant, err error) {
	chosen := make([]netip.Addr, len(sets))
	for _, addr := range requested {
		set := slices.IndexFunc(sets, func(set model.Ranges) bool { return set.CanLease(addr) })
		switch {
		case set < 0:
			return nil, fmt.Errorf("requested address %s %w: it is in no range; ask for one that is", addr, ErrUnavailable)
		case chosen[set].IsValid():
			return nil, fmt.Errorf("requested address %s %w beside %s; ask for one from each set of ranges",
				addr, ErrUnavailable, chosen[set])
		}
		chosen[set] = addr
	}
	if err := d.create(); err != nil {
		return nil, err
	}
	err = d.locked(ctx, func() error {
		for i, set := range sets {
			grant, err := d.allocateFrom(owner, i, set, chosen[i])
			if grant.Addr.IsValid() {
				grants = append(grants, grant)
			}
			if err != nil {
				for _, grant := range grants {
					err = errors.Join(err, os.Remove(d.path(grant.Addr)))
				}
				grants = nil
				return err
			}
		}
		return nil
	})
	return grants, err
}

// allocateFrom returns a Grant whenever it has made a file, even with an error.
func (d Dir) allocateFrom(owner Owner, index int, set model.Ranges, requested netip.Addr) (Grant, error) {
	var candidates iter.Seq[Grant]
	if requested.IsValid() {
		candidates = slices.Values([]Grant{{requested, set[rangeOf(set, requested)]}})
	} else {
		candidates = roundRobin(set, d.LastReserved(index))
	}
	for grant := range candidates {
		if grant.Addr == grant.Range.Gateway {
			continue
		}
		file, err := os.OpenFile(d.path(grant.Addr), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if errors.Is(err, fs.ErrExist) {
			continue
		}
		if err != nil {
			return Grant{}, err
		}
		_, err = file.Write(owner.content())
		return grant, errors.Join(err, file.Close(), d.setCursor(index, grant.Addr))
	}
	if requested.IsValid() {
		return Grant{}, fmt.Errorf("requested address %s %w: it is leased, or the gateway; ask for another", requested, ErrUnavailable)
	}
	return Grant{}, fmt.Errorf("%w from %s to %s", ErrFull, set[0].First, set[len(set)-1].Last)
}

// setCursor writes over the old text. Emptying the file first would have ext4 and XFS
// start to write it to disk when it is closed.
func (d Dir) setCursor(rangeSet int, addr netip.Addr) error {
	file, err := os.OpenFile(d.cursor(rangeSet), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	size, err := file.WriteString(addr.String())
	return errors.Join(err, file.Truncate(int64(size)), file.Close())
}

func rangeOf(set model.Ranges, addr netip.Addr) int {
	return slices.IndexFunc(set, func(r model.Range) bool { return r.Contains(addr) })
}

// roundRobin yields every address of a set once, starting after last if that is one.
func roundRobin(set model.Ranges, last netip.Addr) iter.Seq[Grant] {
	return func(yield func(Grant) bool) {
		at := rangeOf(set, last)
		if at < 0 {
			at = len(set) - 1
			last = set[at].Last
		}
		for addr := last; ; {
			if addr == set[at].Last {
				at = (at + 1) % len(set)
				addr = set[at].First
			} else {
				addr = addr.Next()
			}
			if !yield(Grant{addr, set[at]}) || addr == last {
				return
			}
		}
	}
}
