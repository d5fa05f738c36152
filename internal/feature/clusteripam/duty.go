package clusteripam

import (
	"context"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad/conflist"
)

const (
	// glancePeriod is the time between two reads of a marker. A blocking query would not do, since a
	// restore does not end one.
	glancePeriod = 4 * time.Second
	// reviewTime is how long the agent gives the review of one network.
	reviewTime = 30 * time.Second
)

// reviewPauses follow reviews that have failed. The first few are short, since a review may only be waiting
// for another node's.
var reviewPauses = pace.Backoff{First: glancePeriod / 4, Longest: time.Minute}

// Feature gives the agent the duty to write the node's leases back after a restore.
type Feature struct{ reconcile.Stateless }

// Duties implements duty.Bringer.
func (Feature) Duties(a duty.Agent) []duty.Duty {
	reloads := duty.Reloads()
	return []duty.Duty{func(ctx context.Context) error {
		w := &watch{Agent: a, faults: map[string]string{}, failed: map[string]failedReviews{}}
		pace.Runner{Wake: reloads}.Run(ctx, func(reloaded bool) pace.Next { return w.run(ctx, reloaded) })
		return nil
	}}
}

// watch looks after the networks that use this plugin.
type watch struct {
	duty.Agent
	// configs are read again at the time renewal.
	configs []*Config
	renewal time.Time
	// open has the networks whose last glance has succeeded, by name.
	open map[string]*Network
	// faults has what the log was last told about each network.
	faults map[string]string
	// failed has the networks whose last review has failed.
	failed map[string]failedReviews
}

// failedReviews are those of one network, in a row.
type failedReviews struct {
	count   int
	last    error
	retryAt time.Time
}

// run glances at each network. On a node that has none, it only reads the conflists now and then.
func (w *watch) run(ctx context.Context, reloaded bool) pace.Next {
	if reloaded {
		clear(w.failed)
	}
	if reloaded || !time.Now().Before(w.renewal) {
		w.readConflists()
	}
	if len(w.configs) == 0 {
		return pace.Next{Due: w.renewal}
	}
	for _, c := range w.configs {
		if !c.Journal.exists() {
			continue
		}
		err := w.glance(ctx, c)
		if ctx.Err() == nil {
			w.report(c.Network, err)
		}
	}
	return pace.Next{Due: time.Now().Add(glancePeriod)}
}

func (w *watch) readConflists() {
	for _, n := range w.open {
		n.Nomad.Close()
	}
	w.open = map[string]*Network{}
	w.renewal = time.Now().Add(w.Interval)
	// Doctor and the sweeps report faulty files.
	files, _ := conflist.Load(w.Features.Schema(), w.Locate().NomadConflistDirs)
	w.configs, _ = networksOf(files)
}

// glance reads the marker from any server, which does not trouble the leader. If that is not the one
// that the node wrote last, it reviews the node's claims.
func (w *watch) glance(ctx context.Context, c *Config) (err error) {
	n := w.open[c.Network]
	if n == nil {
		n, err = Open(c, w.Log)
		if err != nil {
			return err
		}
	}
	err = w.keepInStep(ctx, n)
	if err != nil {
		// The next glance reads the token again, which rebuilt servers will have replaced.
		delete(w.open, c.Network)
		n.Nomad.Close()
		return err
	}
	w.open[c.Network] = n
	return nil
}

func (w *watch) keepInStep(ctx context.Context, n *Network) error {
	failed := w.failed[n.Network]
	if time.Now().Before(failed.retryAt) {
		return failed.last
	}
	inStep, err := isInStep(ctx, n)
	if err != nil {
		return err
	}
	delete(w.failed, n.Network)
	if inStep {
		return nil
	}
	err = w.review(ctx, n)
	if err != nil {
		retryAt := time.Now().Add(reviewPauses.Pause(failed.count))
		w.failed[n.Network] = failedReviews{count: failed.count + 1, last: err, retryAt: retryAt}
	}
	return err
}

func isInStep(ctx context.Context, n *Network) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, glancePeriod)
	defer cancel()
	state, err := n.readMarker(ctx, n.Nomad.AnyServer().Read)
	if err == nil && !state.inStep { // That server may only be behind, or a call may be at work.
		state, err = n.readMarker(ctx, n.Nomad.Read)
	}
	return state.inStep, err
}

func (w *watch) review(ctx context.Context, n *Network) (err error) {
	w.Work(ctx, "review of the cluster IPAM's leases", func(ctx context.Context, _ *reconcile.Host) {
		ctx, cancel := context.WithTimeout(ctx, reviewTime)
		defer cancel()
		n.LAN = newLAN(n.Config, n.Log) // The master may have changed since the last review.
		var changes []string
		changes, err = n.reviewAll(ctx, func() error {
			_, err := n.Settle(ctx)
			return err
		})
		n.logChanges(changes)
	})
	return err
}

// report logs a network's fault, unless it is the one that was logged last.
func (w *watch) report(network string, err error) {
	var fault string
	if err != nil {
		fault = cnierr.Message(err)
	}
	if fault != "" && fault != w.faults[network] {
		w.Log.Warn("cannot make sure that Nomad has this node's leases", "network", network, "error", fault)
	}
	w.faults[network] = fault
}
