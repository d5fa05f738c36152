package attach

import (
	"context"
	"net/netip"
	"slices"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/host/driver"
	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// This file makes a record for an attachment that has none, because stock plugins
// made it or its record is lost. It goes by the conflist, the leases and the links.

// inferRecord returns a record that is good enough to tear the attachment down. netns may
// be nil. ours says that we are known to have made the attachment.
func inferRecord(ctx context.Context, store ledger.Store, p *plan.Plan, netns *sandbox.Netns, ours bool) (*model.Attachment, error) {
	rec := p.Intent(model.NoSandbox, nil)
	rec.StockRules = true
	if netns != nil {
		rec.Sandbox = netns.Sandbox
	}
	holders, err := store.Holders(p.Config.Name)
	if err != nil {
		return nil, err
	}
	prev, _ := p.PrevResult()
	res := &current.Result{CNIVersion: current.ImplementedSpecVersion}
	for i := range rec.Interfaces {
		iface := &rec.Interfaces[i]
		ev := evidence{store: store, plan: p, iface: iface, holders: holders, ours: ours}
		if prev != nil {
			ev.reported = result.Addresses(prev, iface.Name)
		}
		if err := ev.gather(ctx, rec, netns); err != nil {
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
			return err != nil || (p.Link(s.IfName) != nil && driver.FindDelegates(p) != nil) || p.Fault != nil
		})
	}
	return rec, nil
}

// evidence decides what belongs to one interface of an attachment with no record.
type evidence struct {
	store   ledger.Store
	plan    *plan.Plan
	iface   *model.Interface
	holders ipam.Holders
	// reported are the addresses in prevResult.
	reported []netip.Prefix
	ours     bool
}

func (ev evidence) gather(ctx context.Context, rec *model.Attachment, netns *sandbox.Netns) error {
	var leased []netip.Prefix
	if dir := ipam.Dir(ev.iface.LeaseDir); dir != "" {
		leases, err := dir.Of(ev.owner())
		if err != nil {
			return err
		}
		for _, l := range leases {
			leased = append(leased, model.HostPrefix(l.Addr))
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
		err = ev.findByAddress(ctx, rec, leased)
	}
	for _, addr := range slices.Concat(configured, ev.reported, leased) {
		if !ev.someoneElses(addr.Addr()) && !model.HasAddr(ev.iface.Addrs, addr.Addr()) {
			ev.iface.Addrs = append(ev.iface.Addrs, addr)
		}
	}
	return err
}

func (ev evidence) owner() ipam.Owner {
	return ipam.Owner{ContainerID: ev.plan.Call.ContainerID, IfName: ev.iface.Name}
}

func (ev evidence) someoneElses(addr netip.Addr) bool {
	if key := ev.holders[addr]; key != "" && key != ev.plan.Key() {
		return true
	}
	if ev.iface.LeaseDir == "" {
		return false
	}
	l, _ := ipam.Dir(ev.iface.LeaseDir).Read(addr)
	return !l.Nameless() && !l.Is(ev.owner())
}

// owns reports whether a link of the right name is this attachment's. One that
// somebody else made must never be touched.
func (ev evidence) owns(have *model.Link, configured, leased []netip.Prefix) bool {
	if slices.ContainsFunc(configured, func(a netip.Prefix) bool { return ev.someoneElses(a.Addr()) }) {
		return false
	}
	known := slices.Concat(leased, ev.reported)
	if ev.ours || slices.ContainsFunc(configured, func(a netip.Prefix) bool { return model.HasAddr(known, a.Addr()) }) {
		return true
	}
	switch l := ev.plan.Link(ev.iface.Name); {
	case l == nil || !l.Stock():
		return true // only that plugin can tell
	case l.Type != config.TypeBridge && l.IPAM.LeaseDir != "":
		return slices.ContainsFunc(configured, func(a netip.Prefix) bool { return l.IPAM.CanLease(a.Addr()) })
	default:
		return !l.Recognizable() || ev.plan.Recognizes(l, *have)
	}
}

// findByAddress looks for the link in a namespace that has lost its path but that
// a process still holds. Freeing the lease alone would give out a live address.
func (ev evidence) findByAddress(ctx context.Context, rec *model.Attachment, leased []netip.Prefix) error {
	depth, veth := liveness.Everything, ev.plan.Link(ev.iface.Name).IsVeth()
	if veth {
		depth = liveness.Numbered
	}
	scan := liveness.ScanNamespaces(ctx, depth)
	// A link that has a successor's address is the successor's, even if the lease is still ours.
	lessee := model.Attachment{ContainerID: rec.ContainerID, IfName: rec.IfName, Interfaces: []model.Interface{{Addrs: leased}}}
	successors, err := ev.store.Successors(&lessee)
	if err != nil {
		return err
	}
	for _, addr := range leased {
		if successors[addr.Addr()] != "" {
			continue
		}
		if scan.Judge(liveness.Subject{Addrs: []netip.Addr{addr.Addr()}, Veth: veth}) == liveness.Unknown {
			return scan.Err()
		}
		// With two users of the address, there is no telling which is meant.
		users := scan.Users(addr.Addr())
		if len(users) != 1 || users[0].Link.Name != ev.iface.Name || !users[0].Container || ev.someoneElses(addr.Addr()) {
			continue
		}
		rec.Sandbox, ev.iface.LinkID = users[0].Sandbox, users[0].Link.LinkID
		if rec.Sandbox.NSID == model.NoNSID { // its link is removed by ID
			netns, err := liveness.Open(ctx, rec.Sandbox)
			if err != nil {
				return err
			}
			err = netns.Identify()
			rec.Sandbox = netns.Sandbox
			if netns.Close(); err != nil {
				return err
			}
		}
	}
	return nil
}
