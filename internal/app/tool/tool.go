// Package tool is nomad-bridge, the operator's command for a whole cluster. It talks only to Nomad's API,
// and builds on every system. It has `status`, and the features bring the rest through core/toolcommand.
package tool

import (
	"fmt"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/model/config"
)

const name = "nomad-bridge"

// Run serves the command that args name, and returns the exit status.
func Run(process command.Process, args []string, features []toolcommand.Commander) command.Status {
	p := &toolcommand.Program{Program: command.Program{Process: process, Name: name}, Features: features}
	if len(args) == 0 {
		fmt.Fprintf(p.Stdout, "%s\nBegin with '%s status', or see '%[2]s --help'.\n", command.VersionLine(name), name)
		return command.StatusOK
	}
	root := &cobra.Command{
		Use:   name,
		Short: "See and change the container networks of a whole Nomad cluster",
		Long: `See and change the container networks of a whole Nomad cluster. It is set up as the nomad
command is, and each node's agent answers it through the servers.

Exit status: 0 success, 1 a problem or a node that has not answered, 2 wrong usage or a faulty file.`,
		Example: "  nomad-bridge status\n  nomad-bridge policy push policy.json",
		Version: config.Release,
		Args:    cobra.NoArgs,
		RunE:    p.Refuse("name a command; --help lists them"),
	}
	p.AddFlags(root.PersistentFlags())
	root.AddCommand(statusCommand(p))
	for _, feature := range features {
		root.AddCommand(feature.ToolCommands(p)...)
	}
	return p.Execute(root, args)
}
