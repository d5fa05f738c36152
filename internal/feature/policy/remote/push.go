package remote

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad"
)

// push is one run of `policy push`.
type push struct {
	commands
	network     string
	yes, dryRun bool

	draft document
	// stored is the variable as it was before the operator saw the preview.
	stored nomad.Variable
	// networks are those that follow the variable on some node.
	networks []string
	report   pushReport
}

// pushReport is what `policy push --json` prints.
type pushReport struct {
	Variable string `json:"variable"`
	Revision string `json:"revision"`
	// Change is nil if no node has told of its jobs.
	Change  *inspect.Change `json:"change"`
	Written bool            `json:"written"`
	// Enforcing counts the nodes that have the revision in force. Pending are those that have answered, and do not.
	Enforcing int           `json:"enforcing"`
	Pending   []pendingNode `json:"pending"`
}

func (c commands) pushCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "push FILE",
		Short: "Bring a policy into force on every node",
		Long: `Validate a policy, show which running jobs would lose or gain what, and ask. Then write it to
the variable that the nodes' "policyVariable" names, unless somebody else has changed that meanwhile,
and wait until every node enforces it. It exits 1 unless all of them say that they do.`,
		Example: "  nomad-bridge policy push --dry-run policy.json\n  nomad-bridge policy push --yes policy.json",
		Args:    cobra.ExactArgs(1),
	}
	p := &push{commands: c, report: pushReport{Pending: []pendingNode{}}}
	flags := cmd.Flags()
	flags.BoolVarP(&p.yes, "yes", "y", false, "do not ask")
	flags.BoolVarP(&p.dryRun, "dry-run", "n", false, "stop after showing what would change")
	flags.StringVar(&p.network, "network", "", "choose the variable of network `NAME`, if there are several")
	flags.StringVar(&p.report.Variable, "variable", "", "write the variable at `PATH`, even if no node follows it yet")

	// Each of the two steps has a timeout of its own, so the operator can take any time between them.
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := c.Run(p.prepare)(cmd, args); err != nil {
			return err
		}
		if p.dryRun {
			return command.WithStatus(p.printReport())
		}
		if err := p.confirm(); err != nil {
			return command.WithStatus(err)
		}
		return c.Run(p.carryOut)(cmd, args)
	}
	return cmd
}

func (p *push) prepare(ctx context.Context, args []string) (err error) {
	if p.JSON && !p.yes && !p.dryRun {
		return command.Usagef("--json: nobody would see the preview before the question; add --yes or --dry-run")
	}
	p.draft, err = readDraft(args[0])
	if err != nil {
		return err
	}
	p.report.Revision = RevisionOf(p.draft.text)
	if err := p.preview(ctx); err != nil {
		return err
	}
	return p.checkSize()
}

// items returns what the variable is to have. Its other items stay.
func (p *push) items() map[string]string {
	items := map[string]string{}
	maps.Copy(items, p.stored.Items)
	items[policyItem] = p.draft.text
	// Nomad skips a write that changes nothing. After a restore, agents take only a variable that is newer than their policy.
	items["pushed"] = time.Now().UTC().Format("2006-01-02T15:04:05.000Z")
	return items
}

func (p *push) checkSize() error {
	if size := nomad.SizeOf(p.items()); size > nomad.MaxSize {
		return command.Usagef("%s is %d bytes too long for a Nomad Variable; remove comments or indentation", p.draft.name, size-nomad.MaxSize)
	}
	return nil
}

func (p *push) confirm() error {
	if p.yes {
		return nil
	}
	p.NameUnanswered()
	fmt.Fprintf(p.Stderr, "Push revision %s to %s? [y/N] ", p.report.Revision, model.Printable(p.report.Variable))
	line, err := bufio.NewReader(p.Stdin).ReadString('\n')
	reply := strings.ToLower(strings.TrimSpace(line))
	switch {
	case reply == "y" || reply == "yes":
		return nil
	case err != nil:
		fmt.Fprintln(p.Stderr)
		return command.Usagef("nothing was pushed, since nobody replied; a script needs --yes")
	}
	return errors.New("nothing was pushed")
}

func (p *push) carryOut(ctx context.Context, _ []string) error {
	client, err := p.Client()
	if err != nil {
		return err
	}
	if p.stored.Index == 0 {
		if err := client.CheckNamespace(ctx); errors.Is(err, nomad.ErrNoNamespace) {
			return err
		}
	}
	err = p.write(ctx, client)
	switch {
	case errors.Is(err, nomad.ErrConflict):
		return fmt.Errorf("nothing was pushed, since somebody has changed %s after the preview; run this again", p.report.Variable)
	case errors.Is(err, nomad.ErrUnreachable):
		return fmt.Errorf("%w; the policy may have been written all the same, which `%s status` shows", err, p.Name)
	case err != nil:
		return err
	}
	p.report.Written = true
	p.Notef("wrote revision %s to %s", p.report.Revision, p.report.Variable)
	err = p.awaitEnforcement(ctx)
	if err == nil && !p.JSON {
		return p.printSuccess()
	}
	return errors.Join(err, p.printReport())
}

// write replaces the variable, if that is still as it was before the preview.
func (p *push) write(ctx context.Context, store nomad.Store) error {
	items := p.items()
	_, err := store.Write(ctx, p.report.Variable, nomad.Variable{Items: items, Index: p.stored.Index})
	if !errors.Is(err, nomad.ErrConflict) {
		return err
	}
	// The rival may be an earlier copy of this write, whose answer was lost.
	now, err := store.Read(ctx, p.report.Variable)
	if err == nil && !maps.Equal(now.Items, items) {
		return nomad.ErrConflict
	}
	return err
}

func (p *push) printReport() error {
	if !p.JSON {
		return nil
	}
	return command.PrintJSON(p.Program, p.report)
}

func (p *push) printSuccess() error {
	nodes := "every node"
	if len(p.Unanswered()) > 0 {
		nodes = "the nodes that have answered"
	}
	return p.Println(fmt.Sprintf("Revision %s is in force on %s: %d, in %s mode.", p.report.Revision, nodes, p.report.Enforcing, p.draft.Mode()))
}
