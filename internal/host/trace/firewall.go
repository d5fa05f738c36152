package trace

import (
	"cmp"
	"math"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Stage is a stretch of a packet's way through the kernel: the chains on one hook within
// a range of priorities. Chains that translate addresses are in none.
type Stage struct {
	hook        uint32
	chain       string
	first, last int
}

// The priorities at which addresses are translated.
const destinationNAT, sourceNAT = -100, 100

// MappingPriority returns the priority of a backend's port mappings among the chains that
// translate destinations. Our nftables chains come before those of iptables.
func MappingPriority(backend model.Backend) int {
	if backend == model.NFTables {
		return destinationNAT - 10
	}
	return destinationNAT
}

// The stages.
var (
	// Arrival is prerouting before the destination is translated, and Translated after.
	Arrival    = Stage{unix.NF_INET_PRE_ROUTING, "PREROUTING", math.MinInt, destinationNAT}
	Translated = Stage{unix.NF_INET_PRE_ROUTING, "PREROUTING", destinationNAT + 1, math.MaxInt}
	Input      = Stage{unix.NF_INET_LOCAL_IN, "INPUT", math.MinInt, math.MaxInt}
	Forward    = Stage{unix.NF_INET_FORWARD, "FORWARD", math.MinInt, math.MaxInt}
	// Output is the host's own packet, before its destination is translated, and
	// OutputTranslated after.
	Output           = Stage{unix.NF_INET_LOCAL_OUT, "OUTPUT", math.MinInt, destinationNAT}
	OutputTranslated = Stage{unix.NF_INET_LOCAL_OUT, "OUTPUT", destinationNAT + 1, math.MaxInt}
	// Departure is postrouting before the source is translated.
	Departure = Stage{unix.NF_INET_POST_ROUTING, "POSTROUTING", math.MinInt, sourceNAT}
)

// tablePriorities are those of the iptables tables that filter or mark.
var tablePriorities = map[string]int{"raw": -300, "mangle": -150, "filter": 0, "security": 50}

// Firewall is all the rules that one family's packets meet.
type Firewall struct {
	// Current is what the iptables command sees. Other is the other variant's rules,
	// which the kernel applies just the same.
	Current, Other *Ruleset
	// Foreign is nil on a kernel without nftables.
	Foreign *Foreign
}

// Stop is a place where a packet is dropped: in Ruleset if that is set, and otherwise
// in a table of Foreign.
type Stop struct {
	Ruleset *Ruleset
	Fate    Fate
	Drop    Drop
}

// Doubtful reports whether a rule on the way may have let the packet pass.
func (s Stop) Doubtful() bool { return s.Fate.Doubtful || s.Drop.Doubtful }

// Pass sends a packet through the stages, and returns it with the marks that it has got.
// The packet goes on after a drop, since the operator must remove every one of them.
func (f Firewall) Pass(p Packet, stages ...Stage) (Packet, []Stop) {
	var stops []Stop
	for _, stage := range stages {
		for _, chain := range f.filtersOf(stage, p.IPv6) {
			if stop, dropped := chain.follow(&p); dropped {
				stops = append(stops, stop)
			}
		}
	}
	return p, stops
}

// filter is a chain on a hook that can mark or drop a packet, in iptables or in nftables.
type filter struct {
	priority int
	follow   func(*Packet) (stop Stop, dropped bool)
}

// filtersOf returns a stage's chains in the order in which the kernel runs them.
func (f Firewall) filtersOf(stage Stage, ipv6 bool) []filter {
	var filters []filter
	// These tables of nftables have been listed by iptables-nft, and must not be followed twice.
	var listed []string
	for _, r := range []*Ruleset{f.Current, f.Other} {
		for table, priority := range tablePriorities {
			chain := iptables.Chain{Table: table, Name: stage.chain}
			if _, has := r.Listing[chain]; !has {
				continue
			}
			if r.Variant == iptables.NFT {
				listed = append(listed, table)
			}
			filters = append(filters, filter{priority, func(p *Packet) (Stop, bool) {
				end := r.follow(chain, p)
				return Stop{Ruleset: r, Fate: end}, end.Dropped()
			}})
		}
	}
	for _, base := range f.Foreign.on(stage, false, ipv6, listed) {
		filters = append(filters, filter{int(*base.Priority), func(p *Packet) (Stop, bool) {
			drop, dropped := f.Foreign.follow(base, p)
			return Stop{Drop: drop}, dropped
		}})
	}
	slices.SortStableFunc(filters, func(a, b filter) int { return cmp.Compare(a.priority, b.priority) })
	return slices.DeleteFunc(filters, func(c filter) bool { return c.priority < stage.first || c.priority > stage.last })
}

// Arrive takes a client's packet for a mapped port as far as the routing decision. The
// client's and the host's address may be unknown. mark is what the translation sets.
func (f Firewall) Arrive(
	link string, client netip.Addr, host, container netip.AddrPort, protocol portmap.Protocol, mark uint32,
) (Packet, []Stop) {
	p := Packet{IPv6: container.Addr().Is6(), In: link, Src: client, Protocol: protocol, Port: host.Port(), ToHost: true}
	if !host.Addr().IsUnspecified() {
		p.Dst = host.Addr()
	}
	p, before := f.Pass(p, Arrival)
	p, after := f.Pass(p.MapTo(container, mark), Translated)
	return p, append(before, after...)
}
