package iptables

import (
	"context"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/model"

	goiptables "github.com/coreos/go-iptables/iptables"

	"nomad-bridge-cni/pkg/portmap"
)

// The chains that stock portmap and firewall plugins share with us.
var (
	dnatChain    = Chain{"nat", portmap.DNATChain}
	setMarkChain = Chain{"nat", portmap.SetMarkChain}
	masqChain    = Chain{"nat", portmap.MasqChain}
	forwardChain = Chain{"filter", "CNI-FORWARD"}
)

type sharedRule struct {
	table string
	portmap.Rule
}

func (r sharedRule) chain() Chain { return Chain{r.table, r.Chain} }

// sharedSet is chains and rules that anyone may create and add to.
type sharedSet struct {
	chains []Chain
	rules  []sharedRule
}

func sharedFor(base model.SharedChains) sharedSet {
	set := sharedSet{chains: []Chain{forwardChain}}
	first := func(chain, comment, target string) {
		spec := `-m comment --comment "` + comment + `" -j ` + target
		set.rules = append(set.rules, sharedRule{"filter", portmap.Rule{Chain: chain, Spec: spec, First: true}})
	}
	if base.AdminChain != "" {
		set.chains = append(set.chains, Chain{"filter", base.AdminChain})
		first(forwardChain.Name, "CNI firewall plugin admin overrides", base.AdminChain)
	}
	first("FORWARD", "CNI firewall plugin rules", forwardChain.Name)
	if base.Backend == model.IPTables {
		set.chains = append(set.chains, setMarkChain, masqChain, dnatChain)
		for _, rule := range portmap.SharedRules(base.MarkBit) {
			set.rules = append(set.rules, sharedRule{"nat", rule})
		}
	}
	return set
}

// diffShared returns what is missing, and has s delete duplicates.
func diffShared(s *script, have Listing, want model.Rules, family model.Family) (missing sharedSet) {
	seenChains, seenRules := map[Chain]bool{}, map[sharedRule]bool{}
	for _, base := range want.Chains {
		if base.Family != family {
			continue
		}
		set := sharedFor(base)
		for _, chain := range set.chains {
			if !seenChains[chain] && !have.has(chain) && !have.Illegible(chain.Table) {
				s.Note(model.Missing, "chain "+chain.String())
				missing.chains = append(missing.chains, chain)
			}
			seenChains[chain] = true
		}
		for _, rule := range set.rules {
			if seenRules[rule] || have.Illegible(rule.table) {
				continue
			}
			seenRules[rule] = true
			s.dedupe(have, rule.chain(), rule.Spec)
			if !slices.Contains(have[rule.chain()].Rules, rule.Spec) {
				s.Note(model.Missing, "rule in "+rule.chain().String()+": "+rule.Spec)
				s.Flushed = true
				missing.rules = append(missing.rules, rule)
			}
		}
	}
	return missing
}

// ensure creates set. go-iptables takes no context, so a call that outlasts
// ctx is abandoned.
func (c command) ensure(ctx context.Context, set sharedSet) error {
	if len(set.chains)+len(set.rules) == 0 {
		return nil
	}
	done := make(chan error, 1)
	go func() { done <- c.create(set) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return fmt.Errorf("%s: %w", c.name, context.Cause(ctx))
	}
}

func (c command) create(set sharedSet) error {
	protocol := goiptables.ProtocolIPv4
	if c.family == model.IPv6 {
		protocol = goiptables.ProtocolIPv6
	}
	ipt, err := goiptables.New(goiptables.IPFamily(protocol), goiptables.Path(c.path), goiptables.Timeout(lockWait))
	if err != nil {
		return fmt.Errorf("%s: %w", c.name, err)
	}
	for _, chain := range set.chains {
		if err := ipt.NewChain(chain.Table, chain.Name); err != nil {
			if exists, _ := ipt.ChainExists(chain.Table, chain.Name); !exists {
				return fmt.Errorf("create chain %s: %w", chain, err)
			}
		}
	}
	for _, rule := range set.rules {
		if rule.First {
			err = ipt.InsertUnique(rule.table, rule.Chain, 1, Split(rule.Spec)...)
		} else {
			err = ipt.AppendUnique(rule.table, rule.Chain, Split(rule.Spec)...)
		}
		if err != nil {
			return fmt.Errorf("add a rule to %s: %w", rule.chain(), err)
		}
	}
	return nil
}
