package flows

import (
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/conntrack"
	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Backlog takes stale flows to be deleted after the call has ended. If it is nil or
// fails, the call deletes them itself.
type Backlog func(model.StaleFlows) error

// Takes reports whether the caller need not deal with the flows.
func (b Backlog) Takes(stale model.StaleFlows) bool {
	udp := slices.ContainsFunc(stale.Ports.Mappings, func(m portmap.Mapping) bool { return m.Protocol == portmap.UDP })
	return b != nil && ((!udp && len(stale.Senders) == 0) || b(stale) == nil)
}

// Evict deletes the flows of a backlog, oldest first, with one walk of the table. A port may
// have changed hands again by now, so a flow that leads to its present owner stays.
func Evict(store ledger.Store, backlog []model.StaleFlows) error {
	var sets []model.PortSet
	var mappings []portmap.Mapping
	var addrs, former, senders []netip.Addr
	for _, stale := range backlog {
		mappings = append(mappings, stale.Ports.Mappings...)
		former, senders = append(former, stale.Former...), append(senders, stale.Senders...)
		for _, target := range stale.Ports.Targets {
			addrs = append(addrs, target.Addr())
		}
		if len(stale.Former) == 0 {
			sets = slices.Insert(sets, 0, model.PortSet{Mappings: stale.Ports.Mappings, Targets: stale.Ports.Targets})
		}
		sets = slices.DeleteFunc(sets, func(set model.PortSet) bool {
			return slices.ContainsFunc(set.Targets, func(target netip.Prefix) bool { return slices.Contains(stale.Former, target.Addr()) })
		})
	}
	scope := scopeFrom(slices.Concat(addrs, former))
	scope.Ports, scope.Sources = scopeOf(mappings, model.Network{}).Ports, senders
	wrong, abandoned := misdirected(sets, former), startedBy(senders)
	present := sync.OnceValue(func() firewall.Forwards { return firewall.Resolve(store.PortSetsWith(mappings)) })
	served := func(f conntrack.Flow) bool {
		forward, mapped := present().Lookup(firewall.Socket{Protocol: unix.IPPROTO_UDP, AddrPort: f.Original.Dst})
		return mapped && forward.To == f.Reply.Src
	}
	return conntrack.Evict(scope, func(f conntrack.Flow) bool { return abandoned(f) || (wrong(f) && !served(f)) })
}
