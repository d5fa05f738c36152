package attach

import (
	"errors"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/conntrack"
	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/hostnet"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/pkg/portmap"
)

// udpScope selects the flows that mappings on a network may concern.
func udpScope(mappings []portmap.Mapping, n ledger.Network) conntrack.Scope {
	scope := conntrack.Scope{Ports: map[uint16]bool{}}
	for _, m := range mappings {
		if m.Protocol == portmap.UDP {
			scope.Ports[m.HostPort] = true
		}
	}
	for _, base := range n.Chains {
		scope.IPv4, scope.IPv6 = scope.IPv4 || base.Family == model.IPv4, scope.IPv6 || base.Family == model.IPv6
	}
	return scope
}

// evictFlows deletes the flows that predate rec's mappings.
func (a *addition) evictFlows(rec *ledger.Record, forwards firewall.Forwards) {
	stale := misdirected(forwards, nil)
	err := a.watch.Evict(stale)
	// The watch began before SLAAC or an unknown IPAM had shown every family.
	watched, late := udpScope(nil, a.network), udpScope(rec.Ports.Mappings, rec.Network)
	late.IPv4, late.IPv6 = late.IPv4 && !watched.IPv4, late.IPv6 && !watched.IPv6
	if late.IPv4 || late.IPv6 {
		err = errors.Join(err, conntrack.Evict(late, stale))
	}
	a.tolerate("cannot clear stale UDP flows", err)
}

// misdirected selects the flows that do not go where the mappings now lead: those
// to a mapped port of the host, and those still translated to a former target.
// A flow to the same port number on another machine is neither.
func misdirected(forwards firewall.Forwards, former []netip.Addr) func(conntrack.Flow) bool {
	local := map[netip.Addr]bool{}
	return func(f conntrack.Flow) bool {
		dst := f.Original.Dst
		forward, mapped := forwards.Lookup(firewall.Socket{Protocol: unix.IPPROTO_UDP, AddrPort: dst})
		if !mapped {
			return f.Reply.Src != dst && slices.Contains(former, f.Reply.Src.Addr())
		}
		if _, asked := local[dst.Addr()]; !asked {
			local[dst.Addr()] = hostnet.IsLocal(dst.Addr())
		}
		return local[dst.Addr()] && f.Reply.Src != forward.To
	}
}

// evictRewired deletes the flows that began while the rules were wrong.
func evictRewired(out *outcome, subject *ledger.Record) error {
	rewired := slices.DeleteFunc(slices.Clone(out.rules.Rewired), func(addr netip.Addr) bool {
		return subject != nil && slices.Contains(subject.Addrs(), addr)
	})
	others := slices.ContainsFunc(out.live, func(rec *ledger.Record) bool { return subject == nil || rec.Key() != subject.Key() })
	if len(rewired) == 0 && (!out.rules.Flushed || !others) {
		return nil
	}
	wrong := misdirected(out.forwards(), rewired)
	return conntrack.Evict(conntrack.Scope{IPv4: true, IPv6: true}, func(f conntrack.Flow) bool {
		return wrong(f) || slices.ContainsFunc(out.state.Subnets, func(s model.Subnet) bool {
			dst := f.Original.Dst.Addr()
			bare := s.Prefix.Contains(f.Original.Src.Addr()) && f.Reply.Dst == f.Original.Src && !s.Prefix.Contains(dst)
			return s.Masquerade && bare && dst.IsGlobalUnicast() && !hostnet.IsLocal(dst)
		})
	})
}
