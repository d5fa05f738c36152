package attach

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
)

// world is all that the ledger knows. The desired state is a function of it.
type world struct {
	// live and dead divide the ready records. live is newest first.
	live, dead []*ledger.Record
	pending    []*ledger.Record
	damaged    []ledger.Key
	// networks holds the latest description of each network.
	networks []ledger.Network
	// census is taken at most once, and only if a question needs it.
	census func() (*addressCensus, error)
}

func (e *Engine) readWorld() (*world, error) {
	w := &world{census: sync.OnceValues(takeCensus)}
	ready, damaged, err := e.Store.All(ledger.Ready)
	pending, _, pendingErr := e.Store.All(ledger.Pending)
	networks, networksErr := e.Store.Networks()
	w.damaged, w.pending, w.networks = damaged, pending, networks
	slices.SortStableFunc(ready, func(a, b *ledger.Record) int { return cmp.Compare(b.Order, a.Order) })
	for _, rec := range ready {
		if rec.Alive() {
			w.live = append(w.live, rec)
		} else {
			w.dead = append(w.dead, rec)
		}
	}
	return w, errors.Join(err, pendingErr, networksErr)
}

// descriptions returns every description of a network that is still in force,
// the latest ones first. A running container keeps that of its ADD.
func (w *world) descriptions() []ledger.Network {
	all := slices.Clone(w.networks)
	for _, rec := range w.live {
		all = append(all, rec.Network)
	}
	return all
}

// uses reports whether an attachment other than except belongs to a network.
func (w *world) uses(network string, except ledger.Key) bool {
	return slices.ContainsFunc(slices.Concat(w.live, w.pending), func(rec *ledger.Record) bool {
		return rec.Network.Name == network && rec.Key() != except
	})
}

// firewallState returns the desired rules. leaving is in no state to need any.
func (w *world) firewallState(leaving *ledger.Record) model.Rules {
	var s model.Rules
	for _, n := range w.descriptions() {
		for _, base := range n.Chains {
			if !slices.Contains(s.Chains, base) {
				s.Chains = append(s.Chains, base)
			}
		}
		for _, segment := range n.Subnets {
			// The latest policy for a subnet holds for its older containers too, on
			// whichever backend they are.
			if i := slices.IndexFunc(s.Subnets, segment.Same); i >= 0 {
				backend := segment.Backend
				firewall.Accommodate(&s.Subnets[i], segment)
				segment = s.Subnets[i]
				segment.Backend = backend
			}
			if !slices.ContainsFunc(s.Subnets, func(o model.Subnet) bool { return segment.Same(o) && o.Backend == segment.Backend }) {
				s.Subnets = append(s.Subnets, segment)
			}
		}
	}
	for _, rec := range w.live {
		s.Subnets = append(s.Subnets, rec.Subnets...)
		s.PortSets = append(s.PortSets, publicationsOf(rec)...)
	}
	// The order must not depend on which container came last.
	slices.SortStableFunc(s.Subnets, func(a, b model.Subnet) int {
		return cmp.Or(a.Prefix.Compare(b.Prefix), strings.Compare(a.Link, b.Link), cmp.Compare(a.Backend, b.Backend))
	})
	for _, rec := range w.dead {
		s.Removals = append(s.Removals, model.Removal{Owner: rec.Owner()})
	}
	s.Orphaned = func(subnet netip.Prefix) bool { return w.orphaned(subnet, leaving) }
	return s
}

// orphaned reports whether a running container that we have lost track of has an
// address in subnet. In doubt it says yes.
func (w *world) orphaned(subnet netip.Prefix, leaving *ledger.Record) bool {
	known := map[netip.Addr]bool{}
	for _, rec := range slices.Concat(w.live, w.pending, []*ledger.Record{leaving}) {
		if rec != nil {
			for _, addr := range rec.Addrs() {
				known[addr] = true
			}
		}
	}
	if subnet.Addr().IsLoopback() || (subnet.IsSingleIP() && known[subnet.Addr()]) {
		return false
	}
	census, err := w.census()
	if err != nil {
		return true
	}
	for addr, holders := range census.Holders {
		if subnet.Contains(addr) && !known[addr] && slices.ContainsFunc(holders, isContainer) {
			return true
		}
	}
	return false
}

func publicationsOf(rec *ledger.Record) []model.PortSet {
	p := rec.Ports
	if len(p.Mappings) == 0 {
		return nil
	}
	return []model.PortSet{{
		Owner: rec.Owner(), Backend: p.Backend, Mappings: p.Mappings, Targets: p.Targets, SNAT: p.SNAT, Opaque: p.Opaque,
	}}
}

// entries puts the dead first, since the last entry with an address is its holder.
func (w *world) entries() (entries []ledger.Entry) {
	for _, rec := range w.dead {
		entries = append(entries, entryOf(rec, false))
	}
	for _, rec := range w.live {
		entries = append(entries, entryOf(rec, true))
	}
	return entries
}

func entryOf(rec *ledger.Record, alive bool) ledger.Entry {
	if !alive {
		return ledger.NewEntry(rec.Key(), rec.Network.Name, rec.Addrs(), nil)
	}
	return ledger.NewEntry(rec.Key(), rec.Network.Name, rec.Addrs(), rec.Ports.Mappings)
}

// sharedState returns the desired links and sysctls of one network, or of all
// for "". Where descriptions of a bridge differ, the first decides, and the
// gateways add up.
func (w *world) sharedState(network string) model.Links {
	var s model.Links
	first := map[string]model.Bridge{}
	for i, n := range w.descriptions() {
		for _, b := range n.Host.Bridges {
			if _, ok := first[b.Name]; !ok {
				first[b.Name] = b
			}
		}
		if network != "" && n.Name != network {
			continue
		}
		s.Forward4, s.Forward6 = s.Forward4 || n.Host.Forward4, s.Forward6 || n.Host.Forward6
		for _, b := range n.Host.Bridges {
			at := slices.IndexFunc(s.Bridges, func(o model.Bridge) bool { return o.Name == b.Name })
			if at < 0 {
				at, s.Bridges = len(s.Bridges), append(s.Bridges, first[b.Name])
				s.Bridges[at].Gateways = nil
			}
			merged := &s.Bridges[at]
			merged.Localnet = merged.Localnet || b.Localnet
			for _, gateway := range b.Gateways {
				if !slices.Contains(merged.Gateways, gateway) {
					merged.Gateways = append(merged.Gateways, gateway)
				}
			}
		}
		// A host-side link lasts only as long as containers use it.
		for _, l := range n.Host.HostLinks {
			if i >= len(w.networks) && !slices.ContainsFunc(s.HostLinks, func(o model.HostLink) bool { return o.Name == l.Name }) {
				s.HostLinks = append(s.HostLinks, l)
			}
		}
	}
	return s
}

// hostStateOf adds the records' own ports and routes to shared.
func hostStateOf(shared model.Links, records ...*ledger.Record) model.Links {
	for _, rec := range records {
		for _, iface := range rec.Interfaces {
			shared.Veths = append(shared.Veths, iface.Veths...)
			for _, addr := range iface.Addrs {
				if iface.HostLink != "" {
					shared.Routes = append(shared.Routes, model.Route{To: addr.Addr(), Link: iface.HostLink})
				}
			}
		}
	}
	return shared
}
