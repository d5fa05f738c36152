package attach

import (
	"context"
	"errors"
	"net/netip"
	"time"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/core/detach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/driver"
	"nomad-bridge-cni/internal/host/flows"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
)

// ErrNotOurs is a feature's answer to a call that it has taken in a stock plugin's place, and that
// belongs to the real plugin after all.
var ErrNotOurs = errors.New("not a network that this plugin serves")

// Deliver hands an ADD's result to the runtime. If it fails, so does the ADD.
type Deliver func(*current.Result) error

// Work serves one CNI call.
type Work func(ctx context.Context, h *reconcile.Host, deliver Deliver) error

// addition is one ADD.
type addition struct {
	*reconcile.Host
	plan  *plan.Plan
	netns *sandbox.Netns
	// tag marks the delegates' processes.
	tag string
	// prev is the result of plugins that ran before ours, or nil.
	prev *current.Result
	// prefer holds addresses to ask for, though others will do. Those that the
	// attachment has had before come first.
	prefer []netip.Addr
	// leasesChecked says that every record has just been seen to have its leases.
	leasesChecked bool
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
	isNew := !h.Store.Has(ledger.Ready, model.KeyOf(call.ContainerID, call.IfName))
	if isNew {
		discard := h.Plugins.Prestart(cfg, call, a.tag)
		defer discard()
	}

	a.plan = h.Plan(ctx, cfg, call)
	if isNew {
		a.awaitAgent(ctx, cfg, call)
	}
	a.netns, err = sandbox.OfCall(call.Netns)
	if err != nil {
		return err
	}
	defer a.netns.Close()
	a.prev, err = a.plan.PrevResult()
	if err != nil {
		return err
	}
	fault := errors.Join(a.plan.Fault, driver.FindDelegates(a.plan))
	if fault != nil && !a.isIntactRepeat() {
		return fault
	}
	a.watch = flows.StartWatch(a.plan.Request.Mappings, a.plan.Network, h.Backlog())
	defer a.watch.Close()
	h.Reached("planned")

	unlock, err := h.Lock(ctx, a.plan.Key())
	if err != nil {
		return err
	}
	defer unlock()
	return a.createOrRepeat(ctx)
}

// awaitAgent plans again for a while if the plan lacks something that the agent will supply. At
// boot the agent and the runtime start together.
func (a *addition) awaitAgent(ctx context.Context, cfg *config.Network, call config.Call) {
	const pause = 50 * time.Millisecond
	deadline := time.Now().Add(plan.AgentWait)
	for errors.Is(a.plan.Fault, plan.ErrNotYet) && time.Now().Before(deadline) {
		if !pace.Sleep(ctx, pause) {
			return
		}
		a.plan = a.Plan(ctx, cfg, call)
	}
}

// createOrRepeat makes the attachment, unless it exists and is intact. Either way it delivers
// the result. It needs the attachment's lock.
func (a *addition) createOrRepeat(ctx context.Context) error {
	detach.Sweep(ctx, a.Host, a.plan.Key())
	rec, err := a.loadOrClean(ctx)
	if err != nil {
		return err
	}
	if err := CheckHostPorts(a.Host, a.plan, rec); err != nil {
		return err
	}
	if rec != nil {
		return Repeat(ctx, a.Host, a.plan, rec, a.watch, a.deliver)
	}
	return a.create(ctx)
}
