package attach

import (
	"context"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/sandbox"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// inferForDel returns a record to tear down for an attachment that has none, or
// nil if the configuration is too broken to make one.
func (e *Engine) inferForDel(ctx context.Context, cfg *config.Network, cfgErr error, call config.Call, ours bool) (*ledger.Record, error) {
	// A path that is missing, a plain file or the host's own leads to no container.
	netns, _ := openIdentified(call.Netns)
	defer netns.Close()
	if cfg != nil {
		return e.infer(e.plan(ctx, cfg, call), netns, ours)
	}
	if netns != nil {
		if link, _ := netns.Link(call.IfName); link != nil {
			return nil, cfgErr
		}
	}
	if ours {
		return nil, cfgErr
	}
	e.tolerate("nothing to remove", cfgErr) // no ADD can have succeeded with it
	return nil, nil
}

// infer reconstructs the record of an attachment that stock plugins made, or whose
// record is lost, from the conflist, the leases and the links. netns may be nil.
// ours says that we are known to have made it.
func (e *Engine) infer(p *plan, netns *sandbox.Netns, ours bool) (*ledger.Record, error) {
	rec := p.record(model.NoSandbox, nil)
	rec.Stock = true
	prev, _ := prevResult(p.cfg)
	if netns != nil {
		rec.Sandbox = netns.Sandbox
	}
	res := &current.Result{CNIVersion: current.ImplementedSpecVersion}
	holders := e.Store.Digest().Holders(p.cfg.Name)
	for i := range rec.Interfaces {
		iface := &rec.Interfaces[i]
		ev := evidence{Engine: e, plan: p, iface: iface, holders: holders, ours: ours}
		if prev != nil {
			ev.reported = result.Addresses(prev, iface.Name)
		}
		if err := ev.gather(rec, netns); err != nil {
			return nil, err
		}
		res.Interfaces = append(res.Interfaces, &current.Interface{Name: iface.Name, Sandbox: "unknown"})
		for _, addr := range iface.Addrs {
			res.IPs = append(res.IPs, &current.IPConfig{Interface: new(i), Address: *model.IPNet(addr)})
		}
	}
	// A stock firewall plugin would remove the rules of whoever has an address of
	// prevResult now, so that is passed on only if all of them are still ours.
	if prev != nil && len(prev.IPs) == len(res.IPs) {
		res = prev
	}
	rec.Result = config.Marshal(res)
	if len(rec.Addrs()) == 0 {
		// Nothing points to an ADD, so a missing delegate is likely why there was none.
		rec.Steps = slices.DeleteFunc(rec.Steps, func(s chain.Step) bool {
			_, err := chain.Find(s.Type, rec.Path)
			return err != nil || (p.link(s.IfName) != nil && p.findDelegates() != nil) || p.fault != nil
		})
	}
	return rec, nil
}

// evidence decides what belongs to one interface of an attachment with no record.
type evidence struct {
	*Engine
	*plan
	iface   *ledger.Interface
	holders map[netip.Addr]ledger.Key
	// reported are the addresses in prevResult.
	reported []netip.Prefix
	ours     bool
}

func (ev evidence) gather(rec *ledger.Record, netns *sandbox.Netns) error {
	var leased []netip.Prefix
	if dir := ev.iface.LeaseDir; dir != "" {
		leases, err := dir.Of(ev.owner())
		if err != nil {
			return err
		}
		for _, l := range leases {
			leased = append(leased, netip.PrefixFrom(l.Addr, l.Addr.BitLen()))
		}
	}
	var link *model.Link
	var configured []netip.Prefix
	var err error
	if netns != nil {
		if link, err = netns.Link(ev.iface.Name); link != nil {
			configured, err = sandbox.Addrs(netns.Sandbox, link)
		}
	}
	if link != nil && ev.owns(link, configured, leased) {
		ev.iface.LinkID = link.LinkID
	} else if configured = nil; len(leased) > 0 && err == nil {
		err = ev.findByAddress(rec, leased)
	}
	for _, addr := range slices.Concat(configured, ev.reported, leased) {
		if !ev.someoneElses(addr.Addr()) && !containsAddr(ev.iface.Addrs, addr.Addr()) {
			ev.iface.Addrs = append(ev.iface.Addrs, addr)
		}
	}
	return err
}

func (ev evidence) owner() lease.Owner {
	return lease.Owner{ContainerID: ev.call.ContainerID, IfName: ev.iface.Name}
}

func (ev evidence) someoneElses(addr netip.Addr) bool {
	if key := ev.holders[addr]; key != "" && key != ev.key() {
		return true
	}
	if ev.iface.LeaseDir == "" {
		return false
	}
	l, leased := ev.iface.LeaseDir.Read(addr)
	return leased && l.Owner != lease.Unknown && l.Owner != (lease.Owner{}) && !l.Is(ev.owner())
}

// owns reports whether a link of the right name is this attachment's. One that
// somebody else made must never be touched.
func (ev evidence) owns(have *model.Link, configured, leased []netip.Prefix) bool {
	if slices.ContainsFunc(configured, func(a netip.Prefix) bool { return ev.someoneElses(a.Addr()) }) {
		return false
	}
	known := slices.Concat(leased, ev.reported)
	if ev.ours || slices.ContainsFunc(configured, func(a netip.Prefix) bool { return containsAddr(known, a.Addr()) }) {
		return true
	}
	l := ev.link(ev.iface.Name)
	if l == nil || !l.Stock() {
		return true // only that plugin can tell
	}
	switch {
	case l.bridge == nil && l.IPAM.LeaseDir != "":
		return slices.ContainsFunc(configured, func(a netip.Prefix) bool { return l.IPAM.Leases(a.Addr()) })
	case l.bridge != nil || l.master != "" || l.Type == config.TypePTP:
		return l.adjoins(*have)
	}
	return true
}

// findByAddress looks for the link in a namespace that has lost its path but that
// a process still holds. Freeing the lease alone would give out a live address.
func (ev evidence) findByAddress(rec *ledger.Record, leased []netip.Prefix) error {
	census, err := takeCensus()
	if err != nil {
		return err
	}
	for _, addr := range leased {
		// With two users of the address, there is no telling which is meant.
		users := census.Holders[addr.Addr()]
		if len(users) == 1 && users[0].Link.Name == ev.iface.Name && users[0].Container && !ev.someoneElses(addr.Addr()) {
			rec.Sandbox, ev.iface.LinkID = users[0].Sandbox, users[0].Link.LinkID
		}
	}
	return nil
}

func containsAddr(prefixes []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Addr() == addr })
}
