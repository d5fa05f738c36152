package registry

import (
	"context"
	"fmt"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/topology"
)

// ReleasableClaims returns the claims of the node that an operator has named, or none if there is no such node.
// It fails if the name stands for several nodes, or the node's agent answers a roll call.
func (d *Directory) ReleasableClaims(ctx context.Context, name string) ([]topology.Node, error) {
	claims := slices.DeleteFunc(d.Nodes(), func(n topology.Node) bool { return !n.IsNamed(name) })
	if len(claims) == 0 {
		return nil, nil
	}
	if slices.ContainsFunc(claims, func(n topology.Node) bool { return n.ID != claims[0].ID }) {
		return nil, fmt.Errorf("%d nodes are named %q; give the subnet that `nodes` shows instead", len(claims), name)
	}
	silent, err := d.Call(ctx, claims)
	if err != nil {
		return nil, err
	}
	if len(silent) < len(claims) {
		const fix = "drain the node and stop the agent first"
		return nil, fmt.Errorf("the agent of node %q answers, and would claim its subnet again; %s", claims[0].Name, fix)
	}
	return claims, nil
}
