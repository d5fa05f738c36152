package reconcile

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/model"
)

// A flush takes the operator's rules from the admin chains along with ours. Once ours
// are back nothing shows that, so each comparison notes what those chains hold.

// followAdminChains works out which of the operator's rules are lost, and with store
// notes that for later calls.
func (t *tx) followAdminChains(out *Outcome, store bool) {
	readings := out.Firewall.Admin
	if store && t.digest == nil { // a call that was killed may have mended a flush
		for i := range readings {
			readings[i].Flushed = readings[i].Flushed || !readings[i].Unread
		}
	}
	known := t.Store.AdminChains()
	out.AdminChains = firewall.FollowAdminChains(known, out.State.Rules.Chains, readings)
	same := slices.EqualFunc(known, out.AdminChains, func(a, b model.AdminChain) bool {
		return a.Family == b.Family && a.Name == b.Name && slices.Equal(a.Rules, b.Rules) && slices.Equal(a.Lost, b.Lost)
	})
	if store && !same {
		t.Tolerate("cannot note what the admin chains hold", t.Store.PutAdminChains(out.AdminChains))
	}
}

// Acknowledge stops the reports of the admin chains' lost rules, and returns the chains
// as they were known.
func (h *Host) Acknowledge(ctx context.Context) (known []model.AdminChain, err error) {
	err = h.locked(ctx, func() error {
		known = h.Store.AdminChains()
		chains := slices.Clone(known)
		for i := range chains {
			chains[i].Lost = nil
		}
		return h.Store.PutAdminChains(chains)
	})
	return known, err
}
