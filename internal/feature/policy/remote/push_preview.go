package remote

import (
	"context"
	"errors"
	"slices"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/model"
)

// preview finds the variable, and shows what the draft would change.
func (p *push) preview(ctx context.Context) error {
	// Only the nodes of cluster networks can follow a variable.
	if err := p.ExpectMembers(ctx); err != nil {
		return err
	}
	s, err := p.takeSurvey(ctx)
	isFirst := errors.Is(err, toolcommand.ErrNoAnswer) && p.report.Variable != ""
	if err != nil && !isFirst {
		return err
	}
	if err := p.readVariable(ctx, s); err != nil {
		return err
	}
	if len(s) == 0 {
		const unknown = "no node has told of a network, so it is not known who would lose or gain what"
		if p.dryRun {
			return errors.New(unknown)
		}
		p.Notef("warning: %s", unknown)
		return nil
	}

	p.networks = s.under(origin{variable: p.report.Variable})
	networks := p.networks
	if len(networks) == 0 {
		networks, err = s.named(p.network)
		if err != nil {
			return err
		}
		p.Notef("warning: no node follows %s; this is what would change if %s did", p.report.Variable, command.CommaList(networks))
	}
	current, err := p.policyOf(ctx, s, networks)
	if err != nil {
		return err
	}
	v := inspect.View{Evaluator: p.draft.in(s.realm(networks), inspect.HostFacts{}), InForce: current.Policy}
	v.Seen, err = p.flowsOn(ctx, networks)
	if err != nil {
		return err
	}
	change := v.Change()
	p.report.Change = &change
	if p.JSON {
		return nil
	}
	return p.inspector().PrintChange(change)
}

func (p *push) readVariable(ctx context.Context, s survey) error {
	client, err := p.Client()
	if err == nil && p.report.Variable == "" {
		p.report.Variable, err = s.onlyVariable(p.network)
	}
	if err == nil {
		p.stored, err = client.Read(ctx, p.report.Variable)
	}
	return err
}

// onlyVariable returns the one that the nodes of a network follow, or those of all networks if that is empty.
func (s survey) onlyVariable(network string) (string, error) {
	networks, err := s.named(network)
	if err != nil {
		return "", err
	}
	var variables []string
	for policy := range s.nodesOf(networks) {
		if policy.variable != "" {
			variables = model.Union(variables, policy.variable)
		}
	}
	slices.Sort(variables)
	switch len(variables) {
	case 0:
		return "", errors.New(`no node takes its policy from a variable; set "policyVariable" in the cluster network's conflist, or give --variable`)
	case 1:
		return variables[0], nil
	}
	return "", command.Usagef("the nodes follow the variables %s; choose one with --network or --variable", command.CommaList(variables))
}
