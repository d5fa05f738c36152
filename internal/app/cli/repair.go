package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/heal"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/model"
)

func (a *app) repairCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "repair",
		Short: "Restore the rules, links, sysctls and leases of running containers",
		Long: `Compare the host with the records of running containers, and make up the difference,
as after a firewall reload. Calls that were killed halfway are undone, and Docker
jobs that a restart of dockerd has cut off are attached again.

Your own rules that a flush has taken from an admin chain are put back first. While one
cannot be, nothing is forwarded for containers.`,
		Example: "  nomad-bridge-cni repair --dry-run",
		Args:    cobra.NoArgs,
	}
	dryRun := cmd.Flags().BoolP("dry-run", "n", false, "say what would be mended, and change nothing")
	acknowledge := cmd.Flags().Bool("acknowledge", false, "give up your rules that a flush has taken and that cannot be put back")
	allowTransit := cmd.Flags().Bool("allow-transit", false, "let the host forward between its own networks, until the next boot")
	cmd.MarkFlagsMutuallyExclusive("dry-run", "acknowledge")
	cmd.MarkFlagsMutuallyExclusive("dry-run", "allow-transit")
	cmd.RunE = a.onHost(func(ctx context.Context, h *reconcile.Host) error {
		if *allowTransit {
			if err := h.AllowTransit(ctx); err != nil {
				return err
			}
			a.notef("the host may forward between all of its networks until the next boot")
		}
		var acknowledged []model.AdminChain
		if *acknowledge {
			var err error
			acknowledged, err = h.Acknowledge(ctx)
			if err != nil {
				return err
			}
		}
		drift, admin, err := mend(ctx, h, *dryRun)
		if a.json {
			return errors.Join(err, printJSON(a, struct {
				DryRun       bool          `json:"dryRun"`
				Changes      []model.Drift `json:"changes"`
				Lost         []lostRule    `json:"lostAdminRules,omitempty"`
				Acknowledged []lostRule    `json:"acknowledged,omitempty"`
				Errors       []string      `json:"errors"`
			}{*dryRun, listOf(drift), lostRules(admin), lostRules(acknowledged), messages(err)}))
		}
		err = a.printWork([]string{"PROBLEM", "WHAT"}, driftRows(drift), work{"mend", "Mended", "problem"}, *dryRun, err)
		return errors.Join(err, a.printLost(lostRules(acknowledged), "Acknowledged the loss of %s:"),
			a.printLost(lostRules(admin), "A flush has taken %s of yours:"))
	})
	return cmd
}

func mend(ctx context.Context, h *reconcile.Host, dryRun bool) ([]model.Drift, []model.AdminChain, error) {
	if !dryRun {
		drift, err := heal.Repair(ctx, h)
		return drift, h.Store.AdminChains(), err
	}
	seen, err := heal.Inspect(ctx, h)
	if err != nil {
		return nil, nil, err
	}
	return seen.Drift, seen.AdminChains, seen.Err
}

func driftRows(drift []model.Drift) []row {
	rows := make([]row, len(drift))
	for i, d := range drift {
		rows[i].cells = []string{string(d.Kind), d.What}
	}
	return rows
}

// lostRule is an operator's rule that a flush has taken from an admin chain.
type lostRule struct {
	Program string `json:"program"`
	Chain   string `json:"chain"`
	Rule    string `json:"rule"`
}

func lostRules(chains []model.AdminChain) (lost []lostRule) {
	for _, chain := range chains {
		for _, rule := range chain.Lost {
			lost = append(lost, lostRule{iptables.Program(chain.Family), chain.Name, rule})
		}
	}
	return lost
}

// printLost prints the rules, if there are any, under a heading that counts them.
func (a *app) printLost(lost []lostRule, heading string) error {
	if len(lost) == 0 {
		return nil
	}
	lines := []string{a.paint(yellow, fmt.Sprintf(heading, count(len(lost), "rule")))}
	for _, l := range lost {
		lines = append(lines, model.Printable("  "+l.Program+" -A "+l.Chain+" "+l.Rule))
	}
	return a.println(strings.Join(lines, "\n"))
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
