package inspect

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/traffic"
	"nomad-bridge-cni/internal/model"
)

func (c Commands) suggestCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "suggest [NAMESPACE]",
		Short: "Print a policy that allows just the flows that were seen",
		Long: `Print a policy that allows the connections which ` + "`flows`" + ` lists, and closes all else.
With NAMESPACE, limit only its jobs, and keep the rules in force for the others.`,
		Example: fmt.Sprintf("  %[1]s policy suggest >draft.json\n  %[1]s policy suggest prod --since 168h", c.Name),
		Args:    cobra.MaximumNArgs(1),
	}
	choice := addFlowFlags(cmd)
	audit := cmd.Flags().Bool("audit", false, "put the new rules in audit mode, so that they only count what they would deny")
	cmd.RunE = c.Run(func(ctx context.Context, args []string) error {
		seen, err := c.chosenFlows(ctx, choice, args)
		if err != nil {
			return err
		}
		v, err := c.Source.View(ctx, ViewFlags{Network: choice.network})
		if err != nil {
			return err
		}
		request := traffic.Request{
			Flows: seen.Flows, Namespace: choice.namespace, Audit: *audit,
			Running: v.Running(), InForce: v.InForce, Text: v.Text,
		}
		if err := checkNamespace(request); err != nil {
			return err
		}
		return c.printSuggestion(traffic.Suggest(request), seen)
	})
	return cmd
}

// checkNamespace refuses one that is likely to be misspelt, and one that is a pattern.
func checkNamespace(r traffic.Request) error {
	runs := slices.ContainsFunc(r.Running, func(job model.Job) bool { return job.Namespace == r.Namespace })
	if r.Namespace == "" || (spec.IsPlainName(r.Namespace) && (runs || len(r.Flows) > 0)) {
		return nil
	}
	return command.Usagef("no job of the namespace %.60q runs under the policy, or has been seen; give one's whole name", r.Namespace)
}

func (c Commands) printSuggestion(s traffic.Suggestion, seen traffic.Record) error {
	// Only its size can make a suggestion invalid.
	if _, err := spec.Parse(s.Text); err != nil {
		message := err.Error()
		if fault, located := errors.AsType[*spec.Error](err); located {
			message, _, _ = strings.Cut(fault.Message, ";")
		}
		return fmt.Errorf("the flows are too many for one policy: %s; give a namespace, or --since", message)
	}
	if c.JSON {
		return command.PrintJSON(c, struct {
			Policy     string    `json:"policy"`
			Closed     []string  `json:"leftClosed"`
			Began      time.Time `json:"countedSince,omitzero"`
			Overflowed time.Time `json:"overflowedAt,omitzero"`
		}{s.Text + "\n", command.ListOf(s.Closed), seen.Began, seen.Overflowed})
	}
	c.warnOfOverflow(seen.Overflowed)
	if !seen.Began.IsZero() && time.Since(seen.Began) < 24*time.Hour {
		c.Notef("warning: the counting began only %s, so what a job does once a day may be missing", ago(seen.Began))
	}
	for _, flow := range s.Closed {
		c.Notef("warning: left closed: %s", flow)
	}
	return c.Println(s.Text)
}
