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
	// polls counts the looks at the lease of a holder that may be leaving.
	polls int
	// asked has the questions to the LAN. wary makes the claim wait for the answer before it takes an address.
	asked map[netip.Addr]Answer
	wary  bool
	// passedOver describes the last free address that somebody on the LAN has.
	passedOver string
}

// A client reports an allocation stopped just before it sends the DEL, so a successor
// gives that DEL a moment.
const (
	handoverPolls    = 8
	handoverInterval = 200 * time.Millisecond
)

var errHandover = errors.New("the stopped holder's DEL may be on its way")

// run takes an address from each set, binds the name to them, and saves the finished claim.
func (a *acquisition) run(ctx context.Context, req Request) error {
	bound, boundAt, err := a.readName(ctx, req)
	if err != nil {
		return err
	}
	// All rivals for a name go through the sets in the same order, so the first
	// address decides between them.
	var addrs []netip.Addr
	for _, set := range req.Sets {
		addr, err := a.takeOne(ctx, set, bound, req.Fixed)
		if err != nil {
			return err
		}
		addrs = append(addrs, addr)
	}
	if err := a.confirm(ctx, addrs); err != nil {
		return err
	}
	if err := a.bindName(ctx, addrs, boundAt); err != nil {
		return err
	}
	a.claim.Addrs = addrs
	return a.Journal.Save(a.claim)
}

// takeOne takes an address of the set: the one that is bound to the claim's name, or else the one
// among fixed, or else any.
func (a *acquisition) takeOne(ctx context.Context, set Set, bound, fixed []netip.Addr) (netip.Addr, error) {
	if reserved := set.among(bound); reserved.IsValid() {
		addr, err := a.takeReserved(ctx, set, reserved)
		if err != nil || addr.IsValid() {
			return addr, err
		}
	}
	if addr := set.among(fixed); addr.IsValid() {
		return addr, a.takeFixed(ctx, set, addr)
	}
	return a.takeAny(ctx, set)
}

// enter puts the claim's lease in a block that is about to be written.
func (a *acquisition) enter(b *block, addr netip.Addr) error {
	b.put(addr, a.claim.stored())
	if slices.Contains(a.claim.Blocks, blockOf(addr)) {
		return nil
	}
	a.claim.Blocks = append(a.claim.Blocks, blockOf(addr))
	return a.Journal.Save(a.claim)
}

// checkReplaceable returns nil if the claim may replace the lease's holder. Otherwise the
// error has the given code.
func (a *acquisition) checkReplaceable(ctx context.Context, lease Lease, what string, code cnierr.Code) error {
	holder := lease.Holder
	self := a.claim.Holder.stored()
	switch {
	case !lease.Held() || holder.Claim == self.Claim:
		return nil
	case !holder.IsAllocation():
		return code.Errorf("%s is held by %s; it is free after that container's DEL, or `nomad-cluster-ipam release`", what, holder)
	case holder.Attachment == self.Attachment && holder.Node == self.Node:
		return nil // the same allocation, on a node that has lost its journal
	}
	state, err := a.Cluster.State(ctx, holder.ContainerID)
	switch {
	case err != nil:
		return err
	case state == nomad.Running:
		return code.Errorf("%s is held by %s, which is running; stop it first", what, holder)
	case state == nomad.Stopped:
		a.polls++
		if a.mayWait(ctx) {
			return errHandover
		}
	}
	return code.Errorf("%s is held by %w", what, DoubtError{holder, state})
}

// mayWait reports whether there is time for another look at a stopped holder's lease.
func (a *acquisition) mayWait(ctx context.Context) bool {
	deadline, bounded := ctx.Deadline()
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

// take applies a change that takes an address, and marks the block as full if the set then has no
// free address there.
func (a *acquisition) take(ctx context.Context, set Set, addr netip.Addr, change func(*block) error) (err error) {
	a.seen, err = a.updateBlock(ctx, addr, func(b *block) error {
		err := change(b)
		b.Full = set.maskIn(addr)&b.free(addr) == 0
		return err
	})
	return err
}

// takeOver is take for an address that may have a holder. It tries again while that holder's DEL
// may be on its way.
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
		if err := a.checkReplaceable(ctx, lease, what, cnierr.AddressTaken); err != nil {
			return err
		}
		if err := a.checkSilent(ctx, addr, what, cnierr.AddressTaken); err != nil {
			return err
		}
		return a.enter(b, addr)
	})
}
