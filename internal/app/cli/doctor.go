package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/app/doctor"
	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/model"
)

func (a *app) doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Find out why a port does not answer, and how to mend it",
		Long: `Examine the conflists, plugins, kernel, firewalls and records, and print each
fault with its fix. It changes nothing. It exits 0 if there are only warnings.

With --probe it also sends real packets, to this host, its containers and the other nodes
of its cluster networks alone.`,
		Example: `  nomad-bridge-cni doctor
  nomad-bridge-cni doctor --port 8080
  nomad-bridge-cni doctor --probe`,
		Args: cobra.NoArgs,
	}
	port := cmd.Flags().IntP("port", "p", 0, "follow host port `N` to its container, and see whether anything listens")
	sends := cmd.Flags().Bool("probe", false,
		"connect to each mapped TCP port, ping each container's gateway and each other node, and show what answered")
	cmd.RunE = a.OnHostQuietly(func(ctx context.Context, h *reconcile.Host) error {
		if cmd.Flags().Changed("port") && (*port < 1 || *port > 65535) {
			return command.Usagef("--port: %d is not a port; use 1 to 65535", *port)
		}
		files, err := a.Where.Conflists()
		if err != nil {
			return err
		}
		input := doctor.Input{Files: files, Locations: a.Where, Port: uint16(*port), Probe: *sends, Features: a.checkers()}
		report, err := doctor.Examine(ctx, h, input)
		if err != nil {
			return err
		}
		if err := a.printReport(report); err != nil {
			return err
		}
		if report.HasErrors() {
			return command.ProblemsShown()
		}
		return nil
	})
	return cmd
}

func (a *app) printReport(report *doctor.Report) error {
	if a.JSON {
		return command.PrintJSON(a.Program, report)
	}
	var errs []error
	if len(report.Paths) > 0 {
		errs = append(errs, a.printPaths(report.Paths), a.Println(""))
	}
	for _, p := range report.Paths {
		if p.Limit != "" {
			line := fmt.Sprintf("%s/%s is under the policy %s.", p.Host, p.Protocol, p.Limit)
			errs = append(errs, a.Println(model.Printable(line)))
		}
	}
	if len(report.Probes) > 0 {
		errs = append(errs, a.printProbes(report.Probes), a.Println(""))
	}
	for _, table := range report.Tables {
		errs = append(errs, a.printFeatureTable(table), a.Println(""))
	}
	for _, f := range report.Findings {
		errs = append(errs, a.Println(a.describe(f)))
	}
	for _, note := range report.Notes {
		errs = append(errs, a.Println(model.Printable(note.Sentence)))
	}
	errs = append(errs, a.Println(summaryOf(report)))
	return errors.Join(errs...)
}

func summaryOf(report *doctor.Report) string {
	counts := map[survey.Severity]int{}
	for _, f := range report.Findings {
		counts[f.Severity]++
	}
	verdict := "No problems"
	if len(report.Findings) > 0 {
		verdict = command.Count(counts[survey.Error], "error") + " and " + command.Count(counts[survey.Warning], "warning")
	}
	conflists := command.Count(report.Conflists, "conflist")
	running := command.Count(report.Running, "running container")
	return fmt.Sprintf("%s (%s, %s).", verdict, conflists, running)
}

func (a *app) printFeatureTable(table survey.Table) error {
	out := command.NewTable(table.Header...)
	for _, r := range table.Rows {
		c := command.Green
		if r.Failed() {
			c = command.Red
		}
		out.AddColoured(c, r.Cells()...)
	}
	return a.PrintTable(out)
}

func (a *app) printPaths(paths []doctor.PortPath) error {
	colours := map[doctor.Listening]command.Colour{
		doctor.Listens: command.Green, doctor.NotListening: command.Red, doctor.ListenUnknown: command.Yellow,
	}
	table := command.NewTable("HOST PORT", "LEADS TO", "NETWORK", "JOB", "ALLOCATION", "CLIENTS", "LISTENING")
	for _, p := range paths {
		anyone := "anyone"
		if p.Limit != "" {
			anyone = "by policy"
		}
		table.AddColoured(colours[p.Listening],
			fmt.Sprintf("%s/%s", p.Host, p.Protocol), p.To.String(), p.Network, p.Job.ID, cmp.Or(p.ContainerID, "(the host)"),
			cmp.Or(command.CommaList(p.AllowFrom), anyone), string(p.Listening),
		)
	}
	return a.PrintTable(table)
}

func (a *app) printProbes(probes []doctor.Probed) error {
	table := command.NewTable("NETWORK", "JOB", "ALLOCATION", "PATH", "TO", "RESULT")
	for _, p := range probes {
		to := p.Target()
		result := string(p.Result)
		c := command.Plain
		if p.Path == doctor.ToGatewayFullSize && p.Size != 0 {
			to += fmt.Sprintf(" (%d bytes)", p.Size)
		}
		if p.Note != "" {
			result += ": " + p.Note
		}
		if p.Finding != "" {
			result += "; see " + string(p.Finding)
			c = command.Red
		} else if p.Result == trace.Answered {
			c = command.Green
		}
		table.AddColoured(c, p.Network, p.Job.ID, p.ContainerID, string(p.Path), to, result)
	}
	return a.PrintTable(table)
}

// describe leaves long lines whole, so that a fix can be copied.
func (a *app) describe(f survey.Finding) string {
	const mostDetails = 5
	c, where := command.Yellow, ""
	if f.Severity == survey.Error {
		c = command.Red
	}
	switch {
	case f.Line > 0:
		where = fmt.Sprintf(" in %s:%d:%d", f.File, f.Line, f.Column)
	case f.File != "":
		where = " in " + f.File
	case f.Network != "":
		where = " on network " + f.Network
	}
	lines := []string{a.Paint(c, string(f.Severity)) + ": " + string(f.Code) + model.Printable(where), "  " + model.Printable(f.Cause)}
	for _, detail := range f.Details[:min(len(f.Details), mostDetails)] {
		lines = append(lines, "    - "+model.Printable(detail))
	}
	if more := len(f.Details) - mostDetails; more > 0 {
		lines = append(lines, fmt.Sprintf("    - and %d more; --json lists all", more))
	}
	return strings.Join(append(lines, "  fix: "+model.Printable(f.Fix), ""), "\n")
}
