package policy

import (
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
)

var (
	_ duty.InputWatcher = Feature{}
)

// InputChanged has the agent sweep when a policy file differs from the policy in force.
func (Feature) InputChanged(h *reconcile.Host) bool { return FileChanged(h.Store) }

// CheckPolicy validates a policy's text, for a feature that fetches policies from elsewhere.
func (Feature) CheckPolicy(text string) error {
	_, err := spec.Parse(text)
	return err
}
