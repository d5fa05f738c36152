package clusteripam

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/hostcommand"
	"nomad-bridge-cni/internal/model/config"
)

// commands holds the flags that all of the operator's commands share.
type commands struct {
	hostcommand.Program
	config, network string
}

// RunCommand runs a command line and returns the exit status. Every failure has the same one.
func RunCommand(process command.Process, args []string) command.Status {
	c := &commands{Program: hostcommand.Program{Program: command.Program{Process: process, Name: PluginName, OneLineErrors: true}}}
	root := &cobra.Command{
		Use:   c.Name,
		Short: "Look after the addresses that a cluster shares through Nomad Variables",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return c.Println(command.VersionLine(c.Name), "A CNI IPAM plugin. See --help for the operator commands.")
		},
		Version:           config.Release,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	flags := root.PersistentFlags()
	flags.StringVar(&c.config, "config", "", "a conflist, or a directory of them (default NETCONFPATH, else Nomad's cni_config_dir)")
	c.Named.AddNomadConfig(flags)
	flags.StringVar(&c.network, "network", "", "only the network with this name")
	flags.DurationVar(&c.Timeout, "timeout", 30*time.Second, "how long to wait for Nomad, for each network")
	root.AddCommand(c.listCommand(), c.gcCommand(), c.releaseCommand())
	status := c.Execute(root, args)
	if status != command.StatusOK {
		return command.StatusProblem
	}
	return status
}

// each runs f on every chosen network, and goes on past errors.
func (c *commands) each(cmd *cobra.Command, f func(context.Context, *Network) error) error {
	configs, err := c.networks()
	for _, config := range configs {
		failure := command.OnNetwork(cmd.Context(), config.Network, c.Timeout, func(ctx context.Context) error {
			n, err := Open(config, slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil)))
			if err != nil {
				return err
			}
			if err := n.Nomad.CheckNamespace(ctx); err != nil {
				return err
			}
			return f(ctx, n)
		})
		err = errors.Join(err, failure)
	}
	return err
}
