package flows

import (
	"errors"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// lister lists the flows that may be stale: a conntrack.Filter, or a conntrack.Watch.
type lister interface {
	List() ([]conntrack.Connection, error)
}

// staleness tells whether a flow is stale.
type staleness func(conntrack.Connection) bool

// deleteStale lists flows, and deletes those that are stale. Call it after the rules have changed.
func deleteStale(candidates lister, isStale staleness) error {
	flows, err := candidates.List()
	return errors.Join(err, deleteAmong(flows, isStale))
}

func deleteAmong(flows []conntrack.Connection, isStale staleness) error {
	var stale []conntrack.Connection
	for _, f := range flows {
		if isStale(f) {
			stale = append(stale, f)
		}
	}
	return conntrack.Remove(stale)
}

// fromAddrs selects the flows that the addresses have started.
func fromAddrs(addrs []netip.Addr) conntrack.Filter {
	filter := inFamiliesOf(addrs)
	filter.Sources = addrs
	return filter
}

// inFamiliesOf returns a filter that has the families of the addresses, and selects nothing yet.
func inFamiliesOf(addrs []netip.Addr) conntrack.Filter {
	return conntrack.Filter{IPv4: slices.ContainsFunc(addrs, netip.Addr.Is4), IPv6: slices.ContainsFunc(addrs, netip.Addr.Is6)}
}

// toPorts selects the flows that mappings on a network may concern.
func toPorts(mappings []portmap.Mapping, n model.Network) conntrack.Filter {
	return conntrack.Filter{IPv4: n.Serves(model.IPv4), IPv6: n.Serves(model.IPv6), Ports: udpPorts(mappings)}
}

func udpPorts(mappings []portmap.Mapping) map[uint16]bool {
	ports := map[uint16]bool{}
	for _, m := range mappings {
		if m.Protocol == portmap.UDP {
			ports[m.HostPort] = true
		}
	}
	return ports
}

func targetAddrs(targets []netip.Prefix) (addrs []netip.Addr) {
	for _, target := range targets {
		addrs = append(addrs, target.Addr())
	}
	return addrs
}

func udpSocket(at netip.AddrPort) firewall.Socket {
	return firewall.Socket{Protocol: unix.IPPROTO_UDP, AddrPort: at}
}

func startedBy(addrs []netip.Addr) staleness {
	return func(f conntrack.Connection) bool { return slices.Contains(addrs, f.Original.Src.Addr()) }
}

// leadsTo reports whether NAT has redirected a flow to one of the addresses.
func leadsTo(f conntrack.Connection, addrs []netip.Addr) bool {
	return f.Redirected() && slices.Contains(addrs, f.Reply.Src.Addr())
}

// follows reports whether a flow goes where the forwards lead.
func follows(f conntrack.Connection, forwards firewall.Forwards) bool {
	forward, mapped := forwards.Lookup(udpSocket(f.Original.Dst))
	return mapped && forward.To == f.Reply.Src
}

// misdirected selects the flows that do not go where the mappings now lead: those
// to a mapped port of the host, and those still translated to a former target.
// A flow to the same port number on another machine is neither.
func misdirected(sets []model.PortSet, former []netip.Addr) staleness {
	forwards := firewall.Resolve(sets)
	local := localAddrs{}
	return func(f conntrack.Connection) bool {
		forward, mapped := forwards.Lookup(udpSocket(f.Original.Dst))
		if mapped && f.Reply.Src == forward.To {
			return false
		}
		return leadsTo(f, former) || (mapped && local.has(f.Original.Dst.Addr()))
	}
}

// localAddrs tells whether addresses are the host's own, and asks the kernel once for each.
type localAddrs map[netip.Addr]bool

func (known localAddrs) has(addr netip.Addr) bool {
	local, asked := known[addr]
	if !asked {
		local = hostnet.IsLocal(addr)
		known[addr] = local
	}
	return local
}
