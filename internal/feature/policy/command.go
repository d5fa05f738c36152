package policy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
)

var _ command.PluginCommander = Feature{}

// commands is one run of `policy`.
type commands struct{ *command.Program }

// PluginCommands brings `policy`.
func (Feature) PluginCommands(p *command.Program) []*cobra.Command {
	c := commands{p}
	cmd := &cobra.Command{
		Use:     "policy",
		Short:   "Check, apply and explain the network policy between jobs",
		Example: "  nomad-bridge-cni policy explain prod/api prod/db 5432/tcp",
		Args:    cobra.NoArgs,
		RunE:    c.Refuse("policy: name a command: check, apply, explain, graph or drops"),
	}
	cmd.AddCommand(c.checkCommand(), c.applyCommand(), c.explainCommand(), c.graphCommand(), c.dropsCommand())
	return []*cobra.Command{cmd}
}

// onPolicies is OnHost for a command with arguments, whose errors may be the operator's.
func (c commands) onPolicies(body func(context.Context, *reconcile.Host, []string) error) command.RunE {
	return func(cmd *cobra.Command, args []string) error {
		return c.OnHost(func(ctx context.Context, h *reconcile.Host) error {
			err := body(ctx, h, args)
			if _, input := errors.AsType[InputError](err); input {
				return command.Usage(err)
			}
			return err
		})(cmd, args)
	}
}

// viewFlags adds the flags that choose a domain and a draft.
func viewFlags(cmd *cobra.Command) (network, draft *string) {
	network = cmd.Flags().String("network", "", "choose the policy of network `NAME`, if the host has several")
	draft = cmd.Flags().StringP("file", "f", "", "try the policy in `FILE`, in place of the one in force")
	return network, draft
}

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
		if os.Geteuid() != 0 {
			return c.Run(func(context.Context, []string) error { return c.checkPolicy(args[0], nil) })(cmd, args)
		}
		return c.OnHost(func(_ context.Context, h *reconcile.Host) error { return c.checkPolicy(args[0], h) })(cmd, args)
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

// checkPolicy compares the selectors with the running containers unless h is nil.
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
			_ = command.PrintJSON(c.Program, report) // the file's fault matters more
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
	if c.JSON {
		return command.PrintJSON(c.Program, report)
	}
	var lines []string
	for _, warning := range report.Warnings {
		lines = append(lines, report.located(warning, "warning: "))
	}
	lines = append(lines, fmt.Sprintf("%s is valid: %s, in %s mode.", model.Printable(file), command.Count(len(p.Rules), "rule"), p.Mode()))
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

func (c commands) applyCommand() *cobra.Command {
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
	cmd.RunE = c.onPolicies(func(ctx context.Context, h *reconcile.Host, _ []string) error {
		switch {
		case *draft != "" && *dryRun:
			v, err := Open(h, *network, *draft)
			if err != nil {
				return err
			}
			return c.printChange(PreviewDraft(v))
		case *draft != "" || *network != "":
			return command.Usagef(`--file and --network are for trying a draft with --dry-run; ` +
				`to apply one, copy it over the file that "policyFile" names`)
		}
		files, err := c.Conflists()
		if err != nil {
			return err
		}
		configured := c.Where.Configuration(files)
		if *dryRun {
			change, err := Preview(ctx, h, configured)
			if err != nil {
				return err
			}
			return c.printChange(change)
		}
		applied, err := Apply(ctx, h, configured)
		if err != nil {
			return err
		}
		return c.printApplied(applied)
	})
	return cmd
}

func (c commands) printApplied(applied []Applied) error {
	if c.JSON {
		return command.PrintJSON(c.Program, map[string][]Applied{"policies": command.ListOf(applied)})
	}
	if len(applied) == 0 {
		return c.Println(`No network names a "policyFile", so no policy is in force.`)
	}
	table := command.NewTable("IN FORCE", "NETWORKS", "RULES", "CONTAINERS", "MODE")
	for _, p := range applied {
		table.Add(p.File, command.CommaList(p.Networks), strconv.Itoa(p.Rules), strconv.Itoa(p.Containers), p.Mode)
	}
	return c.PrintTable(table)
}

func (c commands) printChange(change Change) error {
	if c.JSON {
		return command.PrintJSON(c.Program, struct {
			Lost    []spec.Path `json:"lost"`
			Gained  []spec.Path `json:"gained"`
			Audited bool        `json:"audit"`
		}{command.ListOf(change.Lost), command.ListOf(change.Gained), change.Audited})
	}
	table := command.NewTable("CHANGE", "FROM", "TO", "PORTS")
	for _, p := range change.Lost {
		table.AddColoured(command.Red, "loses", p.From, p.To, p.Ports.String())
	}
	for _, p := range change.Gained {
		table.AddColoured(command.Green, "gains", p.From, p.To, p.Ports.String())
	}
	if table.Len() == 0 {
		return c.Println("No running job would lose or gain anything.")
	}
	if change.Audited {
		c.Notef("the policy is in audit mode, so this is what would be counted; nothing is dropped")
	}
	return c.PrintTable(table)
}

func (c commands) explainCommand() *cobra.Command {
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
	cmd.RunE = c.onPolicies(func(_ context.Context, h *reconcile.Host, args []string) error {
		v, err := Open(h, *network, *draft)
		if err != nil {
			return err
		}
		answers, err := v.Explain(args[0], args[1], args[2])
		if err != nil {
			return err
		}
		return c.printAnswers(v, answers)
	})
	return cmd
}

func (c commands) printAnswers(v View, answers []Answer) error {
	if c.JSON {
		return command.PrintJSON(c.Program, struct {
			File    string   `json:"file"`
			Mode    string   `json:"mode"`
			Answers []Answer `json:"answers"`
		}{v.File, v.Mode(), answers})
	}
	var lines []string
	for _, answer := range answers {
		verdict := c.Paint(command.Green, "allowed")
		if !answer.Allowed {
			verdict = c.Paint(command.Red, "denied")
		}
		lines = append(lines,
			verdict+model.Printable(fmt.Sprintf(": %s to %s, %s", answer.From, answer.To, answer.Port)),
			model.Printable("  egress:  "+answer.Egress),
			model.Printable("  ingress: "+answer.Ingress))
		if answer.Path != "" {
			lines = append(lines, model.Printable("  path:    "+answer.Path))
		}
	}
	if v.Audit {
		lines = append(lines, "The policy is in audit mode, so what it denies is counted, and passes.")
	}
	return c.Println(lines...)
}

func (c commands) graphCommand() *cobra.Command {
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
	cmd.RunE = c.onPolicies(func(_ context.Context, h *reconcile.Host, _ []string) error {
		formats := map[string]func(Graph) string{"mermaid": Graph.Mermaid, "dot": Graph.DOT}
		draw := formats[strings.ToLower(*format)]
		if draw == nil {
			return command.Usagef("--format: %q is unknown; use mermaid or dot", *format)
		}
		v, err := Open(h, *network, *draft)
		if err != nil {
			return err
		}
		graph := v.Graph()
		if c.JSON {
			return command.PrintJSON(c.Program, struct {
				Nodes []string    `json:"nodes"`
				Paths []spec.Path `json:"paths"`
			}{command.ListOf(graph.Nodes), command.ListOf(graph.Paths)})
		}
		return c.Println(draw(graph))
	})
	return cmd
}

func (c commands) dropsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "drops",
		Short:   "List the flows denied in the last hour, or those that audit mode would drop",
		Example: "  nomad-bridge-cni policy drops",
		Args:    cobra.NoArgs,
	}
	cmd.RunE = c.OnHost(func(ctx context.Context, h *reconcile.Host) error {
		drops, err := Drops(ctx, h)
		switch {
		case err != nil:
			return err
		case c.JSON:
			return command.PrintJSON(c.Program, map[string][]Drop{"drops": command.ListOf(drops)})
		case len(drops) == 0:
			return c.Println("No policy has denied anything in the last hour.")
		}
		name := func(who, addr string) string {
			if who == addr {
				return addr
			}
			return cmp.Or(who, "a stopped container") + " at " + addr
		}
		table := command.NewTable("FROM", "TO", "PORT", "PACKETS", "LAST", "MODE", "DENIED BECAUSE")
		for _, d := range drops {
			table.Add(name(d.From, d.FromAddr.String()), name(d.To, d.ToAddr.String()), d.Port,
				strconv.FormatUint(d.Packets, 10), strconv.Itoa(d.Seconds)+"s ago", d.Mode, d.Reason)
		}
		return c.PrintTable(table)
	})
	return cmd
}
