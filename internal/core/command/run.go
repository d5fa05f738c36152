package command

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// RunE is the type of cobra.Command.RunE.
type RunE = func(cmd *cobra.Command, args []string) error

// Run adapts a command's body. It ends the body's context at a signal or after Timeout, and
// gives the body's error an exit status.
func (p *Program) Run(body func(ctx context.Context, args []string) error) RunE {
	return func(cmd *cobra.Command, args []string) error {
		if p.Timeout <= 0 {
			return Usagef("--timeout: %s is not a positive duration; write it like 30s", p.Timeout)
		}
		ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
		defer stop()
		timedOut := fmt.Errorf("the --timeout of %s ran out", p.Timeout)
		ctx, cancel := context.WithTimeoutCause(ctx, p.Timeout, timedOut)
		defer cancel()
		stopWatchdog := p.Watchdog(config.Options{Timeout: p.Timeout}, func() int {
			p.Notef("%v", timedOut)
			return int(StatusProblem)
		})
		defer stopWatchdog()
		return WithStatus(body(ctx, args))
	}
}

// Refuse is the body of a command that only groups others. It fails with a usage error.
func (p *Program) Refuse(message string) RunE {
	return p.Run(func(context.Context, []string) error { return Usage(errors.New(message)) })
}

// HostBody is the work of a command that looks at the host.
type HostBody func(context.Context, *reconcile.Host) error

// OnHost is Run for a command that looks at the host, and so needs root. It warns of faults
// in Nomad's configuration, and goes on.
func (p *Program) OnHost(body HostBody) RunE {
	return p.OnHostQuietly(func(ctx context.Context, h *reconcile.Host) error {
		p.WarnOfNomadFaults()
		return body(ctx, h)
	})
}

// OnHostQuietly is OnHost for a command that reports those faults by itself.
func (p *Program) OnHostQuietly(body HostBody) RunE {
	return p.Run(func(ctx context.Context, _ []string) error {
		if err := RequireRoot("see the host's rules and records"); err != nil {
			return err
		}
		if err := p.Locate(); err != nil {
			return err
		}
		return body(ctx, p.NewHost(p.Logger(slog.LevelWarn), p.Where))
	})
}

// Logger returns one that writes to standard error.
func (p *Program) Logger(level slog.Level) *slog.Logger {
	return slog.New(slog.NewTextHandler(p.Stderr, &slog.HandlerOptions{Level: level}))
}

// NewHost returns a handle on the host. Every command and every duty of the agent gets its handle here.
func (p *Program) NewHost(log *slog.Logger, where conflist.Locations) *reconcile.Host {
	h := reconcile.NewHost(p.Features, config.DefaultOptions, log, p.Env, p.Stderr)
	h.Docker = where.Docker
	h.DockerIsGuessed = where.DockerIsGuessed()
	h.Where = where
	return h
}

// Locate reads Nomad's configuration, and sets Where. Only a wrong flag is an error.
func (p *Program) Locate() error {
	if err := p.Named.Check(); err != nil {
		return Usage(err)
	}
	p.Where = conflist.Locate(p.Named, p.Getenv)
	p.Where.Schema = p.Features.Schema()
	p.Where.Providers = reconcile.Implementing[conflist.Provider](p.Features)
	return nil
}

// WarnOfNomadFaults prints what Locate could not read.
func (p *Program) WarnOfNomadFaults() {
	for _, warning := range p.Where.Warnings() {
		p.Notef("%s", warning)
	}
}

// RequireConflistDirs is for a command that acts on the conflists, and so must not read a
// guessed directory.
func (p *Program) RequireConflistDirs() error {
	if err := p.Where.RequireConflistDirs(); err != nil {
		return Usagef("%w; correct that, or give --config-dir", err)
	}
	return nil
}

// Conflists loads them, unless their directory is a guess.
func (p *Program) Conflists() ([]*conflist.File, error) {
	if err := p.RequireConflistDirs(); err != nil {
		return nil, err
	}
	return p.Where.Conflists()
}

// OnNetwork does one network's share of a command's work, under a timeout of its own. The
// error names the network.
func OnNetwork(ctx context.Context, name string, timeout time.Duration, work func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if err := work(ctx); err != nil {
		return fmt.Errorf("network %s: %w", name, err)
	}
	return nil
}
