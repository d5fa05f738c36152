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

// Takes adds the flows to the backlog, and reports whether the caller is rid of them.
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
	var mappings []portmap.Mapping
	var addrs, senders []netip.Addr
	for _, stale := range backlog {
		mappings = append(mappings, stale.Ports.Mappings...)
		senders = append(senders, stale.Senders...)
		addrs = append(addrs, stale.Former...)
		addrs = append(addrs, targetAddrs(stale.Ports.Targets)...)
	}
	filter := inFamiliesOf(addrs)
	filter.Ports = udpPorts(mappings)
	filter.Sources = senders

	sets := stillPublished(backlog)
	present := sync.OnceValue(func() firewall.Forwards { return firewall.Resolve(store.PortSetsWith(mappings)) })
	err := deleteUnlessTaken(store, backlog, filter, func(former []netip.Addr) staleness {
		abandoned := startedBy(former)
		wrong := misdirected(sets, former)
		return func(f conntrack.Connection) bool { return abandoned(f) || (wrong(f) && !follows(f, present())) }
	})
	return errors.Join(err, store.RemoveFlowMarkers(notesOf(backlog...)))
}

// stillPublished returns the port sets that the backlog's ADDs have published and its later
// teardowns have not removed, newest first. An entry without former addresses is an ADD's.
func stillPublished(backlog []model.StaleFlows) (sets []model.PortSet) {
	for _, stale := range backlog {
		if len(stale.Former) == 0 {
			sets = slices.Insert(sets, 0, model.PortSet{Mappings: stale.Ports.Mappings, Targets: stale.Ports.Targets})
			continue
		}
		isFormer := func(target netip.Prefix) bool { return slices.Contains(stale.Former, target.Addr()) }
		sets = slices.DeleteFunc(sets, func(set model.PortSet) bool { return slices.ContainsFunc(set.Targets, isFormer) })
	}
	return sets
}
