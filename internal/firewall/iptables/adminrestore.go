package iptables

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/model"
)

// RestoreAdminChains puts back the rules of s.Admin that a flush has taken, and the jumps
// that lead to them. Call it before anything lets traffic through again. In the report,
// Admin lists as lost the rules that the kernel would not take.
func (s Syncer) RestoreAdminChains(ctx context.Context, want model.Rules) (report firewall.Report) {
	for _, family := range model.Families {
		if !slices.ContainsFunc(s.Admin, func(c model.AdminChain) bool { return c.Family == family }) {
			continue
		}
		r := &ruleset{command: command{family: family}}
		chains := r.lookAtAdminChains(ctx, want, s.Admin)
		if hasLost(chains) && r.have != nil {
			restored := r.restoreAdminChains(ctx, want, s.Admin, chains)
			report.Merge(restored)
			chains = r.lookAtAdminChains(ctx, want, chains)
		}
		report.Admin = append(report.Admin, chains...)
	}
	return report
}

func hasLost(chains []model.AdminChain) bool {
	return slices.ContainsFunc(chains, func(c model.AdminChain) bool { return len(c.Lost) > 0 })
}

// lookAtAdminChains reads the rules anew. If it cannot, what was known still stands.
func (r *ruleset) lookAtAdminChains(ctx context.Context, want model.Rules, known []model.AdminChain) []model.AdminChain {
	r.have = nil
	_ = r.load(ctx, want, known) // the comparison that follows reports it
	r.readUnread(ctx, r.have)
	return followAdminChains(known, r.have, want, r.family)
}

// restoreAdminChains writes the lost rules of chains. earlier tells in which order they stood.
func (r *ruleset) restoreAdminChains(ctx context.Context, want model.Rules, earlier, chains []model.AdminChain) firewall.Report {
	var s script
	diffShared(&s, r.have, want, r.family)
	for _, admin := range chains {
		for _, name := range append(chainsCalledBy(admin.Lost), admin.Name) {
			if chain := (Chain{"filter", name}); !r.have.has(chain) && !slices.Contains(s.shared, chain) {
				s.shared = append(s.shared, chain)
			}
		}
	}
	for _, admin := range chains {
		if len(admin.Lost) > 0 {
			s.Note(model.Missing, "your rules in filter/"+admin.Name)
			s.putBack(r.have, admin, rememberedOrder(earlier, admin))
		}
	}
	// The nat table's shared rules would open ports, so they wait for the comparison.
	delete(s.tables, "nat")
	if r.write(ctx, s) != nil {
		r.restoreOneByOne(ctx, earlier, chains)
	}
	for i := range s.Drift {
		s.Drift[i].What = r.name + " " + s.Drift[i].What
	}
	return s.Report
}

// restoreOneByOne gets past a rule that the kernel refuses, such as one whose ipset is gone.
func (r *ruleset) restoreOneByOne(ctx context.Context, earlier, chains []model.AdminChain) {
	for _, admin := range chains {
		chain, order := Chain{"filter", admin.Name}, rememberedOrder(earlier, admin)
		for _, spec := range admin.Lost {
			var s script
			s.putBack(r.have, model.AdminChain{Name: admin.Name, Lost: []string{spec}}, order)
			if r.write(ctx, s) == nil {
				r.have[chain] = Content{Rules: s.preview(r.have, chain)}
			}
		}
	}
}

// rememberedOrder returns a chain's rules as they stood before the flush. Those that an
// earlier flush took come first, since their place is no longer known.
func rememberedOrder(earlier []model.AdminChain, admin model.AdminChain) []string {
	at := indexOfAdminChain(earlier, admin.Family, admin.Name)
	if at < 0 {
		return admin.Lost
	}
	return slices.Concat(earlier[at].Lost, earlier[at].Rules)
}

// putBack inserts each lost rule before the first present one that followed it. So a rule
// that the operator has added since the flush stays ahead, unless it is behind one of those.
func (s *script) putBack(have Listing, admin model.AdminChain, order []string) {
	chain := Chain{"filter", admin.Name}
	rules := slices.Clone(have[chain].Rules)
	rank := map[string]int{}
	for i, spec := range order {
		rank[spec] = i
	}
	for _, lost := range admin.Lost {
		at := slices.IndexFunc(rules, func(spec string) bool { return rank[spec] > rank[lost] || belongsToNomad(admin.Name, spec) })
		if at < 0 {
			at = len(rules)
		}
		s.insert(chain, at, len(rules), lost)
		rules = slices.Insert(rules, at, lost)
	}
}
