package attach

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"nomad-bridge-cni/internal/lease"
	"nomad-bridge-cni/internal/model"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/ledger"
)

// DriftKind is the way in which the host differs from what the records ask for:
// a model.DriftKind, a hostnet.Kind, or one of the constants.
type DriftKind string

// The kinds of drift that concern neither rules nor links.
const (
	DriftLease      DriftKind = "lease"
	DriftUnfinished DriftKind = "unfinished"
)

// Drift is one difference between the host and the records.
type Drift struct {
	Kind DriftKind `json:"kind"`
	What string    `json:"what"`
}

// Roster is what the ledger knows, and who of it lives.
type Roster struct {
	// Live is newest first. Pending have a call under way, or one that died.
	Live, Dead, Pending []*ledger.Record
	Damaged             []ledger.Key
	// Networks are the descriptions in force, the latest ones first.
	Networks []ledger.Network
}

// Inspection is a Roster compared with the kernel.
type Inspection struct {
	Roster
	Drift []Drift
	// Rules is what the firewall should hold.
	Rules model.Rules
	// Stock are containers that have stock rules and no running record.
	Stock []firewall.StockContainer
	// Err is why some of the kernel's state could not be compared.
	Err error
}

// Roster reads the ledger. It changes nothing.
func (e *Engine) Roster() (Roster, error) {
	w, err := e.readWorld()
	return w.roster(), err
}

func (w *world) roster() Roster {
	return Roster{Live: w.live, Dead: w.dead, Pending: w.pending, Damaged: w.damaged, Networks: w.descriptions()}
}

// Inspect finds what Repair would mend. It changes nothing and takes no lock, so
// a call under way can look like drift: only what two looks agree on counts.
func (e *Engine) Inspect(ctx context.Context) (*Inspection, error) {
	out, err := e.inspect(ctx)
	if err != nil {
		return nil, err
	}
	drift := e.driftOf(out)
	if len(drift) > 0 {
		if out, err = e.inspect(ctx); err != nil {
			return nil, err
		}
		again := e.driftOf(out)
		drift = slices.DeleteFunc(drift, func(d Drift) bool { return !slices.Contains(again, d) })
	}
	return &Inspection{Roster: out.roster(), Drift: drift, Rules: out.state, Stock: out.unowned, Err: out.err()}, nil
}

func (e *Engine) driftOf(out *outcome) []Drift {
	drift := slices.Concat(out.drift(), out.lostLeases())
	for _, rec := range e.unfinished(out.world) {
		drift = append(drift, unfinishedDrift(rec))
	}
	return drift
}

func unfinishedDrift(rec *ledger.Record) Drift {
	return Drift{DriftUnfinished, "a call for " + rec.String() + " did not finish"}
}

func (o *outcome) drift() (drift []Drift) {
	for _, change := range o.rules.Drift {
		if d := (Drift{DriftKind(change.Kind), change.What}); !slices.Contains(drift, d) {
			drift = append(drift, d)
		}
	}
	for _, change := range o.links {
		drift = append(drift, Drift{DriftKind(change.Kind), change.What})
	}
	return drift
}

// lostLeases finds running containers whose addresses host-local could give out again.
func (w *world) lostLeases() (drift []Drift) {
	for _, rec := range w.live {
		for _, pool := range rec.Network.Pools {
			for _, addr := range rec.Addrs() {
				if pool.Dir == "" || !pool.Ranges.Leases(addr) {
					continue
				}
				if held, _ := lease.Dir(pool.Dir).Read(addr); held.ContainerID == "" {
					drift = append(drift, Drift{DriftLease, fmt.Sprintf("%s has lost its lease of %s", rec, addr)})
				}
			}
		}
	}
	return drift
}

// unfinished returns the pending records on which no call is at work.
func (e *Engine) unfinished(w *world) []*ledger.Record {
	return slices.DeleteFunc(slices.Clone(w.pending), func(rec *ledger.Record) bool {
		return taken(e.Store.AttachmentLock(rec.Key())) || !e.Store.Has(ledger.Pending, rec.Key())
	})
}

// taken reports whether someone holds a lock. Unlike lock.Try, it creates no file.
func taken(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	return unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB) != nil
}

// Repair restores the host's side of every running container, and returns what
// was wrong. It goes on past errors.
func (e *Engine) Repair(ctx context.Context) (mended []Drift, err error) {
	if err := e.Store.Create(); err != nil {
		return nil, err
	}
	err = e.locked(ctx, func(h *host) error {
		out, err := h.reconcile(ctx, pass{thorough: true})
		if err != nil {
			return err
		}
		mended, err = slices.Concat(out.drift(), out.lostLeases()), out.err()
		seen := map[string]bool{}
		for _, rec := range out.live {
			if err = errors.Join(err, h.restoreLeases(ctx, rec)); !seen[rec.Network.Revision] {
				seen[rec.Network.Revision], err = true, errors.Join(err, h.mendLeases(ctx, rec.Network))
			}
		}
		return err
	})
	// Running containers come first, since this may wait for delegates.
	finished, sweepErr := e.finishAll(ctx)
	for _, rec := range finished {
		mended = append(mended, unfinishedDrift(rec))
	}
	return mended, errors.Join(err, sweepErr)
}

// finishAll is sweep for a caller that has time and wants to know: it does not
// rest after a failure, and returns what it undid.
func (e *Engine) finishAll(ctx context.Context) (finished []*ledger.Record, err error) {
	pending, _, err := e.Store.All(ledger.Pending)
	for _, rec := range pending {
		// One hung delegate must not use up the time of all the rest.
		one, cancel := context.WithTimeout(ctx, cleanupTime)
		done, finishErr := e.finish(one, rec.Key())
		cancel()
		if err = errors.Join(err, finishErr); done && finishErr == nil {
			finished = append(finished, rec)
		}
	}
	return finished, err
}
