package pool

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad"
)

// acquisition is the work on one new claim.
type acquisition struct {
	Node
	claim *Claim
	// seen describes the block that take last read or wrote.
	seen fullNote
	// polls counts the looks at a stopped holder's lease.
	polls int
}

// A client reports an allocation stopped just before it sends the DEL, so a successor
// gives that DEL a moment.
const (
	handoverPolls    = 8
	handoverInterval = 200 * time.Millisecond
)

var errHandover = errors.New("the stopped holder's DEL may be on its way")

func (a *acquisition) run(ctx context.Context, req Request) error {
	bound, boundAt, err := a.readName(ctx, req)
	if err != nil {
		return err
	}
	// All rivals for a name go through the sets in the same order, so the first
	// address decides between them.
	var addrs []netip.Addr
	for _, set := range req.Sets {
		var addr netip.Addr
		if reserved := set.among(bound); reserved.IsValid() {
			if addr, err = a.takeReserved(ctx, set, reserved); err != nil {
				return err
			}
		}
		switch fixed := set.among(req.Fixed); {
		case addr.IsValid():
		case fixed.IsValid():
			addr, err = fixed, a.takeFixed(ctx, set, fixed)
		default:
			addr, err = a.takeAny(ctx, set)
		}
		if err != nil {
			return err
		}
		addrs = append(addrs, addr)
	}
	if err := a.bindName(ctx, addrs, boundAt); err != nil {
		return err
	}
	a.claim.Addrs = addrs
	return a.Journal.Save(a.claim)
}

// enter puts the claim's lease in a block that is about to be written.
func (a *acquisition) enter(b *block, addr netip.Addr) error {
	if b.Leases == nil {
		b.Leases = map[netip.Addr]Lease{}
	}
	b.Leases[addr] = Lease{Name: a.claim.Name, Holder: a.claim.Holder.stored()}
	if slices.Contains(a.claim.Blocks, blockOf(addr)) {
		return nil
	}
	a.claim.Blocks = append(a.claim.Blocks, blockOf(addr))
	return a.Journal.Save(a.claim)
}

// yields returns nil if the claim may replace the lease's holder. Otherwise the
// error has the given code.
func (a *acquisition) yields(ctx context.Context, lease Lease, what string, code cnierr.Code) error {
	holder, self := lease.Holder, a.claim.Holder.stored()
	switch {
	case !lease.Held() || holder.Claim == self.Claim:
		return nil
	case !holder.IsAllocation():
		return code.Errorf("%s is held by %s; it is free after that container's DEL, or `nomad-cluster-ipam release`", what, holder)
	case holder.Attachment == self.Attachment && holder.Node == self.Node:
		return nil // the same allocation, on a node that has lost its journal
	}
	switch state, err := a.Cluster.State(ctx, holder.ContainerID); {
	case err != nil:
		return err
	case state == nomad.Running:
		return code.Errorf("%s is held by %s, which is running; stop it first", what, holder)
	case state == nomad.Stopped && a.mayWait(ctx):
		return errHandover
	default:
		return code.Errorf("%s is held by %w", what, DoubtError{holder, state})
	}
}

// mayWait counts a look at a stopped holder's lease, and reports whether there is time for another.
func (a *acquisition) mayWait(ctx context.Context) bool {
	deadline, bounded := ctx.Deadline()
	a.polls++
	return a.polls <= handoverPolls && (!bounded || time.Until(deadline) > time.Second)
}

// DoubtError says that Nomad cannot tell whether a holder still has its address. Its own node can.
type DoubtError struct {
	Holder Holder
	State  nomad.State
}

func (e DoubtError) Error() string {
	return fmt.Sprintf("%s, which is %s and may still be using it; run `nomad-cluster-ipam gc` on that node, "+
		"or make sure that the node is off and run `nomad-cluster-ipam release`", e.Holder, e.State)
}

// take is updateBlock for a change that may leave the set no address in the block.
func (a *acquisition) take(ctx context.Context, set Set, addr netip.Addr, change func(*block) error) (err error) {
	a.seen, err = a.updateBlock(ctx, addr, func(b *block) error {
		err := change(b)
		b.Full = set.maskIn(addr)&b.free(addr) == 0
		return err
	})
	return err
}

// takeOver is take for a change that calls yields.
func (a *acquisition) takeOver(ctx context.Context, set Set, addr netip.Addr, change func(*block) error) error {
	for {
		if err := a.take(ctx, set, addr, change); !errors.Is(err, errHandover) {
			return err
		}
		time.Sleep(handoverInterval)
	}
}

// takeFixed takes an address that the job asked for.
func (a *acquisition) takeFixed(ctx context.Context, set Set, addr netip.Addr) error {
	what := "the requested address " + addr.String()
	return a.takeOver(ctx, set, addr, func(b *block) error {
		lease := b.Leases[addr]
		if !lease.Name.IsZero() && lease.Name != a.claim.Name {
			return cnierr.AddressTaken.Errorf("%s is reserved for the name %s; ask for that name, or for another address", what, lease.Name)
		}
		if err := a.yields(ctx, lease, what, cnierr.AddressTaken); err != nil {
			return err
		}
		return a.enter(b, addr)
	})
}

// takeReserved takes the address that the claim's name stands for. It returns the
// zero address if that has been released and has gone to someone else.
func (a *acquisition) takeReserved(ctx context.Context, set Set, addr netip.Addr) (taken netip.Addr, err error) {
	err = a.takeOver(ctx, set, addr, func(b *block) error {
		lease, leased := b.Leases[addr]
		if taken = addr; leased && lease.Name != a.claim.Name {
			taken = netip.Addr{}
			return nil // the write proves that the read was not stale
		}
		// The old holder is usually on its way out, so the runtime should try again.
		if err := a.yields(ctx, lease, "the name "+a.claim.Name.String()+" ("+addr.String()+")", cnierr.Retry); err != nil {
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
		i := slices.IndexFunc(req.Sets, func(s Set) bool { return s.among(bound.Addrs) == addr })
		if i < 0 || (req.Sets[i].among(req.Fixed).IsValid() && req.Sets[i].among(req.Fixed) != addr) {
			return nil, 0, cnierr.AddressTaken.Errorf("the name %s stands for %s, which the ranges or the requested address rule out; "+
				"to renumber it, run `nomad-cluster-ipam release --forget --name %[1]s`", req.Name, addr)
		}
	}
	return bound.Addrs, index, err
}

// bindName makes the claim's name stand for addrs, which the claim holds, unless
// someone has made it stand for others since it was read.
func (a *acquisition) bindName(ctx context.Context, addrs []netip.Addr, readAt uint64) error {
	if a.claim.Name.IsZero() {
		return nil
	}
	sorted := slices.SortedFunc(slices.Values(addrs), netip.Addr.Compare)
	_, err := update(ctx, a.Pool, a.namePath(a.claim.Name), func(b *binding, index uint64) error {
		if index != readAt && !slices.Equal(b.Addrs, sorted) {
			return errOvertaken
		}
		*b = binding{a.claim.Name, sorted}
		return nil
	})
	return err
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
		if len(free) == 0 {
			return errBlockFull
		}
		addr = free[max(0, slices.IndexFunc(free, b.Last.Less))]
		b.Last = addr
		return a.enter(b, addr)
	})
	return addr, err
}
