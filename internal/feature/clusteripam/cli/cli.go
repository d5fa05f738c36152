// Package cli holds the operator commands of nomad-cluster-ipam.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/feature/clusteripam"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// About is the line that Nomad reads the plugin's version from.
func About() string { return clusteripam.PluginName + " v" + config.Release }

// options are the flags that all commands share.
type options struct {
	config, network string
	timeout         time.Duration
	named           conflist.LocationFlags
}

// Run runs a command line and returns the exit status.
func Run(args []string, stdout, stderr io.Writer) int {
	o := &options{}
	root := &cobra.Command{
		Use:   clusteripam.PluginName,
		Short: "Look after the addresses that a cluster shares through Nomad Variables",
		Args:  cobra.NoArgs,
		Run: func(cmd *cobra.Command, _ []string) {
			cmd.Println(About())
			cmd.Println("A CNI IPAM plugin. See --help for the operator commands.")
		},
		Version:           config.Release,
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
	}
	flags := root.PersistentFlags()
	flags.StringVar(&o.config, "config", "", "a conflist, or a directory of them (default NETCONFPATH, else Nomad's cni_config_dir)")
	o.named.AddNomadConfig(flags)
	flags.StringVar(&o.network, "network", "", "only the network with this name")
	flags.DurationVar(&o.timeout, "timeout", 30*time.Second, "how long to wait for Nomad, for each network")
	root.AddCommand(o.list(), o.gc(), o.release())
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	if err := root.Execute(); err != nil {
		fmt.Fprintf(stderr, "%s: %s\n", clusteripam.PluginName, cnierr.Message(err))
		return 1
	}
	return 0
}

// each runs f on every chosen network, and goes on past errors.
func (o *options) each(cmd *cobra.Command, f func(context.Context, *clusteripam.Network) error) error {
	configs, err := o.networks()
	for _, config := range configs {
		n, failure := clusteripam.Open(config)
		if failure == nil {
			ctx, cancel := context.WithTimeout(cmd.Context(), o.timeout)
			failure = f(ctx, n)
			cancel()
		}
		if failure != nil {
			err = errors.Join(err, fmt.Errorf("network %s: %w", config.Network, failure))
		}
	}
	return err
}
