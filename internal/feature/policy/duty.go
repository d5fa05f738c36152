package policy

import (
	"context"
	"fmt"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// quietAttempts is how many attempts may fail before the log hears of it. They take about three
// seconds, in which another feature may still be fetching the policy's file.
const quietAttempts = 5

// Duties implements duty.Bringer. When the agent starts, and at each reload, it does what
// `policy apply` does. It also collects the flows.
func (Feature) Duties(a duty.Agent) []duty.Duty {
	reloads := duty.Reloads()
	return []duty.Duty{collectRegularly(a), func(ctx context.Context) error {
		r := &reload{Agent: a}
		pace.Runner{Wake: reloads}.Run(ctx, func(reloaded bool) pace.Next {
			if reloaded {
				r = &reload{Agent: a}
			}
			return r.attempt(ctx)
		})
		return nil
	}}
}

// reload is the work that one start or reload of the agent asks for.
type reload struct {
	duty.Agent
	// faults are those of the latest attempt that could read the files. Once there are some, only
	// their networks are tried again, so an edit of another one waits for its own reload.
	faults []networkFault
	// failures counts the attempts so far, and logged has what the log has been told of them.
	failures int
	logged   []string
}

// attempt brings the operator's files into force, and plans another attempt unless all of them are.
func (r *reload) attempt(ctx context.Context) pace.Next {
	var err error
	r.Work(ctx, "reload of the policy", func(ctx context.Context, h *reconcile.Host) { err = r.apply(ctx, h) })
	if err == nil && len(r.faults) == 0 {
		return pace.Next{}
	}
	if r.failures >= quietAttempts && ctx.Err() == nil {
		r.warnOnce(err)
		for _, fault := range r.faults {
			r.warnOnce(fmt.Errorf("network %s: %w", fault.network, fault.err))
		}
	}
	pause := pace.Backoff{First: 100 * time.Millisecond, Longest: 5 * time.Second}.Pause(r.failures)
	r.failures++
	return pace.Next{Due: time.Now().Add(pause)}
}

func (r *reload) apply(ctx context.Context, h *reconcile.Host) error {
	where := r.Locate()
	if err := where.RequireConflistDirs(); err != nil {
		return err
	}
	conflists, err := where.Conflists()
	if err != nil {
		return err
	}
	configured := where.Configuration(conflists)
	in, err := readIntent(ctx, h, configured, func(network string) bool {
		return r.isOutstanding(network) && !hasLostSettings(h, configured, network)
	})
	if err != nil {
		return err
	}
	before := storedPart(h.Store)
	r.faults = applyWhatCan(ctx, h, in)
	r.logChanges(before, storedPart(h.Store))
	return nil
}

// hasLostSettings reports whether a network's settings file is missing or empty. That may be an
// accident, and so may a restart of the agent, so only `policy apply` takes it for the end of a policy.
func hasLostSettings(h *reconcile.Host, configured conflist.Configuration, network string) bool {
	stored := h.Store.Network(network)
	if stored == nil || configOf(configured.Files, network) != nil {
		return false
	}
	settings := configured.SettingsOf(*stored)
	return settings != nil && settings.Absent
}

func (r *reload) isOutstanding(network string) bool {
	return len(r.faults) == 0 || slices.ContainsFunc(r.faults, func(f networkFault) bool { return f.network == network })
}

func (r *reload) warnOnce(err error) {
	if err == nil {
		return
	}
	message := cnierr.Message(err)
	if !slices.Contains(r.logged, message) {
		r.logged = append(r.logged, message)
		r.Log.Warn("cannot apply the policy; trying again", "error", message)
	}
}

// logChanges tells of each network whose policy has begun, changed or ended.
func (r *reload) logChanges(before, after Part) {
	for _, network := range model.Union(before.networks(), after.networks()...) {
		old := before.RealmOf(network)
		now := after.RealmOf(network)
		switch {
		case now == nil:
			r.Log.Info("ended a policy", "network", network, "file", old.File)
		case old == nil || old.File != now.File || old.Text != now.Text:
			r.Log.Info("applied a policy", "network", network, "file", now.File)
		default:
			continue
		}
		r.NoteActivity()
	}
}

// InputChanged implements duty.InputWatcher. It has the agent sweep when a policy file has a valid
// text that is not in force.
func (Feature) InputChanged(h *reconcile.Host) bool {
	return slices.ContainsFunc(storedPart(h.Store).Realms, func(d StoredRealm) bool {
		text, err := readValid(d)
		return len(d.Networks) > 0 && err == nil && text != d.Text
	})
}

// CheckPolicy validates a policy's text, for a feature that fetches policies from elsewhere.
func (Feature) CheckPolicy(text string) error {
	_, err := spec.Parse(text)
	return err
}
