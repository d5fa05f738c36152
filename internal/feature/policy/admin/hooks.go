package admin

import (
	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model/config"
)

var (
	_ command.InitAmender = Feature{}
	_ duty.InputWatcher   = Feature{}
)

// AmendInit has `init` put a network under the policy that its conflist names, or under none.
func (Feature) AmendInit(cfg *config.Network, edit *reconcile.Edit) {
	edit.Policies = append(edit.Policies, reconcile.PolicyChoice{Network: cfg.Name, File: cfg.PolicyFile})
}

// InputChanged has the agent sweep when a policy file differs from the policy in force.
func (Feature) InputChanged(h *reconcile.Host) bool { return h.PolicyChanged() }

// CheckPolicy validates a policy's text, for a feature that fetches policies from elsewhere.
func (Feature) CheckPolicy(text string) error {
	_, err := spec.Parse(text)
	return err
}
