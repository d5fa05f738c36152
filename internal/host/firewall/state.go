package firewall

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Syncer makes one of the kernel's rulesets match a model.Rules.
type Syncer interface {
	// Diff reports what Apply would change, and changes nothing.
	Diff(ctx context.Context, want model.Rules) (Report, error)
	// Apply reports what it found and changed.
	Apply(ctx context.Context, want model.Rules) (Report, error)
	// Update changes only these port sets, without reading the kernel, and returns
	// how many nftables transactions that took. It ignores the other backend's.
	// The caller must know that the rules are in sync, and that no other port set
	// has the same ports or owner.
	Update(ctx context.Context, before, after []model.PortSet) (commits uint32, err error)
}

// Report is what a Syncer found.
type Report struct {
	Drift []model.Drift
	// Rewired lists container addresses whose port mappings changed.
	Rewired []netip.Addr
	// Flushed means that shared rules were missing, so any flow may have gone
	// untranslated and stock plugins may have lost rules too.
	Flushed bool
	// Orphans are prefixes that nothing asks for, but whose rules stay because they
	// may serve a container whose record is lost. model.Rules.Vacant releases them.
	Orphans []netip.Prefix
	// OrphanGuards are links that nothing asks to guard, but whose guards stay because
	// route_localnet may be on. model.Rules.Unguarded releases them.
	OrphanGuards []model.LinkPattern
	// Stock are containers that have stock rules but no port set.
	Stock []StockContainer
	// OrphanPorts are the containers, of unknown Owner, that orphaned map elements lead to.
	OrphanPorts []StockContainer
	// Lost are the owners of opaque port sets that the stock plugin must rewrite.
	Lost []portmap.Owner
	// Admin is what is known of the operator's chains after the latest look. Merge leaves it alone.
	Admin []model.AdminChain
	// Fault is why the backend cannot serve its networks, although it can remove containers.
	Fault error
	// Unread means that a ruleset on which nothing relies could not be read, and so
	// is not known to be in order.
	Unread bool
}

// StockContainer is a container as its stock port and masquerade rules describe it.
type StockContainer struct {
	Owner    portmap.Owner
	Addrs    []netip.Addr
	Mappings []portmap.Mapping
}

// Note adds a difference.
func (r *Report) Note(kind model.DriftKind, what string) {
	r.Drift = append(r.Drift, model.Drift{Kind: kind, What: what})
}

// Merge adds whatever o has and r lacks.
func (r *Report) Merge(o Report) {
	r.Drift = Union(r.Drift, o.Drift)
	r.Rewired = Union(r.Rewired, o.Rewired)
	r.Orphans = Union(r.Orphans, o.Orphans)
	r.OrphanGuards = Union(r.OrphanGuards, o.OrphanGuards)
	r.OrphanPorts = append(r.OrphanPorts, o.OrphanPorts...)
	r.Fault = cmp.Or(r.Fault, o.Fault)
	r.Lost = Union(r.Lost, o.Lost)
	r.Flushed, r.Unread = r.Flushed || o.Flushed, r.Unread || o.Unread
	for _, stock := range o.Stock {
		i := slices.IndexFunc(r.Stock, func(s StockContainer) bool { return s.Owner == stock.Owner })
		if i < 0 {
			i, r.Stock = len(r.Stock), append(r.Stock, StockContainer{Owner: stock.Owner})
		}
		r.Stock[i].Addrs = Union(r.Stock[i].Addrs, stock.Addrs)
		r.Stock[i].Mappings = Union(r.Stock[i].Mappings, stock.Mappings)
	}
}

// Union joins two lists, and keeps the first copy of each element.
func Union[T comparable](list, more []T) []T {
	seen := map[T]bool{}
	return slices.DeleteFunc(slices.Concat(list, more), func(v T) bool {
		repeated := seen[v]
		seen[v] = true
		return repeated
	})
}

// KeepOrphan reports whether a rule or map element for prefix
// has to stay although want does not ask for it. If so, it lists it in Orphans.
func (r *Report) KeepOrphan(want model.Rules, prefix netip.Prefix) bool {
	named := slices.ContainsFunc(want.Subnets, func(s model.Subnet) bool { return s.Prefix == prefix })
	released := slices.Contains(want.Vacant, prefix) || (prefix.IsSingleIP() && slices.Contains(want.Recorded, prefix.Addr()))
	if !prefix.IsValid() || named || released {
		return false
	}
	if !slices.Contains(r.Orphans, prefix) {
		r.Orphans = append(r.Orphans, prefix)
	}
	return true
}

// Interleave returns the rules of want, with the orphans among have in their
// present order, each after the wanted rules that precede it now.
func Interleave[Rule any](want, have []Rule, same func(a, b Rule) bool, orphan func(Rule) bool) (rules []Rule) {
	for _, rule := range have {
		if orphan(rule) {
			rules = append(rules, rule)
			continue
		}
		through := slices.IndexFunc(want, func(wanted Rule) bool { return same(wanted, rule) }) + 1
		rules, want = append(rules, want[:through]...), want[through:]
	}
	return append(rules, want...)
}

// Uses reports whether a network of want relies on backend in any of the families.
func Uses(want model.Rules, backend model.Backend, families ...model.Family) bool {
	return slices.ContainsFunc(want.Chains, func(c model.SharedChains) bool {
		return c.Backend == backend && slices.Contains(families, c.Family)
	})
}
