package clusteripam

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/feature/clusteripam/pool"
	"nomad-bridge-cni/internal/nomad"
)

// override is one run of release, in which the operator overrides the holders.
type override struct {
	name, node    string
	forget, force bool
}

func (c *commands) releaseCommand() *cobra.Command {
	var r override
	cmd := &cobra.Command{
		Use:   "release [ADDRESS | --name [NAMESPACE/]NAME | --node HOSTNAME]",
		Short: "Take addresses from a holder that cannot give them back",
		Long: "Take addresses from a holder that cannot give them back, such as one on a dead node.\n" +
			"Nothing tells the holder: if it still runs, two containers will share the address.",
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			matches, err := r.matcher(args)
			if err != nil {
				return err
			}
			configs, _ := c.networks() // c.each reports the error
			if len(configs) > 1 {
				return fmt.Errorf("%d networks use this plugin; choose one with --network", len(configs))
			}
			return c.each(cmd, func(ctx context.Context, n *Network) error { return r.run(ctx, cmd, n, matches) })
		},
	}
	cmd.Flags().StringVar(&r.name, "name", "", "the addresses of this name")
	cmd.Flags().StringVar(&r.node, "node", "", "all addresses held on this node")
	cmd.Flags().BoolVar(&r.forget, "forget", false, "also end the reservation of a named address")
	cmd.Flags().BoolVar(&r.force, "force", false, "even if Nomad reports the allocation running")
	return cmd
}

func (r *override) matcher(args []string) (func(leaseRow) bool, error) {
	switch {
	case len(args) == 1 && r.name == "" && r.node == "":
		addr, err := netip.ParseAddr(args[0])
		if err != nil {
			return nil, fmt.Errorf("%.60q is not an IP address; for a named one, use --name", args[0])
		}
		return func(lease leaseRow) bool { return lease.Addr == addr.Unmap() }, nil
	case len(args) == 0 && r.name != "" && r.node == "":
		namespace, label, qualified := strings.Cut(r.name, "/")
		if !qualified {
			namespace, label = "default", r.name
		}
		name, err := pool.NewName(namespace, label)
		if err != nil {
			return nil, fmt.Errorf("--name: %w", err)
		}
		return func(lease leaseRow) bool { return lease.Name == name }, nil
	case len(args) == 0 && r.name == "" && r.node != "":
		return func(lease leaseRow) bool { return lease.Holder.Node == r.node }, nil
	}
	return nil, errors.New("give exactly one of an address, --name and --node")
}

func (r *override) run(ctx context.Context, cmd *cobra.Command, n *Network, matches func(leaseRow) bool) error {
	all, err := rowsOf(ctx, n)
	if err != nil {
		return err
	}
	matched := slices.DeleteFunc(slices.Clone(all), func(lease leaseRow) bool { return !matches(lease) })
	if len(matched) == 0 {
		return errors.New("no lease matches; `nomad-cluster-ipam list` shows them all")
	}
	chosen := slices.DeleteFunc(all, func(lease leaseRow) bool { return !slices.ContainsFunc(matched, lease.goesWith) })
	for _, lease := range chosen {
		if lease.State == nomad.Running && !r.force {
			return fmt.Errorf("%s is held by %s, which is running; stop it, or add --force", lease.Addr, lease.Holder)
		}
	}
	for _, lease := range chosen {
		if err := r.release(ctx, cmd, n, lease); err != nil {
			return err
		}
	}
	return nil
}

// goesWith reports whether two addresses belong to one attachment or to one name. Such
// addresses are of use only together.
func (r leaseRow) goesWith(other leaseRow) bool {
	sameAttachment := other.Held() && other.Holder.Claim == r.Holder.Claim
	sameName := !other.Name.IsZero() && other.Name == r.Name
	return sameAttachment || sameName
}

func (r *override) release(ctx context.Context, cmd *cobra.Command, n *Network, lease leaseRow) error {
	if err := n.Release(ctx, lease.Entry); err != nil {
		return err
	}
	if lease.Held() {
		cmd.Printf("released %s from %s\n", lease.Addr, lease.Holder)
	}
	if lease.Name.IsZero() {
		return nil
	}
	if !r.forget {
		cmd.Printf("%s stays reserved for %s; --forget ends that\n", lease.Addr, lease.Name)
		return nil
	}
	if err := n.Forget(ctx, lease.Entry); err != nil {
		return err
	}
	cmd.Printf("%s is no longer reserved for %s\n", lease.Addr, lease.Name)
	return nil
}
