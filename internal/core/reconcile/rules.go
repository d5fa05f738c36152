package reconcile

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
)

// syncRules goes on until a round finds nothing to do, and keeps the stamp from just
// before that one: only then is it known what the stamp stands for.
func (t *tx) syncRules(ctx context.Context, out *Outcome, vacancy vacancy, sync syncers) {
	const rounds = 5
	want := out.State.Rules
	for i := range rounds {
		before := t.readStamp(ctx)
		// A policy comes before the rules that let anyone in.
		var tables PolicyReport
		tables, out.policyErr = sync.policy(ctx, &t.nft, want)
		out.Policy.merge(tables)
		out.addDrift(tables.Drift)
		rewrotePolicy := sync.mends && tables.Outdated && out.policyErr == nil
		if rewrotePolicy && i == 0 {
			continue // another round is certain, and can do the rest
		}
		var round firewall.Report
		if t.clustered(want) {
			round.Drift, out.clusterErr = sync.cluster(ctx, &t.nft, want.Meshes)
		}
		round.Drift = append(round.Drift, t.syncTransit(ctx, out, want, sync)...)
		if sync.mends {
			round.Merge(t.restoreAdminChains(ctx, out))
		}
		want.Sealed = sealedFamilies(out.AdminChains)
		round.Merge(t.syncBackends(ctx, out, want, sync))
		out.addRules(round)
		vacant := slices.DeleteFunc(slices.Clone(round.Orphans), func(prefix netip.Prefix) bool { return !vacancy.proved(prefix) })
		inPlace := slices.DeleteFunc(slices.Clone(want.Guards), func(g model.Guard) bool { return out.rulesErrs[g.Backend] != nil })
		unguarded := vacancy.needlessGuards(round.OrphanGuards, inPlace, len(vacant) < len(round.Orphans))
		want.Vacant, want.Unguarded = append(want.Vacant, vacant...), append(want.Unguarded, unguarded...)
		released := len(vacant)+len(unguarded) > 0
		// The iptables backend has made its own second tries.
		failed := cmp.Or(out.rulesErrs[model.NFTables], out.policyErr, out.clusterErr, out.transitErr) != nil
		again := released || (sync.mends && (len(round.Drift)+len(tables.Drift) > 0 || failed))
		switch {
		case ctx.Err() != nil || out.rulesErrs[model.IPTables] != nil:
			return
		case !again && !round.Unread:
			out.stamp = before
			return
		case !again || (!released && len(round.Lost) > 0):
			return
		}
	}
}

// syncBackends is one round for the networks' own rules.
func (t *tx) syncBackends(ctx context.Context, out *Outcome, want model.Rules, sync syncers) (round firewall.Report) {
	out.rulesErrs, out.removalErrs = map[model.Backend]error{}, map[model.Backend]error{}
	for _, backend := range []model.Backend{model.NFTables, model.IPTables} {
		report, err := sync.rules(t.backends(out.AdminChains)[backend], ctx, want)
		round.Merge(report)
		if backend == model.IPTables {
			t.noteAdminChains(out, report.Admin, sync.mends)
		}
		out.removalErrs[backend] = err
		if err = errors.Join(err, report.Fault); err != nil {
			out.rulesErrs[backend] = err
		}
	}
	return round
}
