// Package attach carries out the CNI commands, and holds the one reconciler
// that they and the operator commands share.
//
// It is the only taker of locks, always in this order: attachment, network, host.
// The host lock covers the rules and the list of attachments, and is not held
// while delegates set up or remove an interface.
package attach

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"time"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/firewall/nftables"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/lock"
)

// cleanupTime bounds work that must go on after a call's own time has run out.
const cleanupTime = 10 * time.Second

// Engine runs one command of one process. It is not safe for concurrent use.
type Engine struct {
	Store   ledger.Store
	Options config.Options
	Log     *slog.Logger
	// Env and Stderr are the delegates' environment and standard error.
	Env    []string
	Stderr io.Writer

	nft nftables.Conn
	// soundLinks are the links that this call has found in order.
	soundLinks map[string]int
	// admitted is the ruleset that this call last found in order before its delegates ran.
	admitted stamp
}

// started is as near to the start of the process as a package can get.
var started = time.Now()

// reached logs the end of a phase, so that a debug log shows where time goes.
func (e *Engine) reached(phase string) { e.Log.Debug(phase, "after", time.Since(started)) }

// acquire waits for a lock for at most lockTimeout.
func (e *Engine) acquire(ctx context.Context, path, what string) (*lock.Lock, error) {
	ctx, cancel := context.WithTimeout(ctx, e.Options.LockTimeout)
	defer cancel()
	start := time.Now()
	held, err := lock.Acquire(ctx, path)
	if errors.Is(err, lock.ErrHeld) {
		return nil, fmt.Errorf("gave up on %s after %s: %w; try again, or raise lockTimeout",
			what, time.Since(start).Round(time.Millisecond), err)
	}
	return held, cnierr.IO.Wrap(err)
}

func (e *Engine) lockAttachment(ctx context.Context, key ledger.Key) (*lock.Lock, error) {
	if err := e.Store.Create(); err != nil {
		return nil, err
	}
	return e.acquire(ctx, e.Store.AttachmentLock(key), "the attachment's lock")
}

// locked runs f under the host lock.
func (e *Engine) locked(ctx context.Context, f func(*host) error) error {
	held, err := e.acquire(ctx, e.Store.HostLock(), "the host lock")
	if err != nil {
		return err
	}
	defer e.nft.Close()
	defer held.Release()
	return f(e.survey())
}

// runner returns the way to call a record's delegates.
func (e *Engine) runner(rec *ledger.Record, netns string) *chain.Runner {
	return &chain.Runner{
		ContainerID: rec.ContainerID, Netns: netns, Path: rec.Path, Version: rec.CNIVersion,
		Env: e.Env, Stderr: e.Stderr, Tag: rec.Tag,
	}
}

// afterwards returns a context for cleaning up, which outlives ctx.
func (e *Engine) afterwards(ctx context.Context) (context.Context, context.CancelFunc) {
	const least = 2 * time.Second
	return context.WithTimeout(context.WithoutCancel(ctx), max(least, min(e.Options.Timeout, cleanupTime)))
}

// warn logs a warning and keeps it in the record, since runtimes discard the
// standard error of a call that succeeds.
func (e *Engine) warn(rec *ledger.Record, format string, args ...any) {
	const most = 16
	text := fmt.Sprintf(format, args...)
	e.Log.Warn(text)
	if len(rec.Warnings) < most && !slices.Contains(rec.Warnings, text) {
		rec.Warnings = append(rec.Warnings, text)
	}
}

// tolerate logs an error that must not fail the call.
func (e *Engine) tolerate(what string, err error) {
	if err != nil {
		e.Log.Warn(what, "error", cnierr.Message(err))
	}
}
