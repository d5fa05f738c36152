package pool

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model/cnierr"
)

// LAN tells who really has an address. The store cannot, once it has been restored or rebuilt.
type LAN interface {
	// Ask starts to find out whether anybody has an address, on this host or elsewhere.
	Ask(ctx context.Context, addr netip.Addr) Answer
	// Look looks at this host once, and returns what it has seen.
	Look(ctx context.Context) Host
}

// Answer waits for the outcome of a question, and may be called again. It describes who has the
// address, or returns "" for nobody.
type Answer func() (who string, err error)

// Host is what one look at a node has shown.
type Host interface {
	// Judge tells whether a claim's addresses are in use on the node.
	Judge(claim *Claim) liveness.Verdict
}

// errAnswered says that somebody has an address that the claim has just taken.
var errAnswered = errors.New("somebody on the LAN has the address")

// ask asks the LAN about an address, unless the claim has done so before.
func (a *acquisition) ask(ctx context.Context, addr netip.Addr) Answer {
	if a.asked[addr] == nil {
		a.asked[addr] = a.LAN.Ask(ctx, addr)
	}
	return a.asked[addr]
}

// whoHas is called before an address is taken. Nearly always nobody has it, so an acquisition that
// is not wary only starts the question, and writes the lease while that is under way.
func (a *acquisition) whoHas(ctx context.Context, addr netip.Addr) (who string, err error) {
	answer := a.ask(ctx, addr)
	if !a.wary {
		return "", nil
	}
	return answer()
}

// confirm returns errAnswered unless the LAN has stayed silent about all of addrs.
func (a *acquisition) confirm(ctx context.Context, addrs []netip.Addr) error {
	for _, addr := range addrs {
		who, err := a.ask(ctx, addr)()
		if err != nil {
			return err
		}
		if who != "" {
			return errAnswered
		}
	}
	return nil
}

// checkSilent returns an error with the given code if somebody has an address that the job has asked
// for. That may be the job's previous allocation, so it gets a moment to leave.
func (a *acquisition) checkSilent(ctx context.Context, addr netip.Addr, what string, code cnierr.Code) error {
	who, err := a.whoHas(ctx, addr)
	if who == "" {
		return err
	}
	a.polls++
	if a.mayWait(ctx) {
		delete(a.asked, addr)
		return errHandover
	}
	return code.Errorf("%s is in use by %s, which has no lease for it; take the address from there, or ask for another", what, who)
}

// firstSilent returns the first of addrs that nobody has, or errBlockFull.
func (a *acquisition) firstSilent(ctx context.Context, addrs []netip.Addr) (netip.Addr, error) {
	for _, addr := range addrs {
		who, err := a.whoHas(ctx, addr)
		if who == "" {
			return addr, err
		}
		a.passedOver = fmt.Sprintf("%s is in use by %s", addr, who)
	}
	return netip.Addr{}, errBlockFull
}
