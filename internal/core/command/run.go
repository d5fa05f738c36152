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

	"nomad-bridge-cni/internal/model/config"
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

// Logger returns one that writes to standard error.
func (p *Program) Logger(level slog.Level) *slog.Logger {
	return slog.New(slog.NewTextHandler(p.Stderr, &slog.HandlerOptions{Level: level}))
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
