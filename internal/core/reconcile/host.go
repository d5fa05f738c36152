package reconcile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"sync"
	"time"

	"nomad-bridge-cni/internal/host/docker"
	"nomad-bridge-cni/internal/host/driver"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/helper"
	"nomad-bridge-cni/internal/host/history"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/lock"
)

// Host is one process's handle on the host. It is not safe for concurrent use.
type Host struct {
	Features Features
	Store    ledger.Store
	Log      *slog.Logger
	Driver   driver.Driver
	// Plugins serves the calls that make no interface, such as GC and STATUS.
	Plugins *driver.Plugins
	History *history.Recorder
	// Docker is the daemon that runs Nomad's Docker jobs.
	Docker docker.Socket
	// DockerIsGuessed means that they may run on another, so a container unknown to this one may live.
	DockerIsGuessed bool
	// PluginDirs is where commands find plugins for work that no record gives a path for.
	PluginDirs []string
	// Helper is nil until UseHelper, and where there can be none.
	Helper *helper.Helper

	options config.Options
	nft     nft.Conn
	stamper iptables.Stamper
	// held are the attachments whose lock this process has.
	held map[model.Key]bool
	// lastStamp is that of the ruleset as this process last left it, in order.
	lastStamp stamp
	// warned holds the warnings that have been logged.
	warned sync.Map
}

// NewHost returns the handle. env and stderr are the delegates'.
func NewHost(features Features, options config.Options, log *slog.Logger, env []string, stderr io.Writer) *Host {
	plugins := &driver.Plugins{Env: env, Stderr: stderr, Log: log}
	return &Host{
		Features: features,
		Store:    ledger.Store{Dir: ledger.DefaultDir}, Log: log, Driver: driver.Builtin{Driver: plugins}, Plugins: plugins,
		History: &history.Recorder{Dir: history.DefaultDir, Log: log}, Docker: docker.DefaultSocket,
		options: options, held: map[model.Key]bool{},
	}
}

// Lock waits for the attachment's lock. After an error, unlock does nothing.
func (h *Host) Lock(ctx context.Context, key model.Key) (unlock func(), err error) {
	if err := h.Store.Create(); err != nil {
		return func() {}, err
	}
	held, err := h.acquire(ctx, h.Store.AttachmentLock(key), "the attachment's lock")
	return h.hold(key, held), err
}

// TryLock is Lock without the wait. If a call is at work on the attachment, the
// error wraps lock.ErrHeld.
func (h *Host) TryLock(key model.Key) (unlock func(), err error) {
	held, err := lock.Try(h.Store.AttachmentLock(key))
	return h.hold(key, held), err
}

func (h *Host) hold(key model.Key, held *lock.Lock) (unlock func()) {
	if held == nil {
		return func() {}
	}
	h.held[key] = true
	return func() {
		delete(h.held, key)
		held.Remove()
	}
}

// LockNetwork waits for the lock over a network's host-side links.
func (h *Host) LockNetwork(ctx context.Context, name string) (*lock.Lock, error) {
	return h.acquire(ctx, h.Store.NetworkLock(name), "the network's lock")
}

// AwaitTransaction returns once the transaction that is under way has ended, or seems to hang.
func (h *Host) AwaitTransaction(ctx context.Context) {
	const patience = 3 * time.Second // a scrape has 8 s for this and two looks
	if !ledger.Held(h.Store.HostLock()) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if held, err := lock.Acquire(ctx, h.Store.HostLock()); err == nil {
		held.Release()
	}
}

// LockWait returns the context for waiting for a lock, which lockTimeout bounds.
func (h *Host) LockWait(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, h.options.LockTimeout)
}

func (h *Host) acquire(ctx context.Context, path, what string) (*lock.Lock, error) {
	// A lock is nearly always free, and setting a timer wakes another thread.
	if held, err := lock.Try(path); !errors.Is(err, lock.ErrHeld) {
		return held, cnierr.IO.Wrap(err)
	}
	ctx, cancel := h.LockWait(ctx)
	defer cancel()
	start := time.Now()
	held, err := lock.Acquire(ctx, path)
	if errors.Is(err, lock.ErrHeld) {
		return nil, fmt.Errorf("gave up on %s after %s: %w; try again, or raise lockTimeout",
			what, time.Since(start).Round(time.Millisecond), err)
	}
	return held, cnierr.IO.Wrap(err)
}

// Cleanup returns a context for work that must go on after ctx has ended.
func (h *Host) Cleanup(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), h.options.CleanupTime())
}

// Tolerate logs an error that must not fail the call. A call may meet one fault in several
// transactions, and logs it once. It is safe for concurrent use.
func (h *Host) Tolerate(what string, err error) {
	if err == nil {
		return
	}
	message := cnierr.Message(err)
	if _, repeated := h.warned.LoadOrStore(what+message, true); !repeated {
		h.Log.Warn(what, "error", message)
	}
}

// NFT returns the handle's connection to nftables, for a feature that reads its own tables.
func (h *Host) NFT() *nft.Conn { return &h.nft }

// started is as near to the start of the process as a package can get.
var started = time.Now()

// Reached logs the end of a phase, so that a debug log shows where time goes.
func (h *Host) Reached(phase string) { h.Log.Debug(phase, "after", time.Since(started)) }
