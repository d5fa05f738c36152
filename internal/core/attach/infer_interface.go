package attach

import (
	"context"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/ipam"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/host/sandbox"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
)

// evidence decides which link and addresses belong to one interface of an attachment that has no record.
type evidence struct {
	store   ledger.Store
	plan    *plan.Plan
	iface   *model.Interface
	holders ipam.Holders
	// reported are the addresses in prevResult.
	reported []netip.Prefix
	// ours says that we are known to have made the attachment.
	ours bool
}

// gather fills in the interface. If it finds the link in another namespace than netns, which may
// be nil, it notes that namespace in rec.
func (ev evidence) gather(ctx context.Context, rec *model.Attachment, netns *sandbox.Netns) error {
	leased, err := ev.leasedAddrs()
	if err != nil {
		return err
	}
	link, configured, err := ev.linkIn(netns)
	if err != nil {
		return err
	}

	candidates := slices.Concat(ev.reported, leased)
	switch {
	case link != nil && ev.owns(link, configured, leased):
		ev.iface.LinkID = link.LinkID
		candidates = slices.Concat(configured, candidates)
	case len(leased) > 0:
		if err := ev.findByAddress(ctx, rec, leased); err != nil {
			return err
		}
	}
	for _, addr := range candidates {
		if !ev.someoneElses(addr.Addr()) && !model.HasAddr(ev.iface.Addrs, addr.Addr()) {
			ev.iface.Addrs = append(ev.iface.Addrs, addr)
		}
	}
	return nil
}

// leasedAddrs returns the addresses that host-local has leased to the interface.
func (ev evidence) leasedAddrs() (addrs []netip.Prefix, err error) {
	if ev.iface.LeaseDir == "" {
		return nil, nil
	}
	leases, err := ipam.Dir(ev.iface.LeaseDir).Of(ev.owner())
	if err != nil {
		return nil, err
	}
	for _, lease := range leases {
		addrs = append(addrs, model.HostPrefix(lease.Addr))
	}
	return addrs, nil
}

// linkIn returns the link that has the interface's name, or nil, and the addresses on it.
func (ev evidence) linkIn(netns *sandbox.Netns) (*model.Link, []netip.Prefix, error) {
	if netns == nil {
		return nil, nil, nil
	}
	link, err := netns.Link(ev.iface.Name)
	if link == nil {
		return nil, nil, err
	}
	configured, err := sandbox.Addrs(netns.Sandbox, link)
	return link, configured, err
}

func (ev evidence) owner() ipam.Owner {
	return ipam.Owner{ContainerID: ev.plan.Call.ContainerID, IfName: ev.iface.Name}
}

// someoneElses reports whether another attachment's record or lease has the address.
func (ev evidence) someoneElses(addr netip.Addr) bool {
	holder := ev.holders[addr]
	if holder != "" && holder != ev.plan.Key() {
		return true
	}
	if ev.iface.LeaseDir == "" {
		return false
	}
	lease, _ := ipam.Dir(ev.iface.LeaseDir).Read(addr)
	return !lease.Nameless() && !lease.Is(ev.owner())
}

// owns reports whether a link of the right name is this attachment's. One that
// somebody else made must never be touched. configured are the addresses on it.
func (ev evidence) owns(link *model.Link, configured, leased []netip.Prefix) bool {
	hasAddr := func(matches func(netip.Addr) bool) bool {
		return slices.ContainsFunc(configured, func(addr netip.Prefix) bool { return matches(addr.Addr()) })
	}
	known := slices.Concat(leased, ev.reported)
	isKnown := func(addr netip.Addr) bool { return model.HasAddr(known, addr) }
	planned := ev.plan.Link(ev.iface.Name)
	switch {
	case hasAddr(ev.someoneElses):
		return false
	case ev.ours || hasAddr(isKnown):
		return true
	case planned == nil || !planned.Stock():
		return true // only the plugin that makes such links can tell
	case planned.Type != config.TypeBridge && planned.IPAM.LeaseDir != "":
		return hasAddr(planned.IPAM.CanLease)
	default:
		return !planned.Recognizable() || ev.plan.Recognizes(planned, *link)
	}
}

// findByAddress looks for the link in a namespace that has lost its path but that
// a process still holds. Freeing the lease alone would give out a live address.
func (ev evidence) findByAddress(ctx context.Context, rec *model.Attachment, leased []netip.Prefix) error {
	veth := ev.plan.Link(ev.iface.Name).MakesVeth()
	depth := liveness.Everything
	if veth {
		depth = liveness.Numbered // the namespace at the other end of a veth always has an ID
	}
	scan := liveness.ScanNamespaces(ctx, depth)

	// A link that has a successor's address is the successor's, even if the lease is still ours.
	lessee := model.Attachment{ContainerID: rec.ContainerID, IfName: rec.IfName, Interfaces: []model.Interface{{Addrs: leased}}}
	successors, err := ev.store.Successors(&lessee)
	if err != nil {
		return err
	}
	for _, prefix := range leased {
		addr := prefix.Addr()
		if successors[addr] != "" {
			continue
		}
		if scan.Judge(liveness.Subject{Addrs: []netip.Addr{addr}, Veth: veth}) == liveness.Unknown {
			return scan.Err()
		}
		users := scan.Users(addr)
		if len(users) != 1 { // of two, there is no telling which is meant
			continue
		}
		user := users[0]
		if user.Link.Name != ev.iface.Name || !user.Container || ev.someoneElses(addr) {
			continue
		}
		ev.iface.LinkID = user.Link.LinkID
		rec.Sandbox, err = withNamespaceID(ctx, user.Sandbox)
		if err != nil {
			return err
		}
	}
	return nil
}

// withNamespaceID gives a namespace a netlink ID if it has none. Without a path, its links can be
// removed only through that.
func withNamespaceID(ctx context.Context, namespace model.Sandbox) (model.Sandbox, error) {
	if namespace.NSID != model.NoNSID {
		return namespace, nil
	}
	netns, err := liveness.Open(ctx, namespace)
	if err != nil {
		return namespace, err
	}
	defer netns.Close()
	err = netns.Identify()
	return netns.Sandbox, err
}
