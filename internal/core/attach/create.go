package attach

import (
	"context"
	"errors"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/driver"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/desired"
)

const (
	// maxAttempts bounds the attempts of one ADD.
	maxAttempts = 6
	// maxRaceAttempts bounds those that fail because another program got in the way.
	maxRaceAttempts = 3
)

// create makes a new attachment, and tries again where it can remove the cause of a failure.
func (a *addition) create(ctx context.Context) error {
	if err := a.checkNamesAreFree(); err != nil {
		return err
	}
	if err := a.prepareAddrs(ctx); err != nil {
		return err
	}
	for attempts := 1; ; attempts++ {
		err := a.attempt(ctx)
		if err == nil || ctx.Err() != nil {
			return err
		}
		if attempts < maxAttempts {
			retry := a.removeCause(ctx, err, attempts)
			if retry {
				continue
			}
		}
		if errors.Is(err, driver.ErrPoolFull) {
			return cnierr.NoAddress.Errorf("%w; every address has a running owner, so widen the range or stop some containers", err)
		}
		return err
	}
}

// checkNamesAreFree fails if the container has an interface with a name that the plan needs.
func (a *addition) checkNamesAreFree() error {
	for _, name := range a.plan.Names() {
		existing, err := a.netns.Link(name)
		if err != nil {
			return err
		}
		if existing != nil {
			return cnierr.InterfaceExists.Errorf("the container already has an interface %s that this plugin did not make; "+
				"remove it, or choose another CNI_IFNAME", name)
		}
	}
	return nil
}

// removeCause does what it can about the failure of the latest attempt, and reports whether
// another may succeed.
func (a *addition) removeCause(ctx context.Context, failure error, attempts int) (retry bool) {
	switch {
	case errors.Is(failure, driver.ErrNotAvailable) && len(a.prefer) > 0:
		a.prefer = nil // do without the preferred addresses
		return true
	case errors.Is(failure, driver.ErrNoBridge):
		// The next attempt's first transaction creates the bridge again.
		return attempts < maxRaceAttempts
	case errors.Is(failure, desired.ErrDuplicate):
		// IPAM goes on to its next address, unless this one was asked for.
		return len(a.plan.Request.Addrs) == 0 && attempts < maxRaceAttempts
	case errors.Is(failure, driver.ErrPoolFull):
		// Only host-local's pools can be seen into, so the others get one more try regardless.
		madeRoom := heal.MakeRoom(ctx, a.Host, a.plan.Network, a.plan.Key())
		return madeRoom || attempts == 1
	default:
		return false
	}
}

// attempt prepares, builds and publishes the attachment, or else rolls it back.
func (a *addition) attempt(ctx context.Context) error {
	rec, err := a.intent()
	if err != nil {
		return err
	}
	prepared, err := Prepare(ctx, a.Host, a.plan, rec)
	if err != nil {
		if prepared != nil { // the intent has been stored, and nothing has been built
			err = errors.Join(err, a.Store.Delete(ledger.Pending, rec.Key()))
		}
		return err
	}
	a.Reached("prepared")

	if err := a.build(ctx, rec); err != nil {
		return detach.RollBack(ctx, a.Host, rec, a.plan.Call.Netns, err)
	}
	for _, admitter := range reconcile.Implementing[reconcile.Admitter](a.Features) {
		done, err := admitter.Admit(ctx, a.Host, rec)
		if err != nil {
			return detach.RollBack(ctx, a.Host, rec, a.plan.Call.Netns, err)
		}
		defer done()
	}
	a.noteShaper(rec, prepared.State.Links.Filtered)
	if err := a.announceAndPublish(ctx, rec, prepared.State.Links.Filtered); err != nil {
		return detach.RollBack(ctx, a.Host, rec, a.plan.Call.Netns, err)
	}
	a.followShaper(rec)
	return nil
}

// intent returns the record as it is before anything is built. It has all that another process
// needs to undo the attempt, such as the links that were in the container beforehand.
func (a *addition) intent() (*model.Attachment, error) {
	rec := a.plan.Intent(a.netns.Sandbox, a.prefer)
	rec.Tag = a.tag
	links, err := a.netns.Links()
	if err != nil {
		return nil, err
	}
	for _, link := range links {
		rec.LinksBefore = append(rec.LinksBefore, link.Index)
	}
	return rec, nil
}

// build makes the container's interfaces, and describes them in rec. The host lock is
// not held, so a slow delegate stalls nobody else.
func (a *addition) build(ctx context.Context, rec *model.Attachment) error {
	if err := a.prepareForDriver(ctx, rec); err != nil {
		rec.Steps = nil // no delegate has run, so none is to be undone
		return err
	}
	res, err := a.Driver.Add(ctx, rec, a.netns, a.prev)
	a.Reached("delegated")
	if err != nil {
		return err
	}
	if err := a.awaitIPv6(ctx, res); err != nil {
		return err
	}
	if err := a.plan.Complete(rec, a.netns, res); err != nil {
		return err
	}
	if err := detach.RouteToHost(a.netns, rec); err != nil {
		return err
	}
	a.Reached("described")
	return nil
}

// prepareForDriver restores lost leases, so that IPAM gives out no running container's address,
// and brings up the host-side links and the container's loopback.
func (a *addition) prepareForDriver(ctx context.Context, rec *model.Attachment) error {
	if !a.leasesChecked {
		if err := ipam.Repair(ctx, a.Store, a.plan.Network); err != nil {
			return err
		}
	}
	a.leasesChecked = false // the check is too old for another attempt
	if err := detach.AcquireHostLinks(ctx, a.Host, a.plan, rec); err != nil {
		return err
	}
	return a.netns.LoopbackUp()
}
