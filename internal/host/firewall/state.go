package firewall

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Backend makes one of the kernel's rulesets match a Target.
type Backend interface {
	// Diff reports what Apply would change, and changes nothing.
	Diff(ctx context.Context, want Target) (Findings, error)
	// Apply reports what it found and changed.
	Apply(ctx context.Context, want Target) (Findings, error)
}

// Target is what a backend is to hold in one pass: the desired rules, and what the passes before it
// have shown.
type Target struct {
	model.Rules
	// Sealed are the families in which the operator's own rules are lost and cannot be put back.
	// Nothing is forwarded for containers there.
	Sealed []model.Family
	// RetiredGuards are links whose guards may go. Any other guard that nobody asks for stays.
	RetiredGuards []model.LinkPattern
}

// Findings is what a Backend has found.
type Findings struct {
	Drift []model.Drift
	// Rewired lists container addresses whose port mappings changed.
	Rewired []netip.Addr
	// Flushed means that shared rules were missing, so any flow may have gone
	// untranslated and stock plugins may have lost rules too.
	Flushed bool
	// Orphans are prefixes that nothing asks for, but whose rules stay because they
	// may serve a container whose record is lost.
	Orphans []netip.Prefix
	// OrphanGuards are links that nothing asks to guard, but whose guards stay because
	// route_localnet may be on. Target.RetiredGuards releases them.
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
func (r *Findings) Note(kind model.DriftKind, what string) {
	r.Drift = append(r.Drift, model.Drift{Kind: kind, What: what})
}

// Merge adds whatever o has and r lacks.
func (r *Findings) Merge(o Findings) {
	r.addChanges(o)
	r.Orphans = model.Union(r.Orphans, o.Orphans...)
	r.OrphanGuards = model.Union(r.OrphanGuards, o.OrphanGuards...)
	r.OrphanPorts = append(r.OrphanPorts, o.OrphanPorts...)
	r.Fault = cmp.Or(r.Fault, o.Fault)
	r.Unread = r.Unread || o.Unread
	for _, stock := range o.Stock {
		i := slices.IndexFunc(r.Stock, func(s StockContainer) bool { return s.Owner == stock.Owner })
		if i < 0 {
			i = len(r.Stock)
			r.Stock = append(r.Stock, StockContainer{Owner: stock.Owner})
		}
		r.Stock[i].Addrs = model.Union(r.Stock[i].Addrs, stock.Addrs...)
		r.Stock[i].Mappings = model.Union(r.Stock[i].Mappings, stock.Mappings...)
	}
}

// Update takes in a later look at the same rules. Only that one tells what is there now, but what
// the earlier ones have found wrong is kept.
func (r *Findings) Update(later Findings) {
	earlier := *r
	*r = Findings{}
	r.addChanges(earlier)
	r.Merge(later)
}

func (r *Findings) addChanges(o Findings) {
	r.Drift = model.Union(r.Drift, o.Drift...)
	r.Rewired = model.Union(r.Rewired, o.Rewired...)
	r.Lost = model.Union(r.Lost, o.Lost...)
	r.Flushed = r.Flushed || o.Flushed
}

// KeepOrphan reports whether a rule or map element for prefix has to stay although want does not ask
// for it, because a container without a record may rely on it. If so, it lists it in Orphans.
func (r *Findings) KeepOrphan(want Target, prefix netip.Prefix) bool {
	named := slices.ContainsFunc(want.Subnets, func(s model.Subnet) bool { return s.Prefix == prefix })
	recorded := prefix.IsSingleIP() && slices.Contains(want.Recorded, prefix.Addr())
	if !prefix.IsValid() || named || recorded {
		return false
	}
	if want.Unrecorded != nil && !want.Unrecorded.MayUse(prefix) {
		return false
	}
	r.Orphans = model.Union(r.Orphans, prefix)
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
		rules = append(rules, want[:through]...)
		want = want[through:]
	}
	return append(rules, want...)
}
