package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/admin"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
)

func (a *app) policyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "policy",
		Short:   "Check, apply and explain the network policy between jobs",
		Example: "  nomad-bridge-cni policy explain prod/api prod/db 5432/tcp",
		Args:    cobra.NoArgs,
		RunE: a.runE(func(context.Context, []string) error {
			return usagef("policy: name a command: check, apply, explain, graph or drops")
		}),
	}
	cmd.AddCommand(a.policyCheckCommand(), a.policyApplyCommand(), a.policyExplainCommand(), a.policyGraphCommand(), a.policyDropsCommand())
	return cmd
}

// onPolicies is onHost for a command with arguments, whose errors may be the operator's.
func (a *app) onPolicies(body func(context.Context, *reconcile.Host, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		return a.onHost(func(ctx context.Context, h *reconcile.Host) error {
			err := body(ctx, h, args)
			if _, input := errors.AsType[admin.InputError](err); input {
				return exitError{statusUsage, err}
			}
			return err
		})(cmd, args)
	}
}

// viewFlags adds the flags that choose a domain and a draft.
func viewFlags(cmd *cobra.Command) (network, draft *string) {
	return cmd.Flags().String("network", "", "choose the policy of network `NAME`, if the host has several"),
		cmd.Flags().StringP("file", "f", "", "try the policy in `FILE`, in place of the one in force")
}

func (a *app) policyCheckCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "check FILE",
		Short: "Validate a policy file",
		Long: `Validate a policy file, and exit 2 if it is faulty. For root, also warn of each selector
that matches nothing running on this node, or on the other nodes of a cluster network.`,
		Example: "  nomad-bridge-cni policy check /etc/nomad-bridge-cni/policy.json",
		Args:    cobra.ExactArgs(1),
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if os.Geteuid() != 0 {
			return a.runE(func(context.Context, []string) error { return a.checkPolicy(args[0], nil) })(cmd, args)
		}
		return a.onHost(func(_ context.Context, h *reconcile.Host) error { return a.checkPolicy(args[0], h) })(cmd, args)
	}
	return cmd
}

// checkPolicy compares the selectors with the running containers unless h is nil.
func (a *app) checkPolicy(file string, h *reconcile.Host) error {
	data, err := files.ReadRegular(file, spec.MaxSize)
	if err != nil {
		return exitError{statusUsage, err}
	}
	text, faults, warnings := string(data), []*spec.Error{}, []*spec.Error{}
	p, err := spec.Parse(text)
	if fault, faulty := errors.AsType[*spec.Error](err); faulty {
		faults = append(faults, fault)
	} else if warnings = append(warnings, p.Warnings(text)...); h != nil {
		contents, err := h.Contents()
		if err != nil {
			return err
		}
		var running []model.Job
		for _, rec := range contents.In(model.Attached) {
			running = append(running, rec.Job)
		}
		where := "on this node"
		for _, peer := range h.WithRemote(contents.Snapshot).Remote.Containers {
			where = "in the cluster"
			for _, c := range peer.Containers {
				running = append(running, c.Job)
			}
		}
		warnings = append(warnings, p.Unmatched(text, running, where)...)
	}
	located := func(e *spec.Error, kind string) string {
		return model.Printable(fmt.Sprintf("%s:%d:%d: %s%s", file, e.Line, e.Column, kind, e.Message))
	}
	switch {
	case a.json:
		err = printJSON(a, struct {
			File     string        `json:"file"`
			Errors   []*spec.Error `json:"errors"`
			Warnings []*spec.Error `json:"warnings"`
		}{file, faults, warnings})
	case p != nil:
		var lines []string
		for _, warning := range warnings {
			lines = append(lines, located(warning, "warning: "))
		}
		err = a.println(strings.Join(append(lines, fmt.Sprintf("%s is valid: %s, in %s mode.", model.Printable(file), count(len(p.Rules), "rule"), p.Mode())), "\n"))
	}
	if p == nil {
		return usagef("%s", located(faults[0], ""))
	}
	return err
}

func (a *app) policyApplyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "apply",
		Short: "Bring the policy files into force for running containers",
		Long: `Read the policy file that each network's conflist, or drop-in.json, names, and change
the rules in one transaction. Connections that are now forbidden end, and the others
lose nothing. If a file is faulty, nothing changes.`,
		Example: `  nomad-bridge-cni policy apply --dry-run --file draft.json
  nomad-bridge-cni policy apply`,
		Args: cobra.NoArgs,
	}
	dryRun := cmd.Flags().BoolP("dry-run", "n", false, "say which running jobs would lose or gain what, and change nothing")
	network, draft := viewFlags(cmd)
	cmd.RunE = a.onPolicies(func(ctx context.Context, h *reconcile.Host, _ []string) error {
		switch {
		case *draft != "" && *dryRun:
			v, err := admin.Open(h, *network, *draft)
			if err != nil {
				return err
			}
			return a.printChange(admin.PreviewDraft(v))
		case *draft != "" || *network != "":
			return usagef(`--file and --network are for trying a draft with --dry-run; to apply one, copy it over the file that "policyFile" names`)
		}
		files, err := a.conflists()
		if err != nil {
			return err
		}
		if *dryRun {
			change, err := admin.Preview(ctx, h, files)
			if err != nil {
				return err
			}
			return a.printChange(change)
		}
		applied, err := admin.Apply(ctx, h, files)
		if err != nil {
			return err
		}
		return a.printApplied(applied)
	})
	return cmd
}

func (a *app) printApplied(applied []admin.Applied) error {
	if a.json {
		return printJSON(a, map[string][]admin.Applied{"policies": listOf(applied)})
	}
	if len(applied) == 0 {
		return a.println(`No network names a "policyFile", so no policy is in force.`)
	}
	rows := make([]row, len(applied))
	for i, p := range applied {
		rows[i].cells = []string{p.File, commaList(p.Networks), strconv.Itoa(p.Rules), strconv.Itoa(p.Containers), p.Mode}
	}
	return a.printTable([]string{"IN FORCE", "NETWORKS", "RULES", "CONTAINERS", "MODE"}, rows)
}

func (a *app) printChange(change admin.Change) error {
	if a.json {
		return printJSON(a, struct {
			Lost    []spec.Path `json:"lost"`
			Gained  []spec.Path `json:"gained"`
			Audited bool        `json:"audit"`
		}{listOf(change.Lost), listOf(change.Gained), change.Audited})
	}
	var rows []row
	for _, p := range change.Lost {
		rows = append(rows, row{[]string{"loses", p.From, p.To, p.Ports.String()}, red})
	}
	for _, p := range change.Gained {
		rows = append(rows, row{[]string{"gains", p.From, p.To, p.Ports.String()}, green})
	}
	if len(rows) == 0 {
		return a.println("No running job would lose or gain anything.")
	}
	if change.Audited {
		a.notef("the policy is in audit mode, so this is what would be counted; nothing is dropped")
	}
	return a.printTable([]string{"CHANGE", "FROM", "TO", "PORTS"}, rows)
}

func (a *app) policyExplainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain FROM TO PORT",
		Short: "Say whether a connection is allowed, and by which rule",
		Long: `Say whether the policy in force and the network's own settings allow a connection, and by
which rule. FROM and TO are each NAMESPACE/JOB, NAMESPACE/JOB/GROUP, an address, an
allocation's ID, or host. A mapped port of the host is followed to its container, and a
container is tried both directly and through the ports that are mapped to it.
PORT is like 5432/tcp, 53 or icmp.`,
		Example: `  nomad-bridge-cni policy explain prod/api prod/db 5432/tcp
  nomad-bridge-cni policy explain 192.0.2.7 host 8080`,
		Args: cobra.ExactArgs(3),
	}
	network, draft := viewFlags(cmd)
	cmd.RunE = a.onPolicies(func(_ context.Context, h *reconcile.Host, args []string) error {
		v, err := admin.Open(h, *network, *draft)
		if err != nil {
			return err
		}
		answers, err := v.Explain(args[0], args[1], args[2])
		if err != nil {
			return err
		}
		if a.json {
			return printJSON(a, struct {
				File    string         `json:"file"`
				Mode    string         `json:"mode"`
				Answers []admin.Answer `json:"answers"`
			}{v.File, v.Mode(), answers})
		}
		var lines []string
		for _, answer := range answers {
			verdict := a.paint(green, "allowed")
			if !answer.Allowed {
				verdict = a.paint(red, "denied")
			}
			lines = append(lines, verdict+model.Printable(fmt.Sprintf(": %s to %s, %s", answer.From, answer.To, answer.Port)),
				model.Printable("  egress:  "+answer.Egress), model.Printable("  ingress: "+answer.Ingress))
			if answer.Path != "" {
				lines = append(lines, model.Printable("  path:    "+answer.Path))
			}
		}
		if v.Audit {
			lines = append(lines, "The policy is in audit mode, so what it denies is counted, and passes.")
		}
		return a.println(strings.Join(lines, "\n"))
	})
	return cmd
}

func (a *app) policyGraphCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "graph",
		Short: "Print who may reach whom, as Mermaid or DOT",
		Long: `Print which running task groups may connect to each other, to the host and to the
outside. The host may always connect in, which is left out.`,
		Example: "  nomad-bridge-cni policy graph --format dot | dot -Tsvg >policy.svg",
		Args:    cobra.NoArgs,
	}
	format := cmd.Flags().String("format", "mermaid", "`mermaid` or dot")
	network, draft := viewFlags(cmd)
	cmd.RunE = a.onPolicies(func(_ context.Context, h *reconcile.Host, _ []string) error {
		draw := map[string]func(admin.Graph) string{"mermaid": admin.Graph.Mermaid, "dot": admin.Graph.DOT}[strings.ToLower(*format)]
		if draw == nil {
			return usagef("--format: %q is unknown; use mermaid or dot", *format)
		}
		v, err := admin.Open(h, *network, *draft)
		if err != nil {
			return err
		}
		graph := v.Graph()
		if a.json {
			return printJSON(a, struct {
				Nodes []string    `json:"nodes"`
				Paths []spec.Path `json:"paths"`
			}{listOf(graph.Nodes), listOf(graph.Paths)})
		}
		return a.println(draw(graph))
	})
	return cmd
}

func (a *app) policyDropsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "drops",
		Short:   "List the flows denied in the last hour, or those that audit mode would drop",
		Example: "  nomad-bridge-cni policy drops",
		Args:    cobra.NoArgs,
	}
	cmd.RunE = a.onHost(func(ctx context.Context, h *reconcile.Host) error {
		drops, err := admin.Drops(ctx, h)
		switch {
		case err != nil:
			return err
		case a.json:
			return printJSON(a, map[string][]admin.Drop{"drops": listOf(drops)})
		case len(drops) == 0:
			return a.println("No policy has denied anything in the last hour.")
		}
		name := func(who, addr string) string {
			if who == addr {
				return addr
			}
			return cmp.Or(who, "a stopped container") + " at " + addr
		}
		rows := make([]row, len(drops))
		for i, d := range drops {
			rows[i].cells = []string{
				name(d.From, d.FromAddr.String()), name(d.To, d.ToAddr.String()), d.Port,
				strconv.FormatUint(d.Packets, 10), strconv.Itoa(d.Seconds) + "s ago", d.Mode, d.Reason,
			}
		}
		return a.printTable([]string{"FROM", "TO", "PORT", "PACKETS", "LAST", "MODE", "DENIED BECAUSE"}, rows)
	})
	return cmd
}
