package balancer

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// The kernel translates a flow at its first packet, and a steady UDP sender keeps its flow for ever. So the
// flows to an instance that has left must be deleted. A TCP connection is left to end by itself, unless it
// began while the table was not at work: its retries would never be translated.

// StaleFlows returns the work that follows from the table's differences, if there is any. interrupted means
// that an earlier transaction may not have done its own.
func (d Design) StaleFlows(content *Content, differences []nft.Difference, interrupted bool) []model.Task {
	at := slices.IndexFunc(differences, func(one nft.Difference) bool { return one.Name == TableName && !one.Deleted })
	if at < 0 {
		return nil
	}
	difference := differences[at]
	review := flowReview{Design: d, wasIdle: difference.Rewritten(), targets: map[netip.Addr][]Target{}}
	if content != nil {
		review.whole = content.Whole && (interrupted || !difference.Empty())
		moved := d.movedIn(difference)
		for addr := range moved {
			review.targets[addr] = nil // in case the service is forgotten
		}
		for _, s := range content.Services {
			if review.whole || moved[s.Addr] {
				review.targets[s.Addr] = s.Targets
			}
		}
	}
	if !review.wasIdle && len(review.targets) == 0 {
		return nil
	}
	return []model.Task{review.run}
}

// movedIn returns the addresses of the services that lose an element, or that get their first instance.
func (d Design) movedIn(difference nft.Difference) map[netip.Addr]bool {
	moved := map[netip.Addr]bool{}
	for _, m := range d.allMaps() {
		size := int(m.AddrType().Bytes)
		note := func(elements []nft.Element, set string) {
			for _, e := range elements {
				if e.Set == set && len(e.Key) >= size {
					addr, _ := netip.AddrFromSlice([]byte(e.Key[:size]))
					moved[addr] = true
				}
			}
		}
		note(difference.Stale, m.name(mapInstances))
		note(difference.Missing, m.name(mapServices))
	}
	return moved
}

// flowReview is one walk of the connection table.
type flowReview struct {
	Design
	// wasIdle means that flows may have begun without being translated.
	wasIdle bool
	// targets has the services whose flows are judged. With whole, any other address has no service.
	targets map[netip.Addr][]Target
	whole   bool
}

func (r flowReview) run(context.Context) (report model.Report) {
	stale, err := r.list()
	if err == nil {
		err = conntrack.Remove(stale)
	}
	if err != nil {
		report.Fail(model.Failure{Area: model.InFeatureRules}, fmt.Errorf("delete the flows to former instances of services: %w", err))
	}
	return report
}

func (r flowReview) list() ([]conntrack.Connection, error) {
	if r.wasIdle {
		return conntrack.List(r.isStale)
	}
	filter := conntrack.Filter{All: true}
	for addr := range r.targets {
		filter.IPv4 = filter.IPv4 || addr.Is4()
		filter.IPv6 = filter.IPv6 || addr.Is6()
	}
	flows, err := filter.List()
	return slices.DeleteFunc(flows, func(flow conntrack.Connection) bool { return !r.isStale(flow) }), err
}

func (r flowReview) isStale(flow conntrack.Connection) bool {
	addr := flow.Original.Dst.Addr()
	if !r.serves(addr) {
		return false
	}
	if !flow.Redirected() {
		return true
	}
	targets, isKnown := r.targets[addr]
	leadsThere := func(t Target) bool {
		return slices.ContainsFunc(r.Audiences, func(a Audience) bool { return t.destination(a) == flow.Reply.Src })
	}
	return flow.Protocol == unix.IPPROTO_UDP && (isKnown || r.whole) && !slices.ContainsFunc(targets, leadsThere)
}
