package nftables

import (
	"fmt"
	"hash/crc32"
	"slices"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

// chain is a chain of our table, on a hook of its own.
type chain struct {
	*nft.Chain
	// stage selects the networks' rules for it. The lookups, if it has them, follow those.
	stage   firewall.Stage
	lookups bool
}

func hooked(name string, kind nft.ChainType, hook *nft.ChainHook, priority nft.ChainPriority) *nft.Chain {
	return &nft.Chain{Table: table, Name: name, Type: kind, Hooknum: hook, Priority: &priority, Policy: new(nft.ChainPolicyAccept)}
}

// The first NAT chain to translate a connection decides it. Ours run ahead of
// the usual -100, so a stale stock rule cannot capture a port.
var chains = []chain{
	{Chain: hooked("loopback", nft.ChainTypeFilter, nft.ChainHookPrerouting, -150), stage: firewall.Arrival},
	{Chain: hooked("prerouting", nft.ChainTypeNAT, nft.ChainHookPrerouting, -110), stage: firewall.Exempt, lookups: true},
	{Chain: hooked("output", nft.ChainTypeNAT, nft.ChainHookOutput, -110), stage: firewall.Exempt, lookups: true},
	{Chain: hooked("guard", nft.ChainTypeFilter, nft.ChainHookForward, -150), stage: firewall.Guard},
	{Chain: hooked("postrouting", nft.ChainTypeNAT, nft.ChainHookPostrouting, 110), stage: firewall.SourceNAT},
}

// hookedAs reports whether the kernel's chain has c's type, hook and priority.
func (c chain) hookedAs(have Attrs) bool {
	hook := have.Get(unix.NFTA_CHAIN_HOOK)
	return have.Get(unix.NFTA_CHAIN_TYPE).Text() == string(c.Type) &&
		nft.ChainHook(hook.Get(unix.NFTA_HOOK_HOOKNUM).Number()) == *c.Hooknum &&
		nft.ChainPriority(hook.Get(unix.NFTA_HOOK_PRIORITY).Number()) == *c.Priority
}

// rule is compared by its comment, which survives a save and reload by nft.
type rule struct {
	comment string
	exprs   []expr.Any
	// handle is set, in place of exprs, for a rule that the kernel has.
	handle uint64
}

func (c chain) rules(networks []firewall.Rule) []rule {
	var rules []rule
	for _, r := range networks {
		if r.Stage != c.stage {
			continue
		}
		for i, exprs := range render(r) {
			sum := crc32.ChecksumIEEE(fmt.Appendf(nil, "%d %s", i, r.Identity()))
			rules = append(rules, rule{comment: fmt.Sprintf("%s (%08x)", r.Comment(), sum), exprs: exprs})
		}
	}
	if c.lookups {
		for _, m := range portMaps {
			rules = append(rules, m.lookupRule())
		}
	}
	return rules
}

func sameRule(a, b rule) bool { return a.comment == b.comment }

func (l listing) rulesIn(c chain) (rules []rule) {
	for _, r := range l.rules[c.Name] {
		rules = append(rules, rule{comment: r.Comment, handle: r.Handle})
	}
	return rules
}

// wantedRules returns what each chain should hold. Only orphans have a handle.
func wantedRules(report *firewall.Report, have listing, want model.Rules) map[string][]rule {
	networks, wanted := firewall.Rules(want, model.NFTables), map[string][]rule{}
	for _, chain := range chains {
		wanted[chain.Name] = firewall.Interleave(chain.rules(networks), have.rulesIn(chain), sameRule, func(r rule) bool {
			return report.KeepOrphanRule(want, model.NFTables, r.comment)
		})
	}
	return wanted
}

func (c *Conn) diffRules(report *firewall.Report, have listing, wanted map[string][]rule) error {
	for _, chain := range chains {
		rules, present := wanted[chain.Name], have.rulesIn(chain)
		if slices.EqualFunc(rules, present, sameRule) {
			continue
		}
		old := slices.DeleteFunc(slices.Clone(present), func(r rule) bool {
			return slices.ContainsFunc(rules, func(kept rule) bool { return kept.handle == r.handle })
		})
		kind := model.Stale
		if len(present) <= len(rules) {
			kind, report.Flushed = model.Missing, report.Flushed || len(old) == 0
		}
		if have.whole() {
			report.Note(kind, "nftables rules in "+TableName+"/"+chain.Name)
		}
		for _, r := range old {
			if err := c.nft.DelRule(&nft.Rule{Table: table, Chain: chain.Chain, Handle: r.handle}); err != nil {
				return err
			}
		}
		c.queueRules(chain, rules)
	}
	return nil
}

// queueRules writes the rules around the orphans among them, which stay in place.
func (c *Conn) queueRules(chain chain, rules []rule) {
	for i, r := range rules {
		if r.handle != 0 {
			continue
		}
		add := &nft.Rule{Table: table, Chain: chain.Chain, Exprs: r.exprs, UserData: userdata.AppendString(nil, userdata.TypeComment, r.comment)}
		if orphan := slices.IndexFunc(rules[i:], func(r rule) bool { return r.handle != 0 }); orphan >= 0 {
			add.Position = rules[i+orphan].handle
			c.nft.InsertRule(add)
		} else {
			c.nft.AddRule(add)
		}
	}
}
