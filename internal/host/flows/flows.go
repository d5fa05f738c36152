// Package flows decides which tracked UDP flows a change of rules or containers has made stale.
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

// Watch collects the flows to an attachment's ports while it is being made.
type Watch struct {
	*conntrack.Watch
	scope   conntrack.Filter
	backlog Backlog
}

// StartWatch begins to collect, unless there is a backlog. End it with Close.
func StartWatch(mappings []portmap.Mapping, n model.Network, backlog Backlog) Watch {
	scope := scopeOf(mappings, n)
	if backlog != nil {
		return Watch{conntrack.StartWatch(scopeFrom(nil)), conntrack.Filter{Ports: scope.Ports}, backlog}
	}
	return Watch{conntrack.StartWatch(scope), scope, nil}
}

// Published deletes the flows that predate rec's mappings. sets are those in force.
func (w Watch) Published(rec *model.Attachment, sets []model.PortSet) error {
	stale := misdirected(sets, nil)
	err := w.Evict(stale)
	// The watch began before SLAAC or an unknown IPAM had shown every family, or for none.
	late := scopeOf(rec.Ports.Mappings, rec.Network)
	late.IPv4, late.IPv6 = late.IPv4 && !w.scope.IPv4, late.IPv6 && !w.scope.IPv6
	if (late.IPv4 || late.IPv6) && !w.backlog.Takes(model.StaleFlows{Ports: rec.Ports}) {
		err = errors.Join(err, conntrack.Evict(late, stale))
	}
	// A running container that has lost a port to rec may have been talking from it.
	var outranked []netip.Addr
	for _, set := range sets {
		if set.Owner.ContainerID != rec.ContainerID && slices.ContainsFunc(set.Mappings, func(m portmap.Mapping) bool {
			return m.Protocol == portmap.UDP && w.scope.Ports[m.HostPort]
		}) {
			for _, target := range set.Targets {
				outranked = append(outranked, target.Addr())
			}
		}
	}
	if len(outranked) == 0 {
		return err
	}
	own := firewall.Resolve(rec.PortSets())
	return errors.Join(err, conntrack.Evict(scopeFrom(outranked), func(f conntrack.Flow) bool {
		_, mapped := own.Lookup(firewall.Socket{Protocol: unix.IPPROTO_UDP, AddrPort: f.Reply.Dst})
		return mapped && f.Reply.Dst != f.Original.Src && !rec.Has(f.Original.Src.Addr())
	}))
}

// Abandoned deletes the flows that dead containers started from these addresses.
func Abandoned(addrs []netip.Addr) error { return conntrack.Evict(scopeFrom(addrs), startedBy(addrs)) }

func startedBy(addrs []netip.Addr) func(conntrack.Flow) bool {
	return func(f conntrack.Flow) bool { return slices.Contains(addrs, f.Original.Src.Addr()) }
}

// scopeFrom selects the flows that the addresses started.
func scopeFrom(addrs []netip.Addr) conntrack.Filter {
	return conntrack.Filter{
		IPv4: slices.ContainsFunc(addrs, netip.Addr.Is4), IPv6: slices.ContainsFunc(addrs, netip.Addr.Is6),
		Ports: map[uint16]bool{}, Sources: addrs,
	}
}

// Withdrawn deletes the flows that still lead to rec through mappings that it has
// lost. sets are those in force, as far as they have these ports.
func Withdrawn(rec *model.Attachment, sets []model.PortSet) error {
	if len(rec.Addrs()) == 0 {
		return nil
	}
	return conntrack.Evict(scopeOf(rec.Ports.Mappings, rec.Network), misdirected(sets, rec.Addrs()))
}

// Mended deletes the flows that began while the rules were wrong. rewired are the
// container addresses whose mappings have changed. Those of them that are dead lose
// the flows that they started as well.
func Mended(rules model.Rules, rewired []netip.Addr) error {
	wrong := misdirected(rules.PortSets, rewired)
	abandoned := startedBy(slices.DeleteFunc(slices.Clone(rewired), func(addr netip.Addr) bool {
		return rules.Holders[addr] != "" || !slices.Contains(rules.Recorded, addr)
	}))
	return conntrack.Evict(conntrack.Filter{IPv4: true, IPv6: true}, func(f conntrack.Flow) bool {
		return wrong(f) || abandoned(f) || slices.ContainsFunc(rules.Subnets, func(s model.Subnet) bool {
			dst := f.Original.Dst.Addr()
			bare := s.Prefix.Contains(f.Original.Src.Addr()) && f.Reply.Dst == f.Original.Src && !s.Prefix.Contains(dst) && !s.Peers.Contains(dst)
			return s.Masquerades(dst) && bare && dst.IsGlobalUnicast() && !hostnet.IsLocal(dst)
		})
	})
}

// scopeOf selects the flows that mappings on a network may concern.
func scopeOf(mappings []portmap.Mapping, n model.Network) conntrack.Filter {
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

// misdirected selects the flows that do not go where the mappings now lead: those
// to a mapped port of the host, and those still translated to a former target.
// A flow to the same port number on another machine is neither.
func misdirected(sets []model.PortSet, former []netip.Addr) func(conntrack.Flow) bool {
	forwards := firewall.Resolve(sets)
	local := localAddrs{}
	return func(f conntrack.Flow) bool {
		dst := f.Original.Dst
		forward, mapped := forwards.Lookup(firewall.Socket{Protocol: unix.IPPROTO_UDP, AddrPort: dst})
		if mapped && f.Reply.Src == forward.To {
			return false
		}
		leadsToFormer := f.Redirected() && slices.Contains(former, f.Reply.Src.Addr())
		return leadsToFormer || (mapped && local.has(dst.Addr()))
	}
}
