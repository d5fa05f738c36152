package attach

import (
	"context"
	"crypto/rand"
	"errors"
	"net/netip"
	"strings"

	"nomad-bridge-cni/internal/sandbox"

	current "github.com/containernetworking/cni/pkg/types/100"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/conntrack"
	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/hostnet"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// addition is one ADD. Its methods run under the attachment's lock.
type addition struct {
	*Engine
	*plan
	netns *sandbox.Netns
	// delegates may have the first of them loaded already.
	delegates *chain.Runner
	// prev is the result of plugins that ran before ours, or nil.
	prev *current.Result
	// prefer holds addresses to ask for, though others will do: first those that
	// the attachment had in an earlier life.
	prefer []netip.Addr
	// watch collects the UDP flows to the attachment's ports from the start.
	watch *conntrack.Watch
	// dropIn is set if the list arrives one call at a time.
	dropIn []config.Object
}

// Add attaches a container and returns the result to print. If it fails, nothing
// is left. If it is repeated, it returns the same result.
func (e *Engine) Add(ctx context.Context, cfg *config.Network, call config.Call) (*current.Result, error) {
	return e.add(ctx, cfg, call, nil)
}

// add serves only the bridge entry if dropIn is set.
func (e *Engine) add(ctx context.Context, cfg *config.Network, call config.Call, dropIn []config.Object) (*current.Result, error) {
	delegates := e.runner(&ledger.Record{ContainerID: call.ContainerID, Path: call.Path, CNIVersion: cfg.CNIVersion, Tag: rand.Text()}, call.Netns)
	if step, ok := firstStep(cfg, call); ok && !e.Store.Has(ledger.Ready, ledger.KeyOf(call.ContainerID, call.IfName)) {
		defer delegates.Prestart(step)()
	}
	p := e.plan(ctx, cfg, call)
	if dropIn != nil {
		p.only = config.TypeBridge
	}
	netns, err := openNetns(p.call)
	if err != nil {
		return nil, err
	}
	defer netns.Close()
	a := &addition{Engine: e, plan: p, netns: netns, dropIn: dropIn, delegates: delegates}
	if dropIn == nil { // stock bridge starts afresh, and later steps count on that
		if a.prev, err = prevResult(p.cfg); err != nil {
			return nil, err
		}
	}
	if fault := errors.Join(p.fault, p.findDelegates()); fault != nil && !a.stands() {
		return nil, fault
	}
	a.watch = conntrack.StartWatch(udpScope(p.request.Mappings, p.network))
	defer a.watch.Close()
	e.reached("planned")
	held, err := e.lockAttachment(ctx, p.key())
	if err != nil {
		return nil, err
	}
	defer held.Remove()
	e.sweep(ctx, p.key())

	rec, err := a.recall(ctx)
	switch {
	case err != nil:
	case rec != nil:
		err = a.repeat(ctx, rec)
	default:
		rec, err = a.build(ctx)
	}
	if err != nil {
		return nil, err
	}
	res, err := result.Decode(rec.Result)
	if err != nil {
		return nil, err
	}
	return result.Advertise(res, rec.Advertise), nil
}

func prevResult(cfg *config.Network) (*current.Result, error) {
	if cfg.PrevResult == nil {
		return nil, nil
	}
	prev, err := result.Decode(cfg.PrevResult)
	if err != nil {
		return nil, cnierr.Decode.Errorf("prevResult: %w; pass the result of the previous plugin or ADD", err)
	}
	return prev, nil
}

// build makes a new attachment, and tries again where it can remove the cause of
// a failure.
func (a *addition) build(ctx context.Context) (rec *ledger.Record, err error) {
	for _, name := range a.names() {
		if have, err := a.netns.Link(name); err != nil {
			return nil, err
		} else if have != nil {
			return nil, cnierr.InterfaceExists.Errorf("the container already has an interface %s that this plugin did not make; "+
				"remove it, or choose another CNI_IFNAME", name)
		}
	}
	if err := a.claimAddresses(ctx); err != nil {
		return nil, err
	}
	const attempts = 6
	for attempt := range attempts {
		if rec, err = a.attempt(ctx); err == nil || ctx.Err() != nil {
			break
		}
		switch {
		case len(a.prefer) > 0 && strings.Contains(err.Error(), "requested"):
			a.prefer = nil // someone else has taken one
		case errors.Is(err, errDuplicate) && len(a.request.Addrs) == 0 && attempt < 2:
		case strings.Contains(err.Error(), "no IP addresses available"):
			// Only host-local's pools can be seen into, so others get one more try.
			if attempt == attempts-1 || (!a.makeRoom(ctx) && attempt > 0) {
				return nil, cnierr.NoAddress.Errorf("%w; every address has a running owner, so widen the range or stop some containers", err)
			}
		default:
			return nil, err
		}
	}
	return rec, err
}

// attempt is one transaction: intent, delegates, commit; or else rollback.
func (a *addition) attempt(ctx context.Context) (rec *ledger.Record, err error) {
	rec = a.record(a.netns.Sandbox, a.prefer)
	rec.DropIn, rec.Tag = a.dropIn, a.delegates.Tag
	links, err := a.netns.Links()
	if err != nil {
		return nil, err
	}
	for _, link := range links {
		rec.Before = append(rec.Before, link.Index)
	}
	err = a.locked(ctx, func(h *host) error {
		if err := h.admit(ctx, a.plan, rec); err != nil {
			return err
		}
		if err := h.prepare(ctx, a.network, rec.Key()); err != nil {
			return err
		}
		if err := h.mendLeases(ctx, a.network); err != nil {
			return err
		}
		return h.Store.Put(ledger.Pending, rec)
	})
	if err != nil {
		return nil, err
	}

	a.reached("prepared")
	go rehearse()
	res, err := a.run(ctx, rec)
	a.reached("delegated")
	if err == nil {
		err = a.commit(ctx, rec, res)
	}
	if err != nil {
		ctx, cancel := a.afterwards(ctx)
		defer cancel()
		return nil, errors.Join(err, a.teardown(ctx, rec, a.call.Netns))
	}
	return rec, nil
}

// rehearse has encoding/json build its tables for results while the delegates
// run, instead of afterwards.
func rehearse() {
	res, err := result.Decode([]byte(`{"interfaces":[{}],"ips":[{"address":"0.0.0.0/0"}],"routes":[{"dst":"0.0.0.0/0"}]}`))
	if err == nil {
		config.Marshal(res)
	}
}

// run calls the delegates. If it fails, rec.Steps is what remains to be undone.
func (a *addition) run(ctx context.Context, rec *ledger.Record) (*current.Result, error) {
	steps := rec.Steps
	rec.Steps = nil
	if err := a.acquireHostLinks(ctx, a.plan, rec); err != nil {
		return nil, err
	}
	if err := a.netns.LoopbackUp(); err != nil {
		return nil, err
	}
	restore := func() error { return nil }
	a.delegates.BeforeAdd = func(step chain.Step) (err error) {
		if err := restore(); err != nil {
			return err
		}
		if l := a.link(step.IfName); l != nil && l.Type == step.Type && l.ignoresRouters() {
			restore, err = a.netns.IgnoreRouters()
		}
		return err
	}
	res, err := a.delegates.Add(ctx, steps, a.prev)
	if failure, ok := errors.AsType[*chain.Error](err); ok {
		rec.Steps = failure.Left
	} else {
		rec.Steps = steps
	}
	return res, errors.Join(err, restore())
}

var errDuplicate = errors.New("IPAM gave out an address that is in use")

// commit describes what the delegates built, and publishes it.
func (a *addition) commit(ctx context.Context, rec *ledger.Record, res *current.Result) error {
	if err := a.settle(ctx, a.netns, res); err != nil {
		return err
	}
	if err := a.describe(a.plan, rec, a.netns, res); err != nil {
		return err
	}
	if err := a.introduce(ctx, rec); err != nil {
		return err
	}
	a.reached("described")
	var forwards firewall.Forwards
	err := a.locked(ctx, func(h *host) (err error) {
		if err := h.checkUnique(ctx, rec); err != nil {
			return err
		}
		if err := h.checkPolicy(rec.Network); err != nil {
			return err
		}
		rec.Order = now()
		forwards, err = h.publish(ctx, rec, nil)
		return err
	})
	if err == nil {
		err = context.Cause(ctx) // a runtime that has given up expects nothing to remain
	}
	if err != nil {
		return err
	}
	a.reached("published")
	a.evictFlows(rec, forwards)
	a.reached("flows cleared")
	return a.Store.Delete(ledger.Pending, rec.Key())
}

// introduce makes the container known to its neighbours, the host among them.
func (a *addition) introduce(ctx context.Context, rec *ledger.Record) error {
	for _, iface := range rec.Interfaces {
		l := a.link(iface.Name)
		if l == nil || iface.Index == 0 || len(iface.Addrs) == 0 {
			continue
		}
		ipv6 := iface.Addrs[len(iface.Addrs)-1].Addr().Is6()
		hostSide := iface.HostLink
		switch {
		case l.bridge != nil:
			hostSide = l.GatewayLink()
			a.tolerate("cannot announce the container", a.netns.Announce(iface.LinkID, ipv6))
		case l.Type == config.TypePTP && len(iface.Veths) > 0:
			hostSide = iface.Veths[0].Name
		case l.hostLink != nil:
			if err := routeToHost(a.netns, rec, iface); err != nil {
				return err
			}
		}
		if hostSide == "" {
			continue
		}
		hostnet.ForgetNeighbours(hostSide, iface.Addrs)
		if ipv6 && (l.Gateway || l.hostLink != nil) {
			a.tolerate("IPv6 is not ready", hostnet.AwaitLinkLocal(ctx, hostSide))
		}
	}
	return nil
}

// now is the time since boot, which unlike the clock never steps back.
func now() int64 {
	var ts unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &ts) // it cannot fail for this clock
	return ts.Nano()
}
