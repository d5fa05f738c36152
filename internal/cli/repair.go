package cli

import (
	"context"
	"errors"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/reconcile"
	"nomad-bridge-cni/internal/repair"

	"github.com/spf13/cobra"
)

func (a *app) repairCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "repair",
		Short: "Restore the rules, links, sysctls and leases of running containers",
		Long: `Compare the host with the records of running containers, and make up the difference,
as after a firewall reload. Calls that were killed halfway are undone.`,
		Example: "  nomad-bridge-cni repair --dry-run",
		Args:    cobra.NoArgs,
	}
	dryRun := cmd.Flags().BoolP("dry-run", "n", false, "say what would be mended, and change nothing")
	cmd.RunE = a.onHost(func(ctx context.Context, h *reconcile.Host) error {
		drift, err := mend(ctx, h, *dryRun)
		if a.json {
			return errors.Join(err, printJSON(a, struct {
				DryRun  bool          `json:"dryRun"`
				Changes []model.Drift `json:"changes"`
				Errors  []string      `json:"errors"`
			}{*dryRun, listOf(drift), messages(err)}))
		}
		rows := make([]row, len(drift))
		for i, d := range drift {
			rows[i].cells = []string{string(d.Kind), d.What}
		}
		return a.printWork([]string{"PROBLEM", "WHAT"}, rows, work{"mend", "Mended", "problem"}, *dryRun, err)
	})
	return cmd
}

func mend(ctx context.Context, h *reconcile.Host, dryRun bool) ([]model.Drift, error) {
	if !dryRun {
		return repair.Host(ctx, h)
	}
	seen, err := repair.Inspect(ctx, h)
	if err != nil {
		return nil, err
	}
	return seen.Drift, seen.Err
}

// work holds the words for what a command does.
type work struct{ verb, done, noun string }

// printWork says what was done, or would be, and passes on err.
func (a *app) printWork(header []string, rows []row, words work, dryRun bool, err error) error {
	things := count(len(rows), words.noun)
	summary := words.done + " " + things + "."
	switch {
	case len(rows) == 0 && err != nil:
		return err
	case len(rows) == 0:
		return a.println("Nothing to " + words.verb + ".")
	case dryRun:
		summary = "Would " + words.verb + " " + things + "."
	case err != nil:
		summary = "Found " + things + ", and could not " + words.verb + " everything."
	}
	return errors.Join(a.printTable(header, rows), a.println(summary), err)
}
