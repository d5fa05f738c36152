package member

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/hostcommand"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// AgentCommands brings `nodes` and `release`.
func (Feature) AgentCommands(p *hostcommand.Program) []*cobra.Command {
	c := &commands{Program: p}
	return []*cobra.Command{c.nodesCommand(), c.releaseCommand()}
}

// commands is one run of `nodes` or `release`.
type commands struct {
	*hostcommand.Program
	// network is empty for all cluster networks.
	network string
}

func (c *commands) addNetworkFlags(cmd *cobra.Command) {
	c.Named.AddNomadConfig(cmd.Flags())
	c.Named.AddConfigDir(cmd.Flags())
	cmd.Flags().StringVar(&c.network, "network", "", "only the cluster network of this `NAME`")
}

// locate reads Nomad's configuration, and warns of its faults. Only a wrong flag is an error.
func (c *commands) locate() error {
	if err := c.Locate(); err != nil {
		return err
	}
	c.WarnOfNomadFaults()
	return nil
}

// each runs f on every chosen network, and goes on past errors.
func (c *commands) each(ctx context.Context, f func(context.Context, view) error) error {
	if err := command.RequireRoot("read what this node knows"); err != nil {
		return fmt.Errorf("%w: %w", os.ErrPermission, err)
	}
	networks, err := c.chosenNetworks()
	for _, n := range networks {
		failure := command.OnNetwork(ctx, n.Name, time.Minute, func(ctx context.Context) error { return visit(ctx, n, f) })
		err = errors.Join(err, failure)
	}
	return command.WithStatus(err)
}

// chosenNetworks fails if there is none.
func (c *commands) chosenNetworks() ([]conflist.Configured, error) {
	files, err := c.Where.Conflists()
	networks, faults := cluster.FindNetworks(files, c.Where)
	wanted := `the key "cluster"`
	if c.network != "" {
		networks = slices.DeleteFunc(networks, func(n conflist.Configured) bool { return n.Name != c.network })
		wanted += fmt.Sprintf(" and the name %q", c.network)
	}
	if len(networks) > 0 {
		return networks, err
	}
	for _, file := range slices.Sorted(maps.Keys(faults)) {
		err = errors.Join(err, faults[file])
	}
	dirs := strings.Join(c.Where.ConflistDirs, " or ")
	return nil, errors.Join(err, fmt.Errorf("no conflist in %s has %s; name its directory with --config-dir", dirs, wanted))
}

// view is one network as the servers have it. After err, it is as this node last knew it.
type view struct {
	*registry.Directory
	err error
	// stored is nil if this node is no member, and id is empty if it has never been one.
	stored *topology.Mesh
	id     string
}

// visit asks the servers about a network, and passes f the view, whether they answer or not.
func visit(ctx context.Context, n conflist.Configured, f func(context.Context, view) error) error {
	store := ledger.Store{Dir: ledger.DefaultDir}
	stored, _ := storedMesh(store, n.Name) // what cannot be read here is read from the servers
	client, err := connect(cluster.SettingsOf(n.Network))
	variables := Registry(client, n.Network)
	if stored != nil {
		variables.Cluster = stored.Cluster
	}
	v := view{Directory: openDirectory(store, variables, stored), err: err, stored: stored, id: cluster.FilesIn(store).KnownNodeID()}
	if err != nil {
		return f(ctx, v)
	}
	defer client.Close()
	agreed, err := v.Agreed(ctx)
	if agreed != nil && !agreed.Equal(v.Cluster) {
		variables.Cluster = agreed.Cluster
		v.Directory = openDirectory(store, variables, stored)
	}
	v.err = err
	if v.err == nil {
		v.err = v.Refresh(ctx)
	}
	return f(ctx, v)
}
