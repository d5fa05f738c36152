package agent

import (
	"fmt"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/command"
	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/hostcommand"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
)

// Run serves the command that args name, and returns the exit status.
func Run(process command.Process, args []string, features reconcile.Features) command.Status {
	p := &hostcommand.Program{Program: command.Program{Process: process, Name: duty.AgentName, OneLineErrors: true}, Features: features}
	if len(args) == 0 {
		fmt.Fprintf(p.Stdout, "%s\nStart it with '%s run', or see '%[2]s --help'.\n", command.VersionLine(p.Name), p.Name)
		return command.StatusOK
	}
	root := runCommand(p, p.Name)
	root.Version = config.Release
	root.AddCommand(runCommand(p, "run"))
	for _, feature := range reconcile.Implementing[hostcommand.AgentCommander](features) {
		root.AddCommand(feature.AgentCommands(p)...)
	}
	return p.Execute(root, args)
}

// runCommand returns the command that starts the agent. The root command does the same as `run`.
func runCommand(p *hostcommand.Program, name string) *cobra.Command {
	cmd := &cobra.Command{
		Use:   name,
		Short: "Mend container networks as soon as something breaks them",
		Long: `Watch the firewall, links, routes and sysctls, and restore what running containers
need. Attach Docker jobs again after a restart of dockerd, remove what dead containers
left, keep this node in its cluster networks, and serve metrics. SIGHUP starts a sweep at
once, has Nomad's configuration and the cluster networks' read again, and applies the
policies that the conflists name.

Exit status: 0 stopped by a signal, 1 a failure, 2 wrong usage, 3 no privilege, or
another agent runs.`,
		Example: "  nomad-bridge-agent run --listen 127.0.0.1:9646 --nomad-address http://127.0.0.1:4646",
		Args:    cobra.NoArgs,
	}
	var o options
	flags := cmd.Flags()
	flags.StringVar(&o.listen, "listen", "", "serve /metrics and /healthz on `ADDRESS`, such as 127.0.0.1:9646")
	p.AddLocationFlags(flags)
	flags.DurationVar(&o.interval, "interval", time.Minute, "the least time between sweeps, which do what repair and gc do")
	flags.DurationVar(&o.gcDelay, "gc-delay", 5*time.Minute, "leave dead containers' addresses alone for this long after boot")
	level := flags.String("log-level", "info", "log at this `LEVEL`: debug, info, warn or error")
	api := nomadFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		err := o.logLevel.UnmarshalText([]byte(*level))
		if err != nil {
			return command.Usagef("--log-level: %q is not a level; use debug, info, warn or error", *level)
		}
		if err := p.Locate(); err != nil {
			return err
		}
		o.api, err = checkNomad(api)
		if err != nil {
			return command.Usage(err)
		}
		if err := o.check(); err != nil {
			return command.Usage(err)
		}
		if err := command.RequireRoot("change the host's rules"); err != nil {
			return fmt.Errorf("%w: %w", os.ErrPermission, err)
		}
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
		defer stop()
		return command.WithStatus(run(ctx, p, o))
	}
	return cmd
}

func (o options) check() error {
	_, port, err := net.SplitHostPort(o.listen)
	switch {
	case o.listen != "" && (err != nil || port == ""):
		return fmt.Errorf("--listen: %q is not an address and a port; write it like 127.0.0.1:9646", o.listen)
	case o.interval < time.Second:
		return fmt.Errorf("--interval: %s is too short; use 1s or more", o.interval)
	case o.gcDelay < 0:
		return fmt.Errorf("--gc-delay: %s is negative; use 0s for none", o.gcDelay)
	}
	return nil
}

// nomadFlags adds the flags that say how to reach Nomad's API.
func nomadFlags(cmd *cobra.Command) *nomad.Config {
	c := &nomad.Config{}
	flag := func(value *string, name, usage string) string {
		cmd.Flags().StringVar(value, name, "", usage)
		return "--" + name
	}
	c.Names = nomad.Names{
		Address:    flag(&c.Address, "nomad-address", "ask Nomad's API at this `URL` about this node's allocations"),
		TokenFile:  flag(&c.TokenFile, "nomad-token-file", "the `FILE` that holds an ACL token for that"),
		CAFile:     flag(&c.TLS.CAFile, "nomad-ca-file", "the PEM `FILE` of the authority that signed Nomad's certificate"),
		CertFile:   flag(&c.TLS.CertFile, "nomad-cert-file", "the PEM `FILE` of a client certificate"),
		KeyFile:    flag(&c.TLS.KeyFile, "nomad-key-file", "the PEM `FILE` of its key"),
		ServerName: flag(&c.TLS.ServerName, "nomad-server-name", "the `NAME` in Nomad's certificate, if it is not the URL's"),
		TLS:        "the TLS flags", Namespace: "the token's namespaces",
	}
	return c
}

// checkNomad returns nil if no flag asks for Nomad's API.
func checkNomad(c *nomad.Config) (*nomad.Config, error) {
	if *c == (nomad.Config{Names: c.Names}) {
		return nil, nil
	}
	if err := c.CheckAddress(); err != nil {
		return nil, err
	}
	_, err := nomad.New(*c)
	return c, err
}
