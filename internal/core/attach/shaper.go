package attach

import (
	"context"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/host/guard"
	"nomad-bridge-cni/internal/host/helper"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// shaperTime is how long a guard waits for a later plugin's qdisc. That is short if it may never come.
var shaperTime = map[conflist.Shaping]time.Duration{conflist.Shaped: 2 * time.Minute, conflist.ShapedOnRequest: 5 * time.Second}

// noteShaper notes on each veth that may get a guard whether a later plugin needs its place for a
// qdisc. A runtime does not tell, so this reads the conflist on disk. Such veths are ptp's, and the
// ports of the bridges in filtered.
func (a *addition) noteShaper(rec *model.Attachment, filtered []string) {
	var guarded []*model.Veth
	for _, iface := range rec.Interfaces {
		for i, veth := range iface.Veths {
			if veth.Bridge == "" || slices.Contains(filtered, veth.Bridge) {
				guarded = append(guarded, &iface.Veths[i])
			}
		}
	}
	hasConflist := rec.Note == nil // Otherwise the caller has put the configuration together itself.
	if len(guarded) == 0 || !hasConflist {
		return
	}
	where := conflist.Locate(conflist.LocationFlags{}, a.getenv)
	where.Schema = a.Features.Schema()
	shaping := where.ShapingOf(rec.Network.Name)
	shaper := model.Shaper{Possible: shaping != conflist.Unshaped}
	if wait := shaperTime[shaping]; wait > 0 {
		shaper.DueBy = ledger.Now() + wait
	}
	for _, veth := range guarded {
		veth.Shaper = shaper
	}
}

// getenv reads the environment that the runtime has given the call.
func (a *addition) getenv(name string) string {
	for _, entry := range a.Plugins.Env {
		if value, found := strings.CutPrefix(entry, name+"="); found {
			return value
		}
	}
	return ""
}

// followShaper starts a process that runs GuardAfterShaper, if a guard has had to wait.
func (a *addition) followShaper(rec *model.Attachment) {
	if slices.ContainsFunc(desired.OwnLinks(rec).Veths, guard.WaitsForShaper) {
		a.Tolerate("the container's guard must wait for the next repair", helper.StartFollower(rec.Key(), a.Plugins.Env))
	}
}

// GuardAfterShaper waits until a later plugin has shaped an attachment's veths, and then guards them.
func GuardAfterShaper(ctx context.Context, h *reconcile.Host, key model.Key) error {
	rec, err := h.Store.Get(ledger.Ready, key)
	if rec == nil {
		return err
	}
	for _, veth := range desired.OwnLinks(rec).Veths {
		guard.AwaitShaper(ctx, veth)
	}
	_, err = h.Update(ctx, reconcile.CompareThoroughly{})
	return err
}
