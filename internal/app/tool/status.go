package tool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

func statusCommand(p *toolcommand.Program) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show each node's release, agent, policy revision and doctor's findings",
		Long: `Show each node's release, the health of its agent, the revision of the policy in force, and
what doctor finds there. In a large cluster, nodes that are alike share a row.

It exits 1 if a node does not answer, its agent is unhealthy, doctor finds an error there, or its
policy is not the one in its variable. A warning is no problem.`,
		Example: "  nomad-bridge status\n  nomad-bridge status --json",
		Args:    cobra.NoArgs,
	}
	cmd.RunE = p.Run(func(ctx context.Context, _ []string) error {
		nodes, err := askStatus(ctx, p)
		if err != nil && !errors.Is(err, toolcommand.ErrNoAnswer) {
			return err
		}
		err = errors.Join(err, printStatus(p, nodes))
		if err == nil && slices.ContainsFunc(nodes, nodeStatus.hasProblem) {
			return command.ProblemsShown()
		}
		return err
	})
	return cmd
}

// nodeStatus is one node's answer.
type nodeStatus struct {
	Name    string `json:"name"`
	Client  string `json:"client,omitempty"`
	Release string `json:"release"`
	// Faults are the reasons for which the agent is unhealthy.
	Faults     []string              `json:"agentFaults"`
	Containers int                   `json:"containers"`
	Policies   []toolcommand.Input   `json:"policies"`
	Findings   []toolcommand.Finding `json:"findings"`
}

func (n nodeStatus) hasProblem() bool {
	return len(n.Faults) > 0 || slices.ContainsFunc(n.Findings, toolcommand.Finding.IsError)
}

func askStatus(ctx context.Context, p *toolcommand.Program) (nodes []nodeStatus, err error) {
	err = toolcommand.Ask(ctx, p, toolcommand.StatusQuestion, func(n inquiry.Node, s toolcommand.Status) {
		nodes = append(nodes, nodeStatus{
			Name: n.Name, Client: n.Client, Release: n.Release, Containers: s.Containers,
			Faults: command.ListOf(s.Faults), Policies: command.ListOf(s.Inputs), Findings: command.ListOf(s.Findings),
		})
	})
	if err != nil {
		return nil, err
	}
	slices.SortFunc(nodes, func(a, b nodeStatus) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Client, b.Client)) })
	return nodes, findOutdated(ctx, p, nodes)
}

// findOutdated gives a finding to each node whose policy is not the one in its variable.
func findOutdated(ctx context.Context, p *toolcommand.Program, nodes []nodeStatus) error {
	wanted := map[string]string{}
	for i, n := range nodes {
		for _, policy := range n.Policies {
			if policy.Variable == "" {
				continue
			}
			revision, known := wanted[policy.Variable]
			if !known {
				var err error
				revision, err = revisionIn(ctx, p, policy.Variable)
				if err != nil {
					return err
				}
				wanted[policy.Variable] = revision
			}
			if revision == "" || revision != policy.Revision {
				nodes[i].Findings = slices.Insert(nodes[i].Findings, 0, outdated(policy, revision))
			}
		}
	}
	return nil
}

func revisionIn(ctx context.Context, p *toolcommand.Program, variable string) (string, error) {
	client, err := p.Client()
	keepers := toolcommand.Implementing[toolcommand.InputKeeper](p)
	if err != nil || len(keepers) == 0 {
		return "", err
	}
	return keepers[0].RevisionIn(ctx, client, variable)
}

func outdated(policy toolcommand.Input, wanted string) toolcommand.Finding {
	return toolcommand.Finding{
		Severity: "error", Code: "policy-outdated", Network: policy.Network,
		Cause: fmt.Sprintf("the revision in force is %s, and that in variable %s is %s",
			cmp.Or(policy.Revision, "none"), policy.Variable, cmp.Or(wanted, "none")),
		Fix: name + " policy push FILE",
	}
}
