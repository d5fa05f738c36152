package remote

import (
	"context"

	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// DropsQuestion asks what a node's policies have denied of late.
var DropsQuestion = inquiry.Question[inspect.Drops]{Topic: "policy-drops"}

// Drops implements inspect.Source.
func (c commands) Drops(ctx context.Context) (inspect.Drops, error) {
	all := inspect.Drops{Warnings: []inspect.Warning{}}
	err := toolcommand.Ask(ctx, c.Program, DropsQuestion, func(node inquiry.Node, drops inspect.Drops) {
		all.InForce = all.InForce || drops.InForce
		for _, d := range drops.Flows {
			d.Node = node.Name
			all.Flows = append(all.Flows, d)
		}
	})
	inspect.SortDrops(all.Flows)
	return all, err
}
