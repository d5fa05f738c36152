package nftables

import (
	"fmt"
	"hash/crc32"
	"slices"

	"nomad-bridge-cni/internal/model"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"

	"nomad-bridge-cni/internal/firewall"
)

// chain is a base chain of our table.
type chain struct {
	*nft.Chain
	// stage selects the networks' rules for it, unless it holds the lookups.
	stage   firewall.Stage
	lookups bool
}

func base(name string, kind nft.ChainType, hook *nft.ChainHook, priority nft.ChainPriority) *nft.Chain {
	return &nft.Chain{Table: table, Name: name, Type: kind, Hooknum: hook, Priority: &priority}
}

// The first NAT chain to translate a connection decides it. Ours run ahead of
// the usual -100, so a stale stock rule cannot capture a port.
var chains = []chain{
	{Chain: base("loopback", nft.ChainTypeFilter, nft.ChainHookPrerouting, -150), stage: firewall.Arrival},
	{Chain: base("prerouting", nft.ChainTypeNAT, nft.ChainHookPrerouting, -110), lookups: true},
	{Chain: base("output", nft.ChainTypeNAT, nft.ChainHookOutput, -110), lookups: true},
	{Chain: base("guard", nft.ChainTypeFilter, nft.ChainHookForward, -150), stage: firewall.Guard},
	{Chain: base("postrouting", nft.ChainTypeNAT, nft.ChainHookPostrouting, 110), stage: firewall.SourceNAT},
}

func (c chain) matches(have *nft.Chain) bool {
	return have.Name == c.Name && have.Type == c.Type &&
		have.Hooknum != nil && *have.Hooknum == *c.Hooknum && have.Priority != nil && *have.Priority == *c.Priority &&
		(have.Policy == nil || *have.Policy == nft.ChainPolicyAccept)
}

// rule is compared by its comment, which survives a save and reload by nft.
type rule struct {
	comment string
	exprs   []expr.Any
}

func (c chain) rules(networks []firewall.Rule) []rule {
	var rules []rule
	if c.lookups {
		for _, m := range portMaps {
			rules = append(rules, m.lookupRule())
		}
		return rules
	}
	for _, r := range networks {
		if r.Stage != c.stage {
			continue
		}
		for i, exprs := range render(r) {
			sum := crc32.ChecksumIEEE(fmt.Appendf(nil, "%d %v", i, r))
			rules = append(rules, rule{fmt.Sprintf("%s (%08x)", r.Comment(), sum), exprs})
		}
	}
	return rules
}

func (c *Conn) diffRules(report *firewall.Report, have listing, want model.Rules) error {
	networks := firewall.Rules(want, model.NFTables)
	for _, chain := range chains {
		rules := chain.rules(networks)
		present := slices.DeleteFunc(slices.Clone(have.rules[chain.Name]), func(r *nft.Rule) bool {
			return report.KeepOrphan(want, model.NFTables, firewall.SubnetOf(commentOf(r)))
		})
		if slices.EqualFunc(rules, present, func(a rule, b *nft.Rule) bool { return a.comment == commentOf(b) }) {
			continue
		}
		problem := model.Stale
		if len(present) <= len(rules) {
			problem, report.Flushed = model.Missing, report.Flushed || len(present) == 0
		}
		if have.whole {
			report.Note(problem, "nftables rules in "+TableName+"/"+chain.Name)
		}
		for _, r := range present {
			if err := c.nft.DelRule(r); err != nil {
				return err
			}
		}
		for _, r := range rules {
			c.nft.AddRule(&nft.Rule{
				Table: table, Chain: chain.Chain, Exprs: r.exprs,
				UserData: userdata.AppendString(nil, userdata.TypeComment, r.comment),
			})
		}
	}
	return nil
}
