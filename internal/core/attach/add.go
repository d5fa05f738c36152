// Package attach carries out the CNI commands.
package attach

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/driver"
	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/internal/model/plan"
)

// ErrNotOurs is a feature's answer to a call that it has taken in a stock plugin's place, and that
// belongs to the real plugin after all.
var ErrNotOurs = errors.New("not a network that this plugin serves")

// Deliver hands an ADD's result to the runtime. If it fails, so does the ADD.
type Deliver func(*current.Result) error

// Work serves one CNI call.
type Work func(ctx context.Context, h *reconcile.Host, deliver Deliver) error

// addition is one ADD. Its methods run under the attachment's lock.
type addition struct {
	*reconcile.Host
	plan  *plan.Plan
	netns *sandbox.Netns
	// tag marks the delegates' processes.
	tag string
	// prev is the result of plugins that ran before ours, or nil.
	prev *current.Result
	// prefer holds addresses to ask for, though others will do: first those that
	// the attachment had in an earlier life.
	prefer []netip.Addr
	// noneLost says that the pools' leases have just been seen to be in order.
	noneLost bool
	// watch collects the UDP flows to the attachment's ports from the start.
	watch   flows.Watch
	deliver Deliver
}

// Add attaches a container. If it fails, nothing is left. If it is repeated, it
// delivers the same result.
func Add(ctx context.Context, h *reconcile.Host, cfg *config.Network, call config.Call, deliver Deliver) (err error) {
	a := &addition{Host: h, tag: model.NewTag(), deliver: deliver}
	if call.Reattach != nil {
		a.prefer = call.Reattach.Addrs
	}
	if !h.Store.Has(ledger.Ready, model.KeyOf(call.ContainerID, call.IfName)) {
		defer h.Plugins.Prestart(cfg, call, a.tag)()
	}
	a.plan = h.Plan(ctx, cfg, call)
	if a.netns, err = sandbox.OfCall(call.Netns); err != nil {
		return err
	}
	defer a.netns.Close()
	if a.prev, err = a.plan.PrevResult(); err != nil {
		return err
	}
	if fault := errors.Join(a.plan.Fault, driver.FindDelegates(a.plan)); fault != nil && !a.isIntactRepeat() {
		return fault
	}
	afterwards := h.FeatureEdits(reconcile.AfterAdd, a.plan.Config, call)
	a.watch = flows.StartWatch(a.plan.Request.Mappings, a.plan.Network, h.Backlog())
	defer a.watch.Close()
	h.Reached("planned")

	unlock, err := h.Lock(ctx, a.plan.Key())
	if err != nil {
		return err
	}
	defer unlock()
	detach.Sweep(ctx, h, a.plan.Key())
	rec, err := a.loadOrClean(ctx)
	if err != nil {
		return err
	}
	if err := CheckHostPorts(h, a.plan, rec); err != nil {
		return err
	}
	if rec != nil {
		err = Repeat(ctx, h, a.plan, rec, a.watch, deliver)
	} else {
		err = a.create(ctx)
	}
	if err == nil && len(afterwards) > 0 {
		_, updateErr := h.Update(ctx, afterwards...)
		h.Tolerate("the network's earlier limits stay in force", updateErr)
	}
	return err
}

// create makes a new attachment, and tries again where it can remove the cause of a
// failure.
func (a *addition) create(ctx context.Context) (err error) {
	for _, name := range a.plan.Names() {
		if have, err := a.netns.Link(name); err != nil {
			return err
		} else if have != nil {
			return cnierr.InterfaceExists.Errorf("the container already has an interface %s that this plugin did not make; "+
				"remove it, or choose another CNI_IFNAME", name)
		}
	}
	if err := a.claimAddrs(ctx); err != nil {
		return err
	}
	const attempts = 6
	for attempt := range attempts {
		if err = a.attempt(ctx); err == nil || ctx.Err() != nil {
			break
		}
		switch {
		case errors.Is(err, driver.ErrNotAvailable) && len(a.prefer) > 0:
			a.prefer = nil
		case errors.Is(err, driver.ErrNoBridge) && attempt < 2: // the next attempt makes it anew
		case errors.Is(err, desired.ErrDuplicate) && len(a.plan.Request.Addrs) == 0 && attempt < 2:
		case errors.Is(err, driver.ErrPoolFull):
			// Only host-local's pools can be seen into, so others get one more try.
			if attempt == attempts-1 || (!heal.MakeRoom(ctx, a.Host, a.plan.Network, a.plan.Key()) && attempt > 0) {
				return cnierr.NoAddress.Errorf("%w; every address has a running owner, so widen the range or stop some containers", err)
			}
		default:
			return err
		}
	}
	return err
}

// claimAddrs clears the way for the addresses that this ADD must or should get.
func (a *addition) claimAddrs(ctx context.Context) error {
	holders, err := a.Store.Holders(a.plan.Network.Name)
	if err != nil {
		return err
	}
	noEarlier := false
	if a.plan.Config.Builtin {
		noEarlier, a.noneLost = ipam.Survey(a.Store, a.plan.Network, a.plan.Call.ContainerID, holders)
	}
	for _, l := range a.plan.Links {
		if dir := ipam.Dir(l.IPAM.LeaseDir); dir != "" {
			owner := ipam.Owner{ContainerID: a.plan.Call.ContainerID, IfName: l.Name}
			if l.Port == nil || !noEarlier {
				earlier, err := ipam.ReleaseEarlier(ctx, a.Store, dir, owner, l.IsVeth(), holders)
				if a.prefer = append(a.prefer, earlier...); err != nil {
					return err
				}
			}
			if l.Stock() && l.Port == nil && !l.Entry.Has("args") && !l.Entry.Has("runtimeConfig") {
				a.prefer = append(a.prefer, ipam.NextAddrs(a.Store, dir, l.IPAM.Ranges, holders)...)
			}
			if l.HostLink != nil {
				heal.FreeHostAddrs(ctx, a.Host, a.plan, l)
			}
		}
		for _, addr := range slices.Concat(a.plan.Request.Addrs, l.IPAM.Fixed) {
			if err := heal.FreeAddress(ctx, a.Host, a.plan, l, addr, holders[addr]); err != nil {
				return err
			}
		}
	}
	return nil
}

// attempt writes down the intent, builds, and publishes; or else rolls back.
func (a *addition) attempt(ctx context.Context) error {
	rec := a.plan.Intent(a.netns.Sandbox, a.prefer)
	rec.Tag = a.tag
	links, err := a.netns.Links()
	if err != nil {
		return err
	}
	for _, link := range links {
		rec.LinksBefore = append(rec.LinksBefore, link.Index)
	}
	prepared, err := Prepare(ctx, a.Host, a.plan, rec)
	if err != nil {
		if prepared != nil { // the intent has been stored, and nothing has been built
			err = errors.Join(err, a.Store.Delete(ledger.Pending, rec.Key()))
		}
		return err
	}
	a.Reached("prepared")
	if err = a.build(ctx, rec); err == nil {
		err = a.announceAndPublish(ctx, rec, prepared.State.Links.Filtered)
	}
	if err != nil {
		return detach.RollBack(ctx, a.Host, rec, a.plan.Call.Netns, err)
	}
	return nil
}

// announceAndPublish does both at once. An announcement goes to every port of the bridge,
// and the kernel has its sender do the work of all who receive it. filtered names the bridges
// whose own traffic passes the host's firewall.
func (a *addition) announceAndPublish(ctx context.Context, rec *model.Attachment, filtered []string) error {
	var announcing sync.WaitGroup
	defer announcing.Wait()
	interfaces := slices.Clone(rec.Interfaces)
	// Such a bridge may drop the neighbour advertisements of a container that is not published yet.
	onFiltered := slices.ContainsFunc(rec.Network.Links.Bridges, func(b model.Bridge) bool { return slices.Contains(filtered, b.Name) })
	late := onFiltered && rec.Network.Serves(model.IPv6)
	if !late {
		announcing.Go(func() { a.announceAddrs(ctx, interfaces) })
	}
	return Publish(ctx, a.Host, a.plan, rec, a.watch, func(res *current.Result) error {
		a.Tolerate("cannot clear stale UDP flows", flows.Inherited(a.Store, rec))
		a.StartHelper()
		if announcing.Wait(); late {
			a.announceAddrs(ctx, interfaces)
		}
		if err := context.Cause(ctx); err != nil {
			return err
		}
		return a.deliver(res)
	})
}

// build makes the container's interfaces, and describes them in rec. The host lock is
// not held, so a slow delegate stalls nobody else.
func (a *addition) build(ctx context.Context, rec *model.Attachment) (err error) {
	if !a.noneLost {
		err = ipam.Repair(ctx, a.Store, a.plan.Network)
	}
	a.noneLost = false // by the time of another attempt
	if err == nil {
		err = detach.AcquireHostLinks(ctx, a.Host, a.plan, rec)
	}
	if err == nil {
		err = a.netns.LoopbackUp()
	}
	if err != nil {
		rec.Steps = nil // none has run, so none is to be undone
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
