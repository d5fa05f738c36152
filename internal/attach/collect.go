package attach

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/firewall/iptables"
	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
)

// scope says what to collect.
type scope struct {
	// networks are those whose lease directories are searched.
	networks []ledger.Network
	// only restricts records and rules to one network.
	only string
	// keep, if set, selects owners that stay even if they are dead.
	keep func(lease.Owner) bool
	// most, if not 0, bounds the number of records to tear down.
	most   int
	dryRun bool
}

func (s scope) covers(network string, owner lease.Owner) bool {
	return (s.only == "" || s.only == network) && (s.keep == nil || !s.keep(owner))
}

// LeftoverKind is the sort of thing that a dead owner left.
type LeftoverKind string

// The kinds of leftover.
const (
	LeftAttachment LeftoverKind = "attachment"
	LeftLease      LeftoverKind = "lease"
	LeftRules      LeftoverKind = "rules"
	LeftUnfinished LeftoverKind = "unfinished"
	LeftDamaged    LeftoverKind = "damaged-record"
)

// Leftover is something that a provably dead owner left.
type Leftover struct {
	Kind        LeftoverKind `json:"kind"`
	Network     string       `json:"network"`
	ContainerID string       `json:"containerID"`
	Addrs       []netip.Addr `json:"addresses"`
}

// collect removes what provably dead owners left: attachments, leases and stock
// rules. It goes on past errors.
func (e *Engine) collect(ctx context.Context, s scope) (found []Leftover, err error) {
	// Everything is read before the census, so that whatever appears meanwhile is
	// not taken for dead.
	seen, err := e.inspect(ctx)
	if err != nil {
		return nil, err
	}
	type pool struct {
		network string
		leases  []lease.Lease
	}
	pools := map[lease.Dir]pool{}
	for _, n := range s.networks {
		for _, p := range n.Pools {
			if _, listed := pools[lease.Dir(p.Dir)]; p.Dir != "" && !listed {
				leases, listErr := lease.Dir(p.Dir).List(nil)
				pools[lease.Dir(p.Dir)], err = pool{n.Name, leases}, errors.Join(err, listErr)
			}
		}
	}
	census, censusErr := takeCensus()
	if censusErr != nil {
		return nil, fmt.Errorf("cannot tell which containers live: %w", censusErr)
	}

	for _, rec := range seen.dead {
		owner := lease.Owner{ContainerID: rec.ContainerID, IfName: rec.IfName}
		if s.covers(rec.Network.Name, owner) && e.gone(rec, census) && (s.most == 0 || len(found) < s.most) {
			found = append(found, Leftover{LeftAttachment, rec.Network.Name, rec.ContainerID, rec.Addrs()})
			if !s.dryRun {
				err = errors.Join(err, e.bury(ctx, rec))
			}
		}
	}
	recorded := seen.recorded()
	for dir, p := range pools {
		dead := slices.DeleteFunc(p.leases, func(l lease.Lease) bool {
			return !s.covers(p.network, l.Owner) || recorded(p.network, l.ContainerID, l.Addr) || !e.abandoned(l, census)
		})
		slices.SortFunc(dead, func(a, b lease.Lease) int { return a.Addr.Compare(b.Addr) })
		for _, l := range dead {
			found = append(found, Leftover{LeftLease, p.network, l.ContainerID, []netip.Addr{l.Addr}})
		}
		if !s.dryRun {
			err = errors.Join(err, e.freeLeases(ctx, p.network, dir, dead))
		}
	}
	rules, rulesErr := e.collectRules(ctx, s, seen, census)
	return append(found, rules...), errors.Join(err, rulesErr)
}

// recorded returns a test of whether a lease or a rule is accounted for by a record.
func (w *world) recorded() func(network, containerID string, addr netip.Addr) bool {
	type name struct{ network, containerID string }
	names, addrs := map[name]bool{}, map[netip.Addr]string{}
	for _, rec := range slices.Concat(w.live, w.dead, w.pending) {
		names[name{rec.Network.Name, rec.ContainerID}] = true
		for _, addr := range rec.Addrs() {
			addrs[addr] = rec.Network.Name
		}
	}
	return func(network, containerID string, addr netip.Addr) bool {
		return names[name{network, containerID}] || (addrs[addr] != "" && addrs[addr] == network)
	}
}

// collectRules removes stock rules whose container is gone: nobody has its
// addresses, or a recorded container has them now.
func (e *Engine) collectRules(ctx context.Context, s scope, seen *outcome, census *addressCensus) (found []Leftover, err error) {
	recorded := seen.recorded()
	var departures []model.Removal
	for _, stock := range seen.unowned {
		id, network := stock.Owner.ContainerID, stock.Owner.Network
		if !s.covers(network, lease.Owner{ContainerID: id}) || recorded(network, id, netip.Addr{}) || census.Adding(id) || seen.stockLives(stock, census) {
			continue
		}
		found = append(found, Leftover{LeftRules, network, id, stock.Addrs})
		departures = append(departures, model.Removal{
			Owner: stock.Owner, Stock: true,
			// Forward rules name only an address, and may be its new owner's.
			Addrs: slices.DeleteFunc(slices.Clone(stock.Addrs), func(a netip.Addr) bool { return len(census.Holders[a]) > 0 }),
		})
	}
	if s.dryRun || len(departures) == 0 {
		return found, nil
	}
	return found, e.locked(ctx, func(h *host) error {
		departures = slices.DeleteFunc(departures, func(d model.Removal) bool {
			keys, _ := h.Store.Keys(ledger.Pending)
			return slices.ContainsFunc(keys, func(key ledger.Key) bool { id, _ := key.Split(); return id == config.SafeID(d.Owner.ContainerID) })
		})
		out, err := h.reconcile(ctx, pass{departures: departures, wanted: s.only})
		if err != nil {
			return err
		}
		return errors.Join(out.iptablesErr, out.nftablesErr)
	})
}

func (w *world) stockLives(stock iptables.Stock, census *addressCensus) bool {
	return slices.ContainsFunc(stock.Addrs, func(addr netip.Addr) bool {
		inherited := slices.ContainsFunc(w.live, func(rec *ledger.Record) bool { return slices.Contains(rec.Addrs(), addr) })
		return !inherited && (len(census.Holders[addr]) > 0 || namesakeWired(lease.Owner{ContainerID: stock.Owner.ContainerID}))
	})
}

// inspect compares the kernel with the records, and changes nothing.
func (e *Engine) inspect(ctx context.Context) (*outcome, error) {
	defer e.nft.Close()
	return (&host{Engine: e}).reconcile(ctx, pass{dryRun: true, thorough: true})
}
