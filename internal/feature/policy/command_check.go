package policy

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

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

// located writes a message as compilers do.
func (r checkReport) located(e *spec.Error, kind string) string {
	return model.Printable(fmt.Sprintf("%s:%d:%d: %s%s", r.File, e.Line, e.Column, kind, e.Message))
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
		return command.Usagef("%s", report.located(fault, ""))
	}

	report.Warnings = append(report.Warnings, p.Warnings(text)...)
	if h != nil {
		running, where, err := runningJobs(h)
		if err != nil {
			return err
		}
		report.Warnings = append(report.Warnings, p.Unmatched(text, running, where)...)
	}
	return c.printValid(report, p)
}

func (c commands) printValid(report checkReport, p *spec.Policy) error {
	if c.JSON {
		return command.PrintJSON(c.Program, report)
	}
	var lines []string
	for _, warning := range report.Warnings {
		lines = append(lines, report.located(warning, "warning: "))
	}
	rules := command.Count(len(p.Rules), "rule")
	lines = append(lines, fmt.Sprintf("%s is valid: %s, in %s mode.", model.Printable(report.File), rules, p.Mode()))
	return c.Println(lines...)
}

// runningJobs returns the job of each container that this node knows of, and words for where those run.
func runningJobs(h *reconcile.Host) (running []model.Job, where string, err error) {
	contents, err := h.WholeContents()
	if err != nil {
		return nil, "", err
	}
	for _, rec := range contents.In(model.Attached) {
		running = append(running, rec.Job)
	}
	where = "on this node"
	directory := contents.Directory()
	for _, remote := range directory.Remote {
		if len(remote.Nodes) > 0 && slices.Contains(directory.Verified, remote.Network) {
			where = "in the cluster"
		}
		for _, c := range remote.Containers {
			running = append(running, c.Job)
		}
	}
	return running, where, nil
}
