package attach

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/firewall/iptables"
	"nomad-bridge-cni/internal/hostnet"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/portmap"
	"nomad-bridge-cni/pkg/result"
)

// pass is one run of the reconciler.
type pass struct {
	// dryRun only compares.
	dryRun bool
	// thorough looks at every attachment's ports and routes, even if the links
	// that they hang on seem untouched.
	thorough bool
	// subject is the attachment that is arriving or leaving. Its caller deals with
	// its UDP flows.
	subject *ledger.Record
	// wanted names a network that is about to be used.
	wanted     string
	departures []model.Removal
	// retired are descriptions that have gone out of force. What only they asked
	// of a bridge is undone.
	retired []ledger.Network
	// handedOver means that running containers without a record need no rule of ours.
	handedOver bool
}

// outcome is what a pass found.
type outcome struct {
	*world
	state model.Rules
	rules firewall.Report
	links []model.Drift
	// unowned are containers with stock rules and no record.
	unowned []firewall.StockContainer

	iptablesErr, nftablesErr error
	linkErrs                 map[string]error
}

// reconcile compares the kernel with what the records ask for, and makes up the
// difference. The error is for a ledger that cannot be read. Trouble with one
// network must not fail a call on another, so the rest is in the outcome.
func (h *host) reconcile(ctx context.Context, p pass) (*outcome, error) {
	h.reached("comparing everything")
	w, err := h.readWorld()
	if err != nil {
		return nil, err
	}
	if !p.dryRun {
		if err := h.Store.DeleteDigest(); err != nil {
			return nil, err
		}
	}
	p.retired = append(p.retired, h.dropAbandoned(w, p)...)
	out := &outcome{world: w, state: w.firewallState(p.subject), linkErrs: map[string]error{}}
	for _, d := range p.departures {
		// Stock forward rules name only an address, which may have a new owner.
		d.Addrs = slices.DeleteFunc(slices.Clone(d.Addrs), func(addr netip.Addr) bool {
			return slices.ContainsFunc(w.live, func(rec *ledger.Record) bool { return rec.Stock && slices.Contains(rec.Addrs(), addr) })
		})
		out.state.Removals = append(out.state.Removals, d)
	}

	// Rules come first, so that route_localnet is never on without its guard.
	stamp := h.syncRules(ctx, out, p)
	h.syncLinks(out, p)
	if p.dryRun {
		return out, nil
	}
	for _, change := range out.rules.Drift {
		h.Log.Info("rule mended", "problem", change.Kind, "what", change.What)
	}
	for _, change := range out.links {
		h.Log.Info("host mended", "what", change.What)
	}
	h.tolerate("cannot reconcile the host", out.err())
	h.tolerate("cannot clear stale UDP flows", evictRewired(out, p.subject))
	h.digest = out.digest(stamp)
	h.seen, h.rulesHold, h.linksHold = stamp, stamp.valid, len(out.linkErrs) == 0
	h.saveDigest()
	return out, nil
}

// dropAbandoned forgets networks that have no containers and whose bridge has
// been deleted, or is the operator's own and has been changed: the operator is
// done with them.
func (h *host) dropAbandoned(w *world, p pass) (dropped []ledger.Network) {
	w.networks = slices.DeleteFunc(w.networks, func(n ledger.Network) bool {
		abandoned := n.Name != p.wanted && !w.uses(n.Name, "") && slices.ContainsFunc(n.Host.Bridges, func(b model.Bridge) bool {
			device, err := rtnl.Host.LinkNamed(b.Name)
			if device == nil || hostnet.Ours(device) {
				return device == nil && err == nil
			}
			drift, _ := hostnet.Sync(model.Links{Bridges: []model.Bridge{b}}, true)
			return len(drift) > 0
		})
		if abandoned && !p.dryRun {
			dropped = append(dropped, n)
			h.tolerate("cannot forget a network", h.Store.DeleteNetwork(n.Name))
		}
		return abandoned
	})
	return dropped
}

// syncRules goes on until a comparison finds nothing to do, and returns the stamp
// from just before that one: only then is it known what the stamp stands for.
func (h *host) syncRules(ctx context.Context, out *outcome, p pass) stamp {
	const rounds = 3
	for round := range rounds {
		before := h.stamp()
		var report firewall.Report
		for range 2 {
			nft, ipt := h.nft.Apply, iptables.Syncer{}.Apply
			if p.dryRun {
				nft, ipt, report = h.nft.Diff, iptables.Syncer{}.Diff, firewall.Report{}
			}
			var a, b firewall.Report
			a, out.nftablesErr = nft(ctx, out.state)
			b, out.iptablesErr = ipt(ctx, out.state)
			report.Merge(a)
			report.Merge(b)
			out.unowned = b.Stock
			known := len(out.state.Vacant)
			for _, prefix := range report.Orphans {
				if !slices.Contains(out.state.Vacant, prefix) && (p.handedOver || !out.orphaned(prefix, p.subject)) {
					out.state.Vacant = append(out.state.Vacant, prefix)
				}
			}
			if len(out.state.Vacant) == known {
				break
			}
		}
		if round == 0 {
			out.rules = report
		} else {
			out.rules.Rewired = append(out.rules.Rewired, report.Rewired...)
		}
		switch {
		case p.dryRun || report.Unread || out.iptablesErr != nil || ctx.Err() != nil:
			return stamp{}
		case out.nftablesErr == nil && len(report.Drift) == 0:
			return before
		case round == 0:
			h.replay(ctx, out, report.Lost)
		}
	}
	return stamp{}
}

// replay has stock plugins write again the rules that only they can write.
func (h *host) replay(ctx context.Context, out *outcome, lost []portmap.Owner) {
	for _, rec := range slices.Backward(out.live) {
		portsLost := slices.Contains(lost, rec.Owner())
		if !portsLost && !out.rules.Flushed {
			continue
		}
		steps := slices.DeleteFunc(slices.Clone(rec.Steps), func(s chain.Step) bool {
			return s.Type != config.TypeFirewall && (s.Type != config.TypePortmap || !rec.Ports.Opaque)
		})
		res, err := result.Decode(rec.Result)
		if len(steps) == 0 || err != nil {
			continue
		}
		for _, step := range steps {
			runner := h.runner(rec, rec.Sandbox.Path)
			if step.Type == config.TypePortmap && rec.Ports.Backend == model.NFTables {
				// That backend of the stock plugin adds its rules a second time.
				h.tolerate("cannot clear a stock plugin's rules", runner.Del(ctx, []chain.Step{step}, res))
			}
			_, err := runner.Add(ctx, []chain.Step{step}, res)
			h.tolerate("cannot restore a stock plugin's rules for "+rec.String(), err)
		}
	}
}

func (h *host) syncLinks(out *outcome, p pass) {
	if !p.dryRun {
		h.retire(out.world, p)
	}
	seen := map[string]bool{}
	for _, n := range out.descriptions() {
		if seen[n.Name] || out.rulesErrFor(n.Backend) != nil {
			continue
		}
		seen[n.Name] = true
		records := slices.DeleteFunc(slices.Clone(out.live), func(rec *ledger.Record) bool {
			suspect := p.thorough || !h.linksHold || (p.subject != nil && rec.Key() == p.subject.Key())
			return rec.Network.Name != n.Name || !suspect
		})
		changes, err := hostnet.Sync(hostStateOf(out.sharedState(n.Name), records...), p.dryRun)
		for _, change := range changes {
			if !slices.Contains(out.links, change) {
				out.links = append(out.links, change)
			}
		}
		if err != nil {
			out.linkErrs[n.Name] = fmt.Errorf("network %s: %w", n.Name, err)
		}
	}
}

// retire removes the gateways and bridges that nothing asks for any more. Left in
// place, they would hold the route to a subnet that has moved.
func (h *host) retire(w *world, p pass) {
	if len(p.retired) == 0 {
		return
	}
	needed := *w
	needed.live = slices.Concat(w.live, slices.DeleteFunc(slices.Clone(w.pending), func(rec *ledger.Record) bool {
		return p.subject != nil && rec.Key() == p.subject.Key()
	}))
	bridges := needed.sharedState("").Bridges
	for _, n := range p.retired {
		for _, old := range n.Host.Bridges {
			var keep *model.Bridge
			if i := slices.IndexFunc(bridges, func(b model.Bridge) bool { return b.Name == old.Name }); i >= 0 {
				keep = &bridges[i]
			}
			h.tolerate("cannot retire bridge "+old.Name, hostnet.Retire(old, keep))
		}
	}
}

func (o *outcome) digest(s stamp) *ledger.Digest {
	d := &ledger.Digest{Stamp: s.String(), Host: o.sharedState(""), Entries: o.entries()}
	d.Links = linkIndexes(d.Host)
	for _, stock := range o.unowned {
		d.Entries = append(d.Entries, ledger.NewEntry(ledger.StockKey, string(ledger.StockKey), stock.Addrs, stock.Mappings))
	}
	return d
}

func (o *outcome) forwards() firewall.Forwards { return firewall.Resolve(o.state.PortSets) }

func (o *outcome) rulesErrFor(backend model.Backend) error {
	if backend == model.NFTables {
		return o.nftablesErr
	}
	return o.iptablesErr
}

// errFor returns what keeps a network from working.
func (o *outcome) errFor(n ledger.Network) error {
	return cnierr.Host.Wrap(errors.Join(o.rulesErrFor(n.Backend), o.linkErrs[n.Name]))
}

// errLeaving returns what may have kept rec's rules in the kernel.
func (o *outcome) errLeaving(rec *ledger.Record) error {
	if rec.Stock {
		return errors.Join(o.iptablesErr, o.nftablesErr)
	}
	return o.rulesErrFor(rec.Network.Backend)
}

func (o *outcome) err() error {
	err := errors.Join(o.iptablesErr, o.nftablesErr)
	for _, linkErr := range o.linkErrs {
		err = errors.Join(err, linkErr)
	}
	return err
}
