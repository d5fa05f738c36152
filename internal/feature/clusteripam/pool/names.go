package pool

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model/cnierr"
)

// takeReserved takes the address that the claim's name stands for. It returns the
// zero address if that has been released and has gone to someone else.
func (a *acquisition) takeReserved(ctx context.Context, set Set, addr netip.Addr) (taken netip.Addr, err error) {
	err = a.takeOver(ctx, set, addr, func(b *block) error {
		lease, leased := b.Leases[addr]
		if leased && lease.Name != a.claim.Name {
			taken = netip.Addr{}
			return nil // the write proves that the read was not stale
		}
		taken = addr
		// The old holder is usually on its way out, so the runtime should try again.
		what := fmt.Sprintf("the name %s (%s)", a.claim.Name, addr)
		if err := a.checkReplaceable(ctx, lease, what, cnierr.Retry); err != nil {
			return err
		}
		if err := a.checkSilent(ctx, addr, what, cnierr.Retry); err != nil {
			return err
		}
		return a.enter(b, addr)
	})
	return taken, err
}

// readName returns the addresses of the claim's name, if it has one.
func (a *acquisition) readName(ctx context.Context, req Request) ([]netip.Addr, uint64, error) {
	if req.Name.IsZero() {
		return nil, 0, nil
	}
	bound, index, err := load[binding](ctx, a.Pool, a.namePath(req.Name))
	for _, addr := range bound.Addrs {
		if !req.admits(addr, bound.Addrs) {
			return nil, 0, cnierr.AddressTaken.Errorf("the name %s stands for %s, which the ranges or the requested address rule out; "+
				"to renumber it, run `nomad-cluster-ipam release --forget --name %[1]s`", req.Name, addr)
		}
	}
	return bound.Addrs, index, err
}

// admits reports whether the request can be served with addr, which is one of a name's addresses:
// it is the first of those in some set, and no other address of that set is asked for.
func (r Request) admits(addr netip.Addr, bound []netip.Addr) bool {
	i := slices.IndexFunc(r.Sets, func(s Set) bool { return s.among(bound) == addr })
	if i < 0 {
		return false
	}
	fixed := r.Sets[i].among(r.Fixed)
	return !fixed.IsValid() || fixed == addr
}

// bindName makes the claim's name stand for addrs, which the claim holds, unless
// someone has made it stand for others since it was read.
func (a *acquisition) bindName(ctx context.Context, addrs []netip.Addr, readAt uint64) error {
	if a.claim.Name.IsZero() {
		return nil
	}
	wanted := bindingOf(a.claim.Name, addrs)
	_, err := update(ctx, a.Pool, a.namePath(a.claim.Name), func(b *binding, index uint64) error {
		if index != readAt && !slices.Equal(b.Addrs, wanted.Addrs) {
			return errOvertaken
		}
		*b = wanted
		return nil
	})
	return err
}
