package remote

import (
	"context"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/linux/textfile"
	"nomad-bridge-cni/internal/nomad"
)

// Feature is the policy, as nomad-bridge lists it.
type Feature struct{}

var _ toolcommand.InputKeeper = Feature{}

// commands is one run of `policy`. It is also the inspect.Source of the cluster.
type commands struct {
	*toolcommand.Program
	// offline has `check` look only at its file.
	offline *bool
}

// ToolCommands implements toolcommand.Commander.
func (Feature) ToolCommands(p *toolcommand.Program) []*cobra.Command {
	c := commands{Program: p, offline: new(bool)}
	cmd := &cobra.Command{
		Use:     "policy",
		Short:   "Check, push and explain the network policy between jobs",
		Example: "  nomad-bridge policy push policy.json",
		Args:    cobra.NoArgs,
		RunE:    c.Refuse("policy: name a command; `policy --help` lists them"),
	}
	cmd.AddCommand(c.pushCommand())
	cmd.AddCommand(c.inspector().All()...)
	check, _, _ := cmd.Find([]string{"check"}) // It has just been added.
	check.Flags().BoolVar(c.offline, "offline", false, "only validate the file, and do not ask Nomad")
	return []*cobra.Command{cmd, c.inspector().FlowsCommand()}
}

func (c commands) inspector() inspect.Commands {
	return inspect.Commands{Program: &c.Program.Program, Source: c}
}

// policyItem is the item of a variable that holds a policy's text.
const policyItem = "policy"

// textIn returns a variable's policy as an agent would write it to its file.
func textIn(v nomad.Variable) string { return string(textfile.Decode([]byte(v.Items[policyItem]))) }

// RevisionIn implements toolcommand.InputKeeper.
func (Feature) RevisionIn(ctx context.Context, store nomad.Store, variable string) (string, error) {
	v, err := store.Read(ctx, variable)
	return RevisionOf(textIn(v)), err
}
