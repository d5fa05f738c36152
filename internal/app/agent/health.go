package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"

	"nomad-bridge-cni/internal/linux/pace"
)

// health knows whether the agent is doing its job.
type health struct {
	mu sync.Mutex
	// deadlines are those of the work under way.
	deadlines map[string]time.Time
	// failure is why the latest repair has left the host out of order.
	failure error
	// faults are what the features' duties have reported, by what each is about.
	faults map[string]error
}

// begin notes the start of work whose context ends after limit. It counts as hung a minute after that.
func (h *health) begin(what string, limit time.Duration) (end func()) {
	const cleanup = time.Minute
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.deadlines == nil {
		h.deadlines = map[string]time.Time{}
	}
	h.deadlines[what] = time.Now().Add(limit + cleanup)
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		delete(h.deadlines, what)
	}
}

func (h *health) repaired(failure error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.failure = failure
}

// set notes a duty's fault, or its end for nil.
func (h *health) set(what string, fault error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if fault == nil {
		delete(h.faults, what)
		return
	}
	if h.faults == nil {
		h.faults = map[string]error{}
	}
	h.faults[what] = fmt.Errorf("%s: %w", what, fault)
}

// hung reports work that no context can end, as in a system call on a dead mount.
func (h *health) hung() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	for what, deadline := range h.deadlines {
		if time.Now().After(deadline) {
			return fmt.Errorf("the %s hangs", what)
		}
	}
	return nil
}

func (h *health) err() error {
	hung := h.hung()
	h.mu.Lock()
	defer h.mu.Unlock()
	all := []error{hung, h.failure}
	for _, what := range slices.Sorted(maps.Keys(h.faults)) {
		all = append(all, h.faults[what])
	}
	return errors.Join(all...)
}

// feedWatchdog stops while work hangs, so that systemd starts the agent anew. A repair
// that fails is no reason: the next process would fail alike.
func (a *agent) feedWatchdog(ctx context.Context) error {
	period, err := daemon.SdWatchdogEnabled(false)
	if period == 0 {
		return err
	}
	pace.Runner{Period: period / 3}.Run(ctx, func(bool) pace.Next {
		if err := a.health.hung(); err != nil {
			a.warn("no longer feeding the watchdog", err)
		} else {
			a.notify(daemon.SdNotifyWatchdog)
		}
		return pace.Next{}
	})
	return nil
}

// notify does nothing unless systemd listens.
func (a *agent) notify(state string) {
	_, err := daemon.SdNotify(false, state)
	a.warn("cannot notify systemd", err)
}
