// Package remote is the cluster networks' part of nomad-bridge: `nodes`, `release`, and the list of the nodes that
// should answer a question. It has no conflist, so it finds the networks by their variables. It builds on every system.
package remote

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/toolcommand"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/inquiry"
)

// Feature is cluster networks, as nomad-bridge lists them.
type Feature struct{}

var _ toolcommand.RecordKeeper = Feature{}

// ToolCommands implements toolcommand.Commander.
func (Feature) ToolCommands(p *toolcommand.Program) []*cobra.Command {
	c := &commands{Program: p}
	return []*cobra.Command{c.nodesCommand(), c.releaseCommand()}
}

// Records implements toolcommand.RecordKeeper.
func (Feature) Records(ctx context.Context, store nomad.Store) (paths []string, err error) {
	networks, err := registry.ListNetworks(ctx, store, "")
	for _, n := range networks {
		paths = append(paths, n.Records...)
	}
	return paths, err
}

// Identify implements toolcommand.RecordKeeper.
func (Feature) Identify(ctx context.Context, store nomad.Store, record string) (*inquiry.Expected, error) {
	n, err := registry.HolderAt(ctx, store, record)
	if n == nil {
		return nil, err
	}
	expected := &inquiry.Expected{Name: n.Name, Client: n.Client}
	if n.IsRelease110() {
		expected.Mute = "no answer: release 1.1.0 cannot give one; upgrade it"
	}
	return expected, nil
}

// commands is one run of `nodes` or `release`.
type commands struct {
	*toolcommand.Program
	// network is empty for all cluster networks.
	network string
}

func (c *commands) addNetworkFlag(cmd *cobra.Command) {
	cmd.Flags().StringVar(&c.network, "network", "", "only the cluster network of this `NAME`")
}

// directories reads the nodes of every chosen network. It fails if there is none.
func (c *commands) directories(ctx context.Context) (all []*registry.Directory, err error) {
	client, err := c.Client()
	if err != nil {
		return nil, err
	}
	networks, err := registry.ListNetworks(ctx, client, c.network)
	if err != nil {
		return nil, err
	}
	if len(networks) == 0 {
		return nil, errors.New("found no cluster network; check --network, that NOMAD_NAMESPACE is the namespace of its variables, " +
			"and that NOMAD_TOKEN may read " + registry.Root + "*")
	}
	for _, n := range networks {
		d, err := openDirectory(ctx, client, n)
		if err != nil {
			return nil, fmt.Errorf("network %s: %w", n.Name, err)
		}
		all = append(all, d)
	}
	return all, nil
}

func openDirectory(ctx context.Context, client *nomad.Client, n registry.Listed) (*registry.Directory, error) {
	r := registry.Registry{
		Store: client, Network: n.Name, Dir: n.Dir, Readers: 16,
		Rand: rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64())), //nolint:gosec // this only parts rivals
	}
	agreed, err := r.Agreed(ctx)
	if err != nil {
		return nil, err
	}
	if agreed == nil {
		return nil, errors.New("its settings are missing; reload the agent of one of its nodes, which writes them anew")
	}
	r.Cluster = agreed.Cluster
	d := registry.Open(r, nil)
	return d, d.Refresh(ctx)
}
