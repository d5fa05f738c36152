package flows

import (
	"errors"
	"net/netip"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Backlog takes stale flows to be deleted after the call has ended. If it is nil or
// fails, the call deletes them itself.
type Backlog func(model.StaleFlows) error

// Takes reports whether the caller need not deal with the flows.
func (b Backlog) Takes(stale model.StaleFlows) bool {
	if b == nil {
		return false
	}
	nothingToDo := len(udpPorts(stale.Ports.Mappings)) == 0 && len(stale.Former) == 0
	if nothingToDo {
		return true
	}
	return b(stale) == nil
}

// Evict deletes the flows of a backlog, oldest first, with one walk of the table. A port or an
// address may have changed hands again by now, and the flows of its present owner stay.
func Evict(store ledger.Store, backlog []model.StaleFlows) error {
	var sets []model.PortSet
	var mappings []portmap.Mapping
	var addrs, senders []netip.Addr
	for _, stale := range backlog {
		mappings = append(mappings, stale.Ports.Mappings...)
		senders = append(senders, stale.Senders...)
		addrs = append(addrs, stale.Former...)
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
	scope := scopeFrom(addrs)
	scope.Ports = udpPorts(mappings)
	scope.Sources = senders
	present := sync.OnceValue(func() firewall.Forwards { return firewall.Resolve(store.PortSetsWith(mappings)) })
	err := deleteUnlessTaken(store, backlog, scope.List, func(former []netip.Addr) func(conntrack.Flow) bool {
		abandoned := startedBy(former)
		wrong := misdirected(sets, former)
		return func(f conntrack.Flow) bool { return abandoned(f) || (wrong(f) && !follows(f, present())) }
	})
	return errors.Join(err, store.RemoveVacated(notesOf(backlog...)))
}
