package duty

import (
	"context"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/nomad/conflist"
)

const (
	// AgentName is the program's.
	AgentName = "nomad-bridge-agent"
	// AgentLock is held while an agent runs. It is outside the ledger's directory, which
	// may be deleted meanwhile.
	AgentLock = "/run/" + AgentName + ".lock"
)

// AgentRuns reports whether this host has a running agent.
func AgentRuns() bool { return ledger.Held(AgentLock) }

// Duty runs until ctx ends. An error before that ends the agent.
type Duty func(ctx context.Context) error

// Bringer is a feature with duties of its own.
type Bringer interface {
	// Duties is called once, before the agent says that it is ready. It must not block.
	Duties(Agent) []Duty
}

// EarlyBringer is a feature with duties that cannot wait for the agent's first repair.
type EarlyBringer interface {
	// EarlyDuties is called once, after Bringer.Duties and before any other program is run. It must not block.
	EarlyDuties(Agent) []Duty
}

// InputWatcher is a feature whose part of the desired state comes from the operator's files.
type InputWatcher interface {
	// InputChanged reports whether a repair would read something else than the ledger has.
	// The agent asks at every interval, and then sweeps however quiet the host is.
	InputChanged(*reconcile.Host) bool
}

// Agent is what a duty gets of the process around it. It is safe for concurrent use.
type Agent struct {
	Store ledger.Store
	Log   *slog.Logger
	// Features are all that the program lists.
	Features reconcile.Features
	// Interval is how often the operator wants the configuration to be read again.
	Interval time.Duration
	// Locate reads Nomad's configuration again.
	Locate func() conflist.Locations
	// Work runs f with a fresh handle on the host. If f hangs, /healthz fails with a
	// reason that names what, and the watchdog is no longer fed.
	Work func(ctx context.Context, what string, f func(context.Context, *reconcile.Host))
	// SetHealth makes /healthz fail with a fault of what, until it is called for that with nil. The
	// watchdog is still fed, since the next process would have the same fault.
	SetHealth func(what string, fault error)
	// Activity returns a number that stays the same while nothing happens on the host.
	Activity func() uint64
	// NoteActivity changes that number, so that the metrics and doctor's findings are renewed.
	NoteActivity func()
}

// Reloads returns a channel that has a value after each SIGHUP from now on.
func Reloads() <-chan struct{} {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGHUP)
	reloads := make(chan struct{}, 1)
	go func() {
		for range signals {
			pace.Wake(reloads)
		}
	}()
	return reloads
}
