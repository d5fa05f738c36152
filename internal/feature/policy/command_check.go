package policy

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
)

func (c commands) checkCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check FILE",
		Short: "Validate a policy file",
		Long: `Validate a policy file, and exit 2 if it is faulty. For root, also warn of each selector
that matches nothing running on this node, or on the other nodes of a cluster network.`,
		Example: "  nomad-bridge-cni policy check /etc/nomad-bridge-cni/policy.json",
		Args:    cobra.ExactArgs(1),
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		run := c.OnHost(func(_ context.Context, h *reconcile.Host) error { return c.checkPolicy(args[0], h) })
		if os.Geteuid() != 0 { // Only root can read the ledger.
			run = c.Run(func(context.Context, []string) error { return c.checkPolicy(args[0], nil) })
		}
		return run(cmd, args)
	}
	return cmd
}

// checkReport is what `policy check` has found. A file has one error at most.
type checkReport struct {
	File     string        `json:"file"`
	Errors   []*spec.Error `json:"errors"`
	Warnings []*spec.Error `json:"warnings"`
}

// checkPolicy validates a file. Unless h is nil, it also compares the selectors with the running containers.
func (c commands) checkPolicy(file string, h *reconcile.Host) error {
	data, err := files.ReadRegular(file, spec.MaxSize)
	if err != nil {
		return command.Usage(err)
	}
	text := string(data)
	report := checkReport{File: file, Errors: []*spec.Error{}, Warnings: []*spec.Error{}}
	p, err := spec.Parse(text)
	if fault, faulty := errors.AsType[*spec.Error](err); faulty {
		report.Errors = append(report.Errors, fault)
		if c.JSON {
			_ = command.PrintJSON(c.Program, report) // The file's fault matters more than this error.
		}
		return command.Usagef("%s", located(file, fault, ""))
	}

	warnings := p.Warnings(text)
	if h != nil {
		realm, err := realmToCheck(h, file)
		if err != nil {
			return err
		}
		realm.Text = text
		warnings = warningsOf(p.In(realm, nil))
	}
	report.Warnings = command.ListOf(warnings)
	return c.printValid(report, p)
}

func (c commands) printValid(report checkReport, p *spec.Policy) error {
	if c.JSON {
		return command.PrintJSON(c.Program, report)
	}
	var lines []string
	for _, warning := range report.Warnings {
		lines = append(lines, located(report.File, warning, "warning: "))
	}
	rules := command.Count(len(p.Rules), "rule")
	lines = append(lines, fmt.Sprintf("%s is valid: %s, in %s mode.", model.Printable(report.File), rules, p.Mode()))
	return c.Println(lines...)
}

// realmToCheck returns the realm of a file that is in force. Any other file may be meant for any
// network, so its realm has them all.
func realmToCheck(h *reconcile.Host, file string) (spec.Realm, error) {
	contents, err := h.WholeContents()
	if err != nil {
		return spec.Realm{}, err
	}
	path, err := filepath.Abs(file)
	if err != nil {
		return spec.Realm{}, err
	}
	realm := trialRealm(contents.Snapshot, "")
	if stored := PartOf(contents.Snapshot).realmWith(path); stored != nil {
		realm = *stored
	}
	return realmsWith(contents.Snapshot, realm)[0], nil
}
