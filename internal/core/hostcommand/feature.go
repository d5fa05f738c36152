package hostcommand

import (
	"github.com/spf13/cobra"
)

// PluginCommander is a feature that brings subcommands to nomad-bridge-cni.
type PluginCommander interface {
	PluginCommands(*Program) []*cobra.Command
}

// AgentCommander is a feature that brings subcommands to nomad-bridge-agent.
type AgentCommander interface {
	AgentCommands(*Program) []*cobra.Command
}
