package iptables

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

// RestoreAdminChains puts back the rules of s.Admin that a flush has taken, and the jumps
// that lead to them. Call it before anything lets traffic through again. In the report,
// Admin lists as lost the rules that the kernel would not take.
func (s Backend) RestoreAdminChains(ctx context.Context, want firewall.Target) (report firewall.Findings) {
	for _, family := range model.Families {
		if !slices.ContainsFunc(s.Admin, func(c model.AdminChain) bool { return c.Family == family }) {
			continue
		}
		r := &ruleset{command: command{family: family}}
		chains := r.rereadAdminChains(ctx, want, s.Admin)
		if hasLost(chains) && r.have != nil {
			lost := chains
			report.Merge(r.restoreAdminChains(ctx, want, lost))
			chains = r.rereadAdminChains(ctx, want, lost)
			r.noteRestored(&report, lost, chains)
		}
		report.Admin = append(report.Admin, chains...)
	}
	return report
}

func hasLost(chains []model.AdminChain) bool {
	return slices.ContainsFunc(chains, func(c model.AdminChain) bool { return len(c.Lost) > 0 })
}

// rereadAdminChains reads the rules anew. If it cannot, what was known still stands.
func (r *ruleset) rereadAdminChains(ctx context.Context, want firewall.Target, known []model.AdminChain) []model.AdminChain {
	r.have = nil
	_ = r.load(ctx, want, known) // The comparison that follows reports the error.
	r.readUnread(ctx, r.have)
	return updateAdminChains(known, r.have, want, r.family)
}

// noteRestored reports the chains that lack fewer rules than before.
func (r *ruleset) noteRestored(report *firewall.Findings, before, after []model.AdminChain) {
	for _, chain := range before {
		var stillLost []string
		if at := indexOfAdminChain(after, chain.Family, chain.Name); at >= 0 {
			stillLost = after[at].Lost
		}
		if len(stillLost) < len(chain.Lost) {
			report.Note(model.Missing, r.name+" rules of yours in filter/"+chain.Name)
		}
	}
}

// restoreAdminChains writes the lost rules, and the shared rules that lead to them.
func (r *ruleset) restoreAdminChains(ctx context.Context, want firewall.Target, chains []model.AdminChain) firewall.Findings {
	var s script
	diffShared(&s, r.have, want, r.family)
	delete(s.tables, "nat") // Its rules would open ports, so they wait for the comparison.
	for _, admin := range chains {
		for _, name := range append(chainsCalledBy(admin.Lost), admin.Name) {
			if chain := (Chain{"filter", name}); !r.have.has(chain) && !slices.Contains(s.shared, chain) {
				s.shared = append(s.shared, chain)
			}
		}
		s.putBack(r.have, admin, admin.Lost, want)
	}
	if err := r.write(ctx, s); err != nil {
		r.restoreOneByOne(ctx, want, chains)
		return firewall.Findings{} // The comparison will write the shared rules, and report them.
	}
	s.attribute(r.name)
	return s.Findings
}

// restoreOneByOne gets past a rule that the kernel refuses, such as one whose ipset is gone.
func (r *ruleset) restoreOneByOne(ctx context.Context, want firewall.Target, chains []model.AdminChain) {
	for _, admin := range chains {
		chain := Chain{"filter", admin.Name}
		for _, spec := range admin.Lost {
			var s script
			s.putBack(r.have, admin, []string{spec}, want)
			if err := r.write(ctx, s); err == nil {
				r.have[chain] = Content{Rules: s.preview(r.have, chain)}
			}
		}
	}
}

// putBack writes some of a chain's lost rules. Each goes before the first surviving rule
// that used to follow it, or before Nomad's accept, or else at the end.
func (s *script) putBack(have Listing, admin model.AdminChain, lost []string, want firewall.Target) {
	chain := Chain{"filter", admin.Name}
	nomad := nomadRulesFor(want)
	rules := slices.Clone(have[chain].Rules)
	rank := map[string]int{}
	for i, spec := range admin.Order {
		rank[spec] = i
	}
	for _, spec := range lost {
		at := slices.IndexFunc(rules, func(present string) bool { return rank[present] > rank[spec] || nomad.has(admin.Name, present) })
		if at < 0 {
			at = len(rules)
		}
		s.insert(chain, at, len(rules), spec)
		rules = slices.Insert(rules, at, spec)
	}
}
