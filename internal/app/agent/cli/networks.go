package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/app/agent"
	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/cluster/member"
	"nomad-bridge-cni/internal/feature/cluster/registry"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/nomad/conflist"
)

const nodeUsage = "NODE is a host name, a subnet, an address, or the first 8 or more characters of an ID."

func isNamed(n model.Node, name string) bool {
	const shortestID = 8
	subnet, _ := netip.ParsePrefix(name)
	addr, _ := netip.ParseAddr(name)
	return n.Name == name || slices.Contains(n.Subnets, subnet) || model.HasAddr(n.Addrs, addr) || (len(name) >= shortestID && strings.HasPrefix(n.ID, name))
}

func noSuchNode(name string) error {
	return fmt.Errorf("no node is named %q; `nodes` lists them", name)
}

// networks holds the flags that say which cluster networks a command is for.
type networks struct {
	named conflist.LocationFlags
	name  string
}

func networkFlags(cmd *cobra.Command) *networks {
	n := &networks{}
	n.named.AddNomadConfig(cmd.Flags())
	n.named.AddConfigDir(cmd.Flags())
	cmd.Flags().StringVar(&n.name, "network", "", "only the cluster network of this `NAME`")
	return n
}

// locate reads Nomad's configuration, and warns of its faults. Only a wrong flag is an error.
func (n *networks) locate(cmd *cobra.Command) (conflist.Locations, error) {
	err := n.named.Check()
	if err != nil {
		return conflist.Locations{}, err
	}
	where := conflist.Locate(n.named, os.Getenv)
	for _, warning := range where.Warnings() {
		cmd.PrintErrf("%s: %s\n", agent.Name, model.Printable(warning))
	}
	return where, nil
}

// view is one network as the servers have it or, after err, as this node has.
type view struct {
	*registry.Directory
	err error
	// stored is nil if this node is no member, and id is empty if it has never been one.
	stored *model.Mesh
	id     string
}

func (v view) nodes() []model.Node {
	nodes := v.Nodes()
	if v.stored != nil && v.err != nil && len(v.Of(v.id)) == 0 {
		nodes = append(nodes, v.stored.Self)
		slices.SortFunc(nodes, model.Node.Compare)
	}
	return nodes
}

func (n *networks) each(ctx context.Context, where conflist.Locations, f func(context.Context, view) error) error {
	if os.Geteuid() != 0 {
		return runError{fmt.Errorf("%w: only root can read what this node knows; run it with sudo", os.ErrPermission)}
	}
	files, err := conflist.Load(where.ConflistDirs)
	found, faults := cluster.FindNetworks(files, where)
	if found = slices.DeleteFunc(found, func(c cluster.ConfiguredNetwork) bool { return n.name != "" && c.Name != n.name }); len(found) == 0 {
		for _, file := range slices.Sorted(maps.Keys(faults)) {
			err = errors.Join(err, faults[file])
		}
		return runError{errors.Join(err, fmt.Errorf(`no conflist in %s has the key "cluster"%s; name its directory with --config-dir`,
			strings.Join(where.ConflistDirs, " or "), strings.TrimSuffix(fmt.Sprintf(" and the name %q", n.name), ` and the name ""`)))}
	}
	for _, c := range found {
		if networkErr := visit(ctx, c, f); networkErr != nil {
			err = errors.Join(err, fmt.Errorf("network %s: %w", c.Name, networkErr))
		}
	}
	return failure(err)
}

func visit(ctx context.Context, c cluster.ConfiguredNetwork, f func(context.Context, view) error) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	store := ledger.Store{Dir: ledger.DefaultDir}
	stored, _ := member.Stored(store, c.Name) // the servers have the same
	client, err := member.Connect(c.Cluster, true)
	registry := member.Registry(client, c.Network)
	if stored != nil {
		registry.Cluster = stored.Cluster
	}
	v := view{Directory: member.Open(store, registry, stored), err: err, stored: stored, id: store.KnownNodeID()}
	if err == nil {
		defer client.Close()
		if _, v.err = v.Agreed(ctx); v.err == nil {
			v.err = v.Refresh(ctx)
		}
	}
	return f(ctx, v)
}

// failure marks an error as not one of usage.
func failure(err error) error {
	if err == nil {
		return nil
	}
	return runError{err}
}
