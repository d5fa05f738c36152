package flows

import (
	"errors"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Watch collects the flows to an attachment's ports while the attachment is being made.
type Watch struct {
	early *conntrack.Watch
	// filter is that of early. With a backlog it has no family, since nothing is collected.
	filter  conntrack.Filter
	backlog Backlog
}

// StartWatch begins to collect, unless there is a backlog. End it with Close.
func StartWatch(mappings []portmap.Mapping, n model.Network, backlog Backlog) Watch {
	filter := toPorts(mappings, n)
	if backlog != nil {
		return Watch{early: conntrack.StartWatch(conntrack.Filter{}), filter: conntrack.Filter{Ports: filter.Ports}, backlog: backlog}
	}
	return Watch{early: conntrack.StartWatch(filter), filter: filter}
}

// Close ends the watch.
func (w Watch) Close() { w.early.Close() }

// Published deletes the flows that predate rec's mappings. sets are those in force.
func (w Watch) Published(rec *model.Attachment, sets []model.PortSet) error {
	isStale := misdirected(sets, nil)
	watchedErr := deleteStale(w.early, isStale)
	unwatchedErr := w.deleteUnwatched(rec, isStale)
	outrankedErr := w.deleteOutranked(rec, sets)
	return errors.Join(watchedErr, unwatchedErr, outrankedErr)
}

// deleteUnwatched sees to the families that the watch has not collected. With a backlog those
// are all. Without one, SLAAC or an unknown IPAM may have added a family since the watch began.
func (w Watch) deleteUnwatched(rec *model.Attachment, isStale staleness) error {
	rest := toPorts(rec.Ports.Mappings, rec.Network)
	rest.IPv4 = rest.IPv4 && !w.filter.IPv4
	rest.IPv6 = rest.IPv6 && !w.filter.IPv6
	if !rest.IPv4 && !rest.IPv6 {
		return nil
	}
	handedOver := w.backlog.Takes(model.StaleFlows{Ports: rec.Ports})
	if handedOver {
		return nil
	}
	return deleteStale(rest, isStale)
}

// deleteOutranked deletes the flows that a running container has started from a host port
// which it has now lost to rec. The peer's packets would otherwise keep going to it.
func (w Watch) deleteOutranked(rec *model.Attachment, sets []model.PortSet) error {
	contested := func(m portmap.Mapping) bool { return m.Protocol == portmap.UDP && w.filter.Ports[m.HostPort] }
	var outranked []netip.Addr
	for _, set := range sets {
		if set.Owner.ContainerID != rec.ContainerID && slices.ContainsFunc(set.Mappings, contested) {
			outranked = append(outranked, targetAddrs(set.Targets)...)
		}
	}
	if len(outranked) == 0 {
		return nil
	}
	own := firewall.Resolve(rec.PortSets())
	return deleteStale(fromAddrs(outranked), func(f conntrack.Connection) bool {
		_, answeredAtOwnPort := own.Lookup(udpSocket(f.Reply.Dst))
		masqueraded := f.Reply.Dst != f.Original.Src
		return answeredAtOwnPort && masqueraded && !rec.Has(f.Original.Src.Addr())
	})
}

// Withdrawn deletes the flows that still lead to rec through mappings that it has
// lost. sets are those in force, as far as they have these ports.
func Withdrawn(rec *model.Attachment, sets []model.PortSet) error {
	if len(rec.Addrs()) == 0 {
		return nil
	}
	return deleteStale(toPorts(rec.Ports.Mappings, rec.Network), misdirected(sets, rec.Addrs()))
}
