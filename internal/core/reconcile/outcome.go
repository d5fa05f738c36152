package reconcile

import (
	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/desired"
)

// Outcome is what a transaction has found and done. On the fast path, its Snapshot and State are
// those of the sample.
type Outcome struct {
	model.Report
	Snapshot desired.Snapshot
	State    desired.State
	// Firewall is what the rules say of containers that the ledger does not know. The fast path
	// reads no rule, and leaves it empty.
	Firewall firewall.Findings
}

// RulesErr returns why some rules are not known to be in order.
func (o *Outcome) RulesErr() error { return o.ErrIn(model.InFirewall, model.InFeatureRules) }

// ErrFor returns what keeps a network from working.
func (o *Outcome) ErrFor(n model.Network) error {
	return cnierr.Host.Wrap(o.ErrOf(func(f model.Failure) bool { return f.Concerns(n) }))
}
