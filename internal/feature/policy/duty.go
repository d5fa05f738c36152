package policy

import (
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
)

// InputChanged implements duty.InputWatcher. It has the agent sweep when a policy file has a valid
// text that is not in force.
func (Feature) InputChanged(h *reconcile.Host) bool {
	return slices.ContainsFunc(storedPart(h.Store).Domains, func(d StoredDomain) bool {
		text, err := readValid(d)
		return len(d.Networks) > 0 && err == nil && text != d.Text
	})
}

// CheckPolicy validates a policy's text, for a feature that fetches policies from elsewhere.
func (Feature) CheckPolicy(text string) error {
	_, err := spec.Parse(text)
	return err
}
