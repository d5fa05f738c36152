package policy

import (
	"cmp"
	"context"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/policy/inspect"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/nomad/conflist"
)

func (c commands) applyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "apply",
		Short: "Bring the policy files into force for running containers",
		Long: `Read the policy file that each network's conflist, or drop-in.json, names, and change
the rules of all running networks together. Connections that are now forbidden end, and
the others lose nothing. If a file is faulty, nothing changes.`,
		Example: `  nomad-bridge-cni policy apply --dry-run --file draft.json
  nomad-bridge-cni policy apply`,
		Args: cobra.NoArgs,
	}
	dryRun := cmd.Flags().BoolP("dry-run", "n", false, "say which running jobs would lose or gain what, and change nothing")
	flags := inspect.AddViewFlags(cmd)
	cmd.RunE = c.OnHost(func(ctx context.Context, h *reconcile.Host) error {
		switch {
		case flags.Draft != "" && *dryRun:
			return c.previewDraft(ctx, h, *flags)
		case flags.Draft != "" || flags.Network != "":
			return command.Usagef(`--file and --network are for trying a draft with --dry-run; ` +
				`to apply one, copy it over the file that "policyFile" names`)
		}
		conflists, err := c.Conflists()
		if err != nil {
			return err
		}
		configured := c.Where.Configuration(conflists)
		if *dryRun {
			return c.preview(ctx, h, configured)
		}
		applied, err := applyAll(ctx, h, configured)
		if err != nil {
			return err
		}
		return c.printApplied(applied)
	})
	return cmd
}

func (c commands) printApplied(applied []appliedPolicy) error {
	var warnings []inspect.Warning
	for _, p := range applied {
		warnings = append(warnings, p.warnings...)
	}
	if c.JSON {
		return command.PrintJSON(c.Program, struct {
			Policies []appliedPolicy   `json:"policies"`
			Warnings []inspect.Warning `json:"warnings"`
		}{command.ListOf(applied), command.ListOf(warnings)})
	}
	c.inspector().Warn(warnings)
	if len(applied) == 0 {
		return c.Println(`No network names a "policyFile", so no policy is in force.`)
	}
	table := command.NewTable("IN FORCE", "NETWORKS", "RULES", "CONTAINERS", "MODE")
	for _, p := range applied {
		table.Add(p.File, command.CommaList(p.Networks), strconv.Itoa(p.Rules), strconv.Itoa(p.Containers), p.Mode)
	}
	return c.PrintTable(table)
}

// appliedPolicy is a policy in force.
type appliedPolicy struct {
	File       string   `json:"file"`
	Mode       string   `json:"mode"`
	Rules      int      `json:"rules"`
	Networks   []string `json:"networks"`
	Containers int      `json:"containers"`
	warnings   []inspect.Warning
}

// applyAll brings every policy file into force. If one is faulty it changes nothing. The stored networks all
// change in the first transaction, and each network that no call has stored takes one of its own.
func applyAll(ctx context.Context, h *reconcile.Host, configured conflist.Configuration) ([]appliedPolicy, error) {
	in, err := soundIntent(ctx, h, configured)
	if err != nil {
		return nil, err
	}
	if len(in.choices) == 0 && len(in.unused) == 0 {
		return nil, nil
	}
	for _, p := range in.unused {
		if err := prepareUnused(ctx, h, p, in.choices); err != nil {
			return nil, fmt.Errorf("network %s: %w", p.Config.Name, err)
		}
	}
	out, err := h.Update(ctx, editsOf(in.choices)...)
	if err != nil {
		return nil, err
	}
	return appliedBy(out)
}

// appliedBy returns the policies that a transaction has left in force, and the first failure that
// concerns one of their networks.
func appliedBy(out *reconcile.Outcome) (applied []appliedPolicy, err error) {
	part := PartOf(out.Snapshot)
	realms, err := evaluatorsOf(realmsIn(out.Snapshot))
	for _, d := range realms {
		one := appliedPolicy{File: d.File, Mode: d.Mode(), Rules: len(d.Rules), Containers: len(d.Members), warnings: inspect.WarningsIn(d)}
		for _, n := range out.Snapshot.Networks {
			if part.fileOf(n.Name) == d.File {
				one.Networks = append(one.Networks, n.Name)
				err = cmp.Or(err, out.ErrFor(n))
			}
		}
		applied = append(applied, one)
	}
	return applied, err
}
