package reconcile

import (
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// untilEmpty holds back an edit of the key "routed" for as long as the network has containers. Those on a
// bridge look for their neighbours there, and would never find a routed one.
func (h *Host) untilEmpty(cfg *config.Network) *config.Network {
	if cfg.Shorthand == nil {
		return cfg
	}
	stored := h.Store.Network(cfg.Name)
	if stored == nil || len(stored.Pools) != 1 || !stored.Pools[0].Routed {
		return cfg
	}
	bridge := stored.Pools[0].Link // empty if the containers are routed
	if (bridge == "") == cfg.IsRouted() || !h.hasContainers(cfg.Name) {
		return cfg
	}
	held := cfg.OnBridge(bridge)
	const format = `the change of "routed" waits until network %s has no containers on this node; drain the node to finish it`
	held.Warnings = append(slices.Clip(held.Warnings), fmt.Sprintf(format, cfg.Name))
	return held
}

// hasContainers counts those that are being added too. In doubt it says yes.
func (h *Host) hasContainers(network string) bool {
	holders, err := h.Store.Holders(network)
	if err != nil || len(holders) > 0 {
		return true
	}
	pending, _, err := h.Store.All(ledger.Pending)
	isJoining := func(rec *model.Attachment) bool { return rec.Network.Name == network && rec.Phase == model.Adding }
	return err != nil || slices.ContainsFunc(pending, isJoining)
}
