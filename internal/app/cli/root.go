// Package cli is the operator's side of the binary: flags in, tables or JSON out.
//
// It is linked into every CNI call, so it does no work at package level.
package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/app/plugin"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/pkg/lock"
)

// commands lists the subcommands. Cobra has help and completion.
func (a *app) commands() []*cobra.Command {
	return []*cobra.Command{
		a.initCommand(),
		a.doctorCommand(),
		a.listCommand(),
		a.historyCommand(),
		a.repairCommand(),
		a.gcCommand(),
		a.resetCommand(),
		a.policyCommand(),
		a.migrateCommand(),
		a.dropInCommand(),
		a.versionCommand(),
	}
}

// status is an exit status. The values are a public promise.
type status int

const (
	// statusProblem is a fault on the host: one that was found, or could not be mended.
	statusProblem status = 1
	// statusUsage is a wrong flag, argument or input file.
	statusUsage status = 2
	// statusUnable is a command that lacked privilege, or could not get a lock.
	statusUnable status = 3
)

// exitError is an error with its exit status. If err is nil, the output has said all.
type exitError struct {
	status status
	err    error
}

func (e exitError) Error() string { return fmt.Sprint(e.err) }

func usagef(format string, args ...any) error {
	return exitError{statusUsage, fmt.Errorf(format, args...)}
}

// app is one run of an operator command.
type app struct {
	plugin.Process
	checkers []survey.Checker
	named    conflist.LocationFlags
	json     bool
	timeout  time.Duration
	// where is set by locate.
	where conflist.Locations
}

// Run serves the command that args name, and returns the exit status.
func Run(p plugin.Process, args []string, checkers []survey.Checker) int {
	a := &app{Process: p, checkers: checkers}
	root := a.rootCommand()
	root.SetArgs(args)
	cmd, err := root.ExecuteC()
	if err == nil {
		return 0
	}
	exit, ours := errors.AsType[exitError](err)
	if !ours {
		fmt.Fprintf(a.Stderr, "%s: %v\nSee '%s --help'.\n", config.PluginName, err, cmd.CommandPath())
		return int(statusUsage)
	}
	if exit.err != nil {
		for _, line := range messages(exit.err) {
			a.notef("%s", line)
		}
	}
	return int(exit.status)
}

func (a *app) rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   config.PluginName,
		Short: "Prepare, inspect and mend the container networks of this host",
		Long: `A CNI plugin that runs standard plugins as one transaction. With a command, it is
the operator's tool. It finds conflists, plugins and Docker where Nomad's configuration
says. Flags, NETCONFPATH and CNI_PATH override that.

Exit status: 0 success, 1 a problem was found or remains, 2 wrong usage or input,
3 no privilege or no lock.`,
		Example:       "  nomad-bridge-cni doctor --port 8080",
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetIn(a.Stdin)
	root.SetOut(a.Stdout)
	root.SetErr(a.Stderr)
	flags := root.PersistentFlags()
	a.named.AddNomadConfig(flags)
	a.named.AddConfigDir(flags)
	a.named.AddDockerSocket(flags)
	flags.BoolVar(&a.json, "json", false, "print one JSON document")
	flags.DurationVar(&a.timeout, "timeout", 5*time.Minute, "give up after this long")
	_ = root.MarkPersistentFlagDirname("config-dir") // fails only for an unknown flag
	root.AddCommand(a.commands()...)
	a.addCompletion(root)
	// Cobra's own --version needs a template, and with one the linker keeps every
	// exported method of the program.
	showVersion := root.Flags().Bool("version", false, "print the release number")
	root.RunE = a.runE(func(context.Context, []string) error {
		if *showVersion {
			return a.printVersion()
		}
		return usagef("name a command; see '%s --help'", config.PluginName)
	})
	return root
}

// addCompletion adds cobra's command. Left alone, that prints its help as the script
// of a shell that it does not know, and succeeds.
func (a *app) addCompletion(root *cobra.Command) {
	root.InitDefaultCompletionCmd()
	if cmd, _, err := root.Find([]string{"completion"}); err == nil {
		cmd.Example = "  source <(nomad-bridge-cni completion bash)"
		cmd.Args = cobra.ArbitraryArgs
		cmd.RunE = a.runE(func(context.Context, []string) error {
			return usagef("completion: name a shell: bash, zsh, fish or powershell")
		})
	}
}

// runE adapts a command's body, so that any error without a status is cobra's own,
// and thus one of usage.
func (a *app) runE(body func(ctx context.Context, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		if a.timeout <= 0 {
			return usagef("--timeout: %s is not a positive duration; write it like 30s", a.timeout)
		}
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
		defer stop()
		ctx, cancel := context.WithTimeoutCause(ctx, a.timeout, fmt.Errorf("the --timeout of %s ran out", a.timeout))
		defer cancel()
		timedOut := func() int { a.notef("the --timeout of %s ran out", a.timeout); return int(statusProblem) }
		defer a.Watchdog(config.Options{Timeout: a.timeout}, timedOut)()
		err := body(ctx, args)
		switch _, coded := errors.AsType[exitError](err); {
		case err == nil || coded:
			return err
		case errors.Is(err, lock.ErrHeld) || errors.Is(err, os.ErrPermission):
			return exitError{statusUnable, err}
		}
		return exitError{statusProblem, err}
	}
}

// hostBody is the work of a command that looks at the host.
type hostBody func(context.Context, *reconcile.Host) error

// onHost is runE for a command that looks at the host, and so root. It warns of faults in
// Nomad's configuration, and goes on.
func (a *app) onHost(body hostBody) func(*cobra.Command, []string) error {
	return a.onHostQuietly(func(ctx context.Context, h *reconcile.Host) error {
		for _, warning := range a.where.Warnings() {
			a.notef("%s", warning)
		}
		return body(ctx, h)
	})
}

// onHostQuietly is onHost for a command that reports those faults by itself.
func (a *app) onHostQuietly(body hostBody) func(*cobra.Command, []string) error {
	return a.runE(func(ctx context.Context, _ []string) error {
		if os.Geteuid() != 0 {
			return exitError{statusUnable, errors.New("only root can see the host's rules and records; run it with sudo")}
		}
		err := a.locate()
		if err != nil {
			return err
		}
		log := slog.New(slog.NewTextHandler(a.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
		h := reconcile.NewHost(config.DefaultOptions, log, a.Env, a.Stderr)
		h.Docker = a.where.Docker
		h.DockerIsGuessed = a.where.DockerIsGuessed()
		h.PluginDirs = a.where.PluginDirs
		return body(ctx, h)
	})
}

// locate reads Nomad's configuration. Only a wrong flag is an error.
func (a *app) locate() error {
	err := a.named.Check()
	if err != nil {
		return exitError{statusUsage, err}
	}
	a.where = conflist.Locate(a.named, a.Getenv)
	return nil
}

// conflists is for a command that acts on them, and so must not read a guessed directory.
func (a *app) conflists() ([]*conflist.File, error) {
	err := a.where.RequireConflistDirs()
	if err != nil {
		return nil, usagef("%w; correct that, or give --config-dir", err)
	}
	return conflist.Load(a.where.ConflistDirs)
}
