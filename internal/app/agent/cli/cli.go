// Package cli is the agent's command line.
package cli

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/app/agent"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/pkg/lock"
)

// The exit statuses mean what they do for the plugin's commands.
const (
	statusProblem = 1
	statusUsage   = 2
	statusUnable  = 3
)

// runError is one that the command line has not caused.
type runError struct{ error }

// Run serves the command that args name, and returns the exit status.
func Run(args []string, stdout, stderr io.Writer, checkers []survey.Checker) int {
	// Nomad runs every program in cni_path like this, to learn its version.
	if len(args) == 0 {
		fmt.Fprintf(stdout, "%s v%s\nStart it with '%[1]s run', or see '%[1]s --help'.\n", agent.Name, config.Release)
		return 0
	}
	root := runCommand(agent.Name, stderr, checkers)
	root.Version, root.SilenceErrors, root.SilenceUsage = config.Release, true, true
	root.AddCommand(runCommand("run", stderr, checkers), nodesCommand(), releaseCommand())
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	err := root.Execute()
	if err == nil {
		return 0
	}
	fmt.Fprintf(stderr, "%s: %s\n", agent.Name, model.Printable(cnierr.Message(err)))
	switch failure, started := errors.AsType[runError](err); {
	case !started:
		return statusUsage
	case errors.Is(failure.error, lock.ErrHeld) || errors.Is(failure.error, os.ErrPermission):
		return statusUnable
	}
	return statusProblem
}

func runCommand(name string, stderr io.Writer, checkers []survey.Checker) *cobra.Command {
	cmd := &cobra.Command{
		Use:   name,
		Short: "Mend container networks as soon as something breaks them",
		Long: `Watch the firewall, links, routes and sysctls, and restore what running containers
need. Attach Docker jobs again after a restart of dockerd, remove what dead containers
left, keep this node in its cluster networks, and serve metrics. SIGHUP starts a sweep at
once, and has Nomad's configuration and the cluster networks' read again.

Exit status: 0 stopped by a signal, 1 a failure, 2 wrong usage, 3 no privilege, or
another agent runs.`,
		Example: "  nomad-bridge-agent run --listen 127.0.0.1:9646 --nomad-address http://127.0.0.1:4646",
		Args:    cobra.NoArgs,
	}
	c, flags := agent.Config{Stderr: stderr, Checkers: checkers}, cmd.Flags()
	flags.StringVar(&c.Listen, "listen", "", "serve /metrics and /healthz on `ADDRESS`, such as 127.0.0.1:9646")
	var named conflist.LocationFlags
	named.AddNomadConfig(flags)
	named.AddConfigDir(flags)
	named.AddDockerSocket(flags)
	flags.DurationVar(&c.Interval, "interval", time.Minute, "the least time between sweeps, which do what repair and gc do")
	flags.DurationVar(&c.GCDelay, "gc-delay", 5*time.Minute, "leave dead containers' addresses alone for this long after boot")
	level := flags.String("log-level", "info", "log at this `LEVEL`: debug, info, warn or error")
	api := nomadFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		var least slog.Level
		if least.UnmarshalText([]byte(*level)) != nil {
			return fmt.Errorf("--log-level: %q is not a level; use debug, info, warn or error", *level)
		}
		c.LogLevel = least
		err = named.Check()
		if err != nil {
			return err
		}
		c.Locations = conflist.Locate(named, os.Getenv)
		if c.Nomad, err = checkNomad(api); err != nil {
			return err
		}
		if err := check(c); err != nil {
			return err
		}
		if os.Geteuid() != 0 {
			return runError{fmt.Errorf("%w: only root can change the host's rules; run it with sudo", os.ErrPermission)}
		}
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT)
		defer stop()
		if err := agent.Run(ctx, c); err != nil {
			return runError{err}
		}
		return nil
	}
	return cmd
}

func check(c agent.Config) error {
	_, port, err := net.SplitHostPort(c.Listen)
	switch {
	case c.Listen != "" && (err != nil || port == ""):
		return fmt.Errorf("--listen: %q is not an address and a port; write it like 127.0.0.1:9646", c.Listen)
	case c.Interval < time.Second:
		return fmt.Errorf("--interval: %s is too short; use 1s or more", c.Interval)
	case c.GCDelay < 0:
		return fmt.Errorf("--gc-delay: %s is negative; use 0s for none", c.GCDelay)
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
		Address:    flag(&c.Address, "nomad-address", "ask Nomad's API at this `URL` which allocations have ended without a DEL"),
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
