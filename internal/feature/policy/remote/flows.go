package remote

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/feature/policy/traffic"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// FlowsQuestion asks who has connected to whom on a node.
var FlowsQuestion = inquiry.Question[traffic.Record]{Topic: "flows"}

// Flows implements inspect.Source.
func (c commands) Flows(ctx context.Context, network string) (traffic.Record, error) {
	var networks []string
	if network != "" {
		s, err := c.takeSurvey(ctx)
		if err != nil {
			return traffic.Record{}, err
		}
		networks, err = s.realmNetworks(network)
		if err != nil {
			return traffic.Record{}, err
		}
	}
	seen, err := c.flowsOn(ctx, networks)
	if err == nil && seen.Began.IsZero() {
		err = command.Usagef(`no policy is in force on any node that has answered, so no flows are counted; ` +
			`push a file that has {"version": 1}, which allows everything`)
	}
	return seen, err
}

// flowsOn adds up the nodes' flows on some networks, or on all if that is nil.
func (c commands) flowsOn(ctx context.Context, networks []string) (traffic.Record, error) {
	var tally traffic.Tally
	err := toolcommand.Ask(ctx, c.Program, FlowsQuestion, func(_ inquiry.Node, seen traffic.Record) {
		tally.AddRecord(seen.Where(func(f traffic.Flow) bool { return networks == nil || slices.Contains(networks, f.Network) }))
	})
	return tally.ClusterRecord(), err
}
