package reconcile

import (
	"context"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// A flush takes the operator's rules from the admin chains along with ours. Each comparison
// notes what those chains hold, so that theirs can be put back before ours let traffic through.

// restoreAdminChains puts back what a flush has taken, and returns what it did.
func (t *tx) restoreAdminChains(ctx context.Context, out *Outcome) firewall.Report {
	report := iptables.Syncer{Admin: out.AdminChains}.RestoreAdminChains(ctx, out.State.Rules)
	t.noteAdminChains(out, report.Admin, true)
	return report
}

// noteAdminChains takes in what is known after a look, and with store keeps it for later calls.
func (t *tx) noteAdminChains(out *Outcome, chains []model.AdminChain, store bool) {
	same := slices.EqualFunc(out.AdminChains, chains, func(a, b model.AdminChain) bool {
		return a.Family == b.Family && a.Name == b.Name && slices.Equal(a.Rules, b.Rules) && slices.Equal(a.Lost, b.Lost) &&
			slices.Equal(a.Order, b.Order)
	})
	out.AdminChains = chains
	if store && !same {
		t.Tolerate("cannot note what the admin chains hold", t.Store.PutAdminChains(chains))
	}
}

// sealedFamilies returns those in which rules of the operator's are still lost.
func sealedFamilies(chains []model.AdminChain) (families []model.Family) {
	for _, chain := range chains {
		if len(chain.Lost) > 0 {
			families = append(families, chain.Family)
		}
	}
	return families
}

// adminErr returns why a family that the network serves is sealed, or nil. A nil network stands for all.
func (o *Outcome) adminErr(n *model.Network) error {
	for _, chain := range o.AdminChains {
		if len(chain.Lost) > 0 && o.mending && (n == nil || n.Serves(chain.Family)) {
			return fmt.Errorf("nothing is forwarded for containers, because a flush took your rule `%s -A %s %s` and it cannot be put back; "+
				"restore what it needs, such as its ipset, and run `%s repair`, or give it up with `repair --acknowledge`",
				iptables.Program(chain.Family), chain.Name, chain.Lost[0], config.PluginName)
		}
	}
	return nil
}

// Acknowledge gives up the rules that could not be put back, and returns the chains as they
// were known. The next transaction forwards again.
func (h *Host) Acknowledge(ctx context.Context) (known []model.AdminChain, err error) {
	if err := h.Store.Create(); err != nil {
		return nil, err
	}
	err = h.locked(ctx, func() error {
		known = h.Store.AdminChains()
		chains := slices.Clone(known)
		for i := range chains {
			chains[i].Lost, chains[i].Order = nil, nil
		}
		return h.Store.PutAdminChains(chains)
	})
	return known, err
}
