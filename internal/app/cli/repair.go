package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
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
	cmd.RunE = a.OnHost(func(ctx context.Context, h *reconcile.Host) error {
		var edits []reconcile.Edit
		var acknowledged []model.AdminChain
		if *allowTransit {
			edits = append(edits, reconcile.AllowTransit{})
		}
		if *acknowledge {
			edits = append(edits, reconcile.GiveUpAdminRules{})
			acknowledged = h.Store.Notes().AdminChains
		}
		drift, admin, err := mend(ctx, h, *dryRun, edits)
		if transit := h.Store.Notes().Transit; *allowTransit && transit != nil && transit.Allowed {
			a.Notef("the host may forward between all of its networks until the next boot")
		}
		report := repairReport{
			DryRun:       *dryRun,
			Changes:      command.ListOf(drift),
			Lost:         lostRules(admin),
			Acknowledged: lostRules(acknowledged),
			Errors:       command.Messages(err),
		}
		return a.printRepair(report, err)
	})
	return cmd
}

type repairReport struct {
	DryRun       bool          `json:"dryRun"`
	Changes      []model.Drift `json:"changes"`
	Lost         []lostRule    `json:"lostAdminRules,omitempty"`
	Acknowledged []lostRule    `json:"acknowledged,omitempty"`
	Errors       []string      `json:"errors"`
}

// printRepair prints the report, and passes on the repair's error.
func (a *app) printRepair(report repairReport, err error) error {
	if a.JSON {
		return errors.Join(err, command.PrintJSON(a.Program, report))
	}
	return errors.Join(
		a.printWork(driftTable("PROBLEM", report.Changes), wording{"mend", "Mended", "problem"}, report.DryRun, err),
		a.printLost(report.Acknowledged, "Acknowledged the loss of %s:"),
		a.printLost(report.Lost, "A flush has taken %s of yours:"),
	)
}

func mend(ctx context.Context, h *reconcile.Host, dryRun bool, edits []reconcile.Edit) ([]model.Drift, []model.AdminChain, error) {
	if !dryRun {
		drift, err := heal.Repair(ctx, h, edits...)
		return drift, h.Store.Notes().AdminChains, err
	}
	seen, err := heal.Inspect(ctx, h)
	if err != nil {
		return nil, nil, err
	}
	return seen.Drift, seen.Notes.AdminChains, seen.Err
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
	lines := []string{a.Paint(command.Yellow, fmt.Sprintf(heading, command.Count(len(lost), "rule")))}
	for _, l := range lost {
		lines = append(lines, model.Printable("  "+l.Program+" -A "+l.Chain+" "+l.Rule))
	}
	return a.Println(lines...)
}
