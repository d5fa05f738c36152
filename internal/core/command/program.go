package command

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// Program is one run of a program's command line.
type Program struct {
	Process
	Name string
	// OneLineErrors puts all errors on one line, with no pointer to --help. Otherwise each
	// error has a line of its own.
	OneLineErrors bool

	// JSON and Timeout hold the shared flags, for the commands that have them.
	JSON    bool
	Timeout time.Duration
	// AmendJSON may be set, to add to each document that PrintJSON writes.
	AmendJSON func(document []byte) ([]byte, error)
}

// VersionLine is what a program prints with no arguments. Nomad runs every program in
// cni_path like that, and takes the first semantic version in the output for the plugin's.
func VersionLine(program string) string { return program + " v" + config.Release }

// Execute runs the command that args name, reports its error, and returns the exit status.
func (p *Program) Execute(root *cobra.Command, args []string) Status {
	root.SilenceErrors = true
	root.SilenceUsage = true
	root.SetIn(p.Stdin)
	root.SetOut(p.Stdout)
	root.SetErr(p.Stderr)
	root.SetArgs(args)
	cmd, err := root.ExecuteC()
	if err == nil {
		return StatusOK
	}

	exit, hasStatus := errors.AsType[exitError](err)
	switch {
	case p.OneLineErrors:
		p.Notef("%s", cnierr.Message(err))
	case hasStatus:
		for _, line := range Messages(exit.err) {
			p.Notef("%s", line)
		}
	default:
		fmt.Fprintf(p.Stderr, "%s: %v\nSee '%s --help'.\n", p.Name, err, cmd.CommandPath())
	}
	if !hasStatus {
		return StatusUsage // cobra has refused the command line
	}
	return exit.status
}
