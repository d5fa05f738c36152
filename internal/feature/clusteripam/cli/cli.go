package cli

import (
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/feature/clusteripam"
	"nomad-bridge-cni/internal/model/config"
)

// options are the flags that all commands share.
type options struct {
	command.Program
	config, network string
}

// Run runs a command line and returns the exit status. Every failure has the same one.
func Run(process command.Process, args []string) command.Status {
	o := &options{Program: command.Program{Process: process, Name: clusteripam.PluginName, OneLineErrors: true}}
	root := &cobra.Command{
		Use:   o.Name,
		Short: "Look after the addresses that a cluster shares through Nomad Variables",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return o.Println(command.VersionLine(o.Name), "A CNI IPAM plugin. See --help for the operator commands.")
		},
		Version:           config.Release,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	flags := root.PersistentFlags()
	flags.StringVar(&o.config, "config", "", "a conflist, or a directory of them (default NETCONFPATH, else Nomad's cni_config_dir)")
	o.Named.AddNomadConfig(flags)
	flags.StringVar(&o.network, "network", "", "only the network with this name")
	flags.DurationVar(&o.Timeout, "timeout", 30*time.Second, "how long to wait for Nomad, for each network")
	root.AddCommand(o.list(), o.gc(), o.release())
	status := o.Execute(root, args)
	if status != command.StatusOK {
		return command.StatusProblem
	}
	return status
}

// each runs f on every chosen network, and goes on past errors.
func (o *options) each(cmd *cobra.Command, f func(context.Context, *clusteripam.Network) error) error {
	configs, err := o.networks()
	for _, config := range configs {
		failure := command.OnNetwork(cmd.Context(), config.Network, o.Timeout, func(ctx context.Context) error {
			n, err := clusteripam.Open(config)
			if err != nil {
				return err
			}
			return f(ctx, n)
		})
		err = errors.Join(err, failure)
	}
	return err
}
