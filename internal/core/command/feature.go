package command

import (
	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model/config"
)

// Feature is one of those that a program lists. It implements the optional interfaces that it needs.
type Feature = any

// PluginCommander is a feature that brings subcommands to nomad-bridge-cni.
type PluginCommander interface {
	PluginCommands(*Program) []*cobra.Command
}

// AgentCommander is a feature that brings subcommands to nomad-bridge-agent.
type AgentCommander interface {
	AgentCommands(*Program) []*cobra.Command
}

// InitAmender is a feature that has a part in what `init` stores for a conflist's network.
type InitAmender interface {
	AmendInit(cfg *config.Network, edit *reconcile.Edit)
}

// Implementing returns the features that implement an optional interface, in their order.
func Implementing[I any](features []Feature) []I {
	var found []I
	for _, feature := range features {
		if implementer, ok := feature.(I); ok {
			found = append(found, implementer)
		}
	}
	return found
}
