package iptables

import (
	"context"
	"fmt"
	"slices"

	goiptables "github.com/coreos/go-iptables/iptables"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// The chains that stock portmap and firewall plugins share with us.
var (
	dnatChain    = Chain{"nat", portmap.DNATChain}
	setMarkChain = Chain{"nat", portmap.SetMarkChain}
	masqChain    = Chain{"nat", portmap.MasqChain}
	forwardChain = Chain{"filter", "CNI-FORWARD"}
)

// admitChain holds our accepts.
var admitChain = Chain{"filter", "NOMAD-CNI-FORWARD"}

// adminComment is on each jump to an admin chain.
const adminComment = "CNI firewall plugin admin overrides"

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

func sharedFor(shared model.SharedChains) sharedSet {
	set := sharedSet{chains: []Chain{forwardChain}}
	first := func(chain, comment, target string) {
		spec := commentSpec(comment) + " -j " + target
		set.rules = append(set.rules, sharedRule{"filter", portmap.Rule{Chain: chain, Spec: spec, First: true}})
	}
	if shared.AdminChain != "" {
		set.chains = append(set.chains, Chain{"filter", shared.AdminChain})
		first(forwardChain.Name, adminComment, shared.AdminChain)
	}
	first("FORWARD", "CNI firewall plugin rules", forwardChain.Name)
	if shared.Backend == model.IPTables {
		set.chains = append(set.chains, setMarkChain, masqChain, dnatChain)
		for _, rule := range portmap.SharedRules(shared.MarkBit) {
			set.rules = append(set.rules, sharedRule{"nat", rule})
		}
	}
	return set
}

// diffShared adds what is missing of the shared chains, and deletes duplicates.
func diffShared(s *script, have Listing, want firewall.Target, family model.Family) {
	seen := map[sharedRule]bool{}
	for _, shared := range want.Chains {
		if shared.Family != family {
			continue
		}
		set := sharedFor(shared)
		for _, chain := range set.chains {
			if !have.has(chain) && !have.Illegible(chain.Table) && !slices.Contains(s.shared, chain) {
				s.Note(model.Missing, "chain "+chain.String())
				s.shared = append(s.shared, chain)
			}
		}
		for _, rule := range set.rules {
			switch {
			case seen[rule] || have.Illegible(rule.table):
			case rule.chain() == filterForward:
				s.ensureBelowDocker(have, rule.Spec)
			default:
				s.ensure(have, rule.chain(), rule.Spec, rule.First)
			}
			seen[rule] = true
		}
	}
}

// ensure creates the chains and appends the rules that are missing, one by one as stock
// plugins do. go-iptables takes no context, so a call that outlasts ctx is abandoned.
func (c command) ensure(ctx context.Context, set sharedSet) error {
	if len(set.chains) == 0 {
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
		if err := ipt.AppendUnique(rule.table, rule.Chain, Split(rule.Spec)...); err != nil {
			return fmt.Errorf("add a rule to %s: %w", rule.chain(), err)
		}
	}
	return nil
}
