package inspect

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/textfile"
	"nomad-bridge-cni/internal/model"
)

func (c Commands) checkCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check FILE",
		Short: "Validate a policy file",
		Long: `Validate a policy file, and exit 2 if it is faulty. Also warn of each selector that matches
nothing that runs. On a node, only root can see that.`,
		Example: "  " + c.Name + " policy check policy.json",
		Args:    cobra.ExactArgs(1),
	}
	cmd.RunE = c.Run(func(ctx context.Context, args []string) error { return c.checkPolicy(ctx, args[0]) })
	return cmd
}

// checkReport is what `policy check` has found. A file has one error at most.
type checkReport struct {
	File     string        `json:"file"`
	Errors   []*spec.Error `json:"errors"`
	Warnings []*spec.Error `json:"warnings"`
}

// checkPolicy validates a file. It also compares the selectors with the running containers, if those can be seen.
func (c Commands) checkPolicy(ctx context.Context, file string) error {
	data, err := textfile.ReadRegular(file, spec.MaxSize)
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
		return Faulty(file, fault)
	}

	warnings := p.Warnings(text)
	realm, err := c.Source.RealmFor(ctx, file)
	if err != nil {
		return err
	}
	if realm != nil {
		realm.Text = text
		warnings = WarningsOf(p.In(*realm, nil))
	}
	report.Warnings = command.ListOf(warnings)
	return c.printValid(report, p)
}

// Faulty returns the error with which a command refuses a file.
func Faulty(file string, fault *spec.Error) error {
	return command.Usagef("%s", located(file, fault, ""))
}

func (c Commands) printValid(report checkReport, p *spec.Policy) error {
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
