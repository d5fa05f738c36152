package plugin

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"nomad-bridge-cni/internal/core/attach"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/history"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// work is what one CNI call does.
type work func(context.Context, *reconcile.Host) error

// serve runs f under the call's deadline, signals and log, and prints its error. It
// prints nothing if the call turns out to be the real plugin's.
func (p Process) serve(call history.Call, input []byte, options config.Options, f work) (status int, err error) {
	timedOut := fmt.Errorf("the call's timeout of %s ran out (%w)", options.Timeout, context.DeadlineExceeded)
	stopWatchdog := p.Watchdog(options, func() int { return p.reply(call.Command, input, nil, timedOut) })
	defer stopWatchdog()

	// A signal makes ADD roll back. DEL has nothing to go back to, so it finishes.
	ctx, stop := catchSignals()
	defer func() {
		if errors.Is(err, attach.ErrNotOurs) { // otherwise the process is about to end
			stop()
		}
	}()
	if call.Command == config.Del {
		ctx = context.WithoutCancel(ctx)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, options.Timeout, timedOut)
	defer cancel()
	log, closeLog := p.openLog(options)
	defer closeLog()
	log = log.With("command", string(call.Command), "container", call.ContainerID)

	h := reconcile.NewHost(p.Features, options, log, p.Env, p.Stderr)
	record := h.History.Begin(call)
	err = recovering(func() error {
		defer h.Finish()
		return f(ctx, h)
	})
	switch {
	case errors.Is(err, attach.ErrNotOurs):
		return 0, err
	case err == nil:
		record(nil)
		log.Info("done")
		return 0, nil
	case ctx.Err() != nil:
		err = cnierr.Retry.Wrap(err)
	}
	record(err)
	log.Error("failed", "error", cnierr.Message(err))
	return p.reply(call.Command, input, nil, err), err
}

// catchSignals returns a context that a signal ends.
func catchSignals() (ctx context.Context, stop func()) {
	// A write to a reader that has gone, the runtime or a program that we run, must
	// fail and do no more. Ignoring the signal would pass that on to those programs.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP)
	ctx, cancel := context.WithCancelCause(context.Background())
	go func() {
		received := <-signals
		cancel(fmt.Errorf("%s signal received (%w)", received, context.Canceled))
	}()
	return ctx, func() { signal.Stop(signals) }
}

// recovering turns a panic into an error, so that the runtime still gets a reply.
func recovering(f func() error) (err error) {
	defer func() {
		if fault := recover(); fault != nil {
			err = fmt.Errorf("internal error: %v: %s", fault, debug.Stack())
		}
	}()
	return f()
}

// openLog falls back to standard error: a log that cannot be opened must not cost
// a container its network.
func (p Process) openLog(options config.Options) (log *slog.Logger, closeLog func()) {
	level := &slog.HandlerOptions{Level: options.LogLevel}
	log = slog.New(slog.NewTextHandler(p.Stderr, level))
	if options.LogFile == "" {
		return log, func() {}
	}
	file, err := os.OpenFile(options.LogFile, os.O_WRONLY|os.O_APPEND|os.O_CREATE|syscall.O_NONBLOCK, 0o600)
	if err != nil {
		log.Warn("cannot open logFile", "error", err)
		return log, func() {}
	}
	return slog.New(slog.NewTextHandler(file, level)), func() { _ = file.Close() }
}
