package reconcile

import (
	"context"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/feature/cluster/overlay"
	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// syncers is how a comparison treats the kernel: it mends it, or only looks.
type syncers struct {
	rules func(firewall.Syncer, context.Context, model.Rules) (firewall.Report, error)
	links func(model.Links) hostnet.Report
	// mends says that the kernel changes, so that a second look must confirm it.
	mends bool
}

var (
	look = syncers{firewall.Syncer.Diff, hostnet.Diff, false}
	mend = syncers{firewall.Syncer.Apply, hostnet.Apply, true}
)

// backends returns their syncers. admin is what is known of the admin chains.
func (t *tx) backends(admin []model.AdminChain) map[model.Backend]firewall.Syncer {
	return map[model.Backend]firewall.Syncer{model.NFTables: nftables.Syncer{Conn: &t.nft}, model.IPTables: iptables.Syncer{Thorough: t.Thorough, Admin: admin}}
}

// Compare finds what Update would mend. It changes nothing and takes no lock, so a
// call under way can look like drift.
func (h *Host) Compare(ctx context.Context) (Contents, *Outcome, error) {
	defer h.nft.Close()
	contents, err := h.Contents()
	if err != nil {
		return contents, nil, err
	}
	t := &tx{Host: h} // the kernel is compared with the policies in force, not with their files
	after, err := t.edited(ctx, contents.Snapshot)
	if err != nil {
		return contents, nil, err
	}
	t.Thorough = true
	out := t.compare(ctx, contents.Snapshot, after, look)
	out.addDrift(h.changedPolicies(contents.Domains))
	return contents, out, nil
}

// converge makes the kernel match after.
func (t *tx) converge(ctx context.Context, before, after desired.Snapshot) *Outcome {
	out := t.compare(ctx, before, after, mend)
	if out.policyErr == nil {
		out.endErr = t.finishPolicies(out)
	}
	for _, drift := range out.Drift {
		t.Log.Info("mended", "problem", drift.Kind, "what", drift.What)
	}
	t.Tolerate("cannot reconcile the host", out.Err())
	if len(out.switched) > 0 {
		t.Tolerate("cannot note the changed sysctls", t.Store.AddSwitched(out.switched))
	}
	if lost, unzoned := t.noteLostRules(out), t.noteZoning(out); lost || unzoned {
		out.stamp = stamp{} // every call looks, until one has seen to what is due
	}
	return out
}

// remember leaves a digest of a comparison, for the next call's fast path.
func (t *tx) remember(out *Outcome) {
	if out.endErr != nil {
		return
	}
	digest := &ledger.Digest{Stamp: out.stamp.String(), Links: out.State.Shared().Links, Firewalld: out.firewalld}
	digest.Indexes = linkIndexes(digest.Links)
	for _, rec := range out.Snapshot.Attachments {
		digest.Add(rec)
	}
	for _, other := range slices.Concat(out.Firewall.Stock, out.Firewall.OrphanPorts) {
		digest.AddStock(other.Addrs, other.Mappings)
	}
	if addrs := out.withoutRecord(); len(addrs) > 0 {
		digest.AddStock(addrs, nil)
	}
	t.lastStamp = out.stamp
	t.Tolerate("cannot cache the host's state", t.Store.PutDigest(digest))
}

// compare goes through the host in an order in which route_localnet is never on
// without its guard: unused links, then the rules, then the links that are wanted.
func (t *tx) compare(ctx context.Context, before, after desired.Snapshot, sync syncers) *Outcome {
	after = t.WithRemote(after)
	out := &Outcome{Snapshot: after, State: desired.Of(after), Drift: changedFiles(before.Domains, after.Domains)}
	out.State.Rules.Members = memberAddrs(before)
	out.AdminChains, out.mending = t.Store.AdminChains(), sync.mends
	idle := len(after.In(model.Adding, model.Attached)) == 0
	if t.Disown != nil {
		out.disowned = slices.DeleteFunc(before.InForce(), func(n model.Network) bool { return !t.Disown(n) })
	}
	vacancy := newVacancy(ctx, after, out.disowned...)
	unused, guarded := t.claim(before, out.State, vacancy, sync.mends)
	out.addLinks(sync.links(model.Links{Unused: unused}))
	t.syncOverlay(out, sync, overlay.Syncer.Prune)
	out.State.Rules.Guards = vacancy.withFormerGuards(out.State.Rules, guarded)

	forwarding := out.State.Links
	forwarding.Idle = idle
	out.State.Rules.Transit, out.transitErr = t.closedTransit(ctx, forwarding, sync.mends)
	out.leaveTransit = out.transitErr != nil
	t.syncRules(ctx, out, vacancy, sync)
	if len(sealedFamilies(out.AdminChains)) > 0 {
		out.stamp = stamp{} // every call tries again, and no ADD takes the fast path past its error
	}

	// A network whose rules are not in place gets no links.
	unguarded := func(n model.Network) bool { return out.rulesErrs[n.Backend] != nil }
	links := out.State.Links
	if len(out.rulesErrs) > 0 {
		guarded := after.WithoutNetworks(unguarded).WithoutAttachments(func(rec *model.Attachment) bool { return unguarded(rec.Network) })
		links = desired.Of(guarded).Links
	}
	// A veth or route goes wrong by itself too seldom to look at each one every time.
	if t.linksHold && !t.Thorough {
		own := desired.Of(after.WithoutAttachments(func(rec *model.Attachment) bool { return rec != t.Put || unguarded(rec.Network) }))
		links.Veths, links.Routes = own.Links.Veths, own.Links.Routes
	}
	if out.transitErr != nil || ctx.Err() != nil { // forwarding must not come before the rules that limit it
		links.Forward4, links.Forward6 = false, false
	}
	links.Idle = idle
	links.SubnetRoutes = t.Thorough
	out.addLinks(sync.links(links))
	t.syncOverlay(out, sync, overlay.Syncer.Sync)
	for _, rec := range after.In(model.Attached) {
		if rec.RulesLost {
			out.addDrift([]model.Drift{{Kind: model.Missing, What: "rules that stock plugins write for " + rec.String()}})
		}
	}
	return out
}

// claim brings the claims on the host's links up to want, and returns what is unused, and
// the links that are or were to be guarded.
func (t *tx) claim(before desired.Snapshot, want desired.State, vacancy vacancy, store bool) (model.Unused, []model.LinkPattern) {
	stored := t.Store.Owned()
	var old model.Owned
	if stored != nil {
		old = *stored
	} else { // an earlier release kept none
		state := desired.Of(before)
		old.Bridges, old.Guarded = state.Links.Bridges, linksOf(state.Rules.Guards)
		for _, link := range state.Links.HostLinks {
			old.HostLinks = append(old.HostLinks, link.Name)
		}
	}
	old.Bridges = slices.DeleteFunc(slices.Clone(old.Bridges), func(b model.Bridge) bool { return vacancy.disownsBridge(b.Name) })
	claims, unused, err := hostnet.UpdateOwned(old, want.Links, vacancy.proved)
	if err != nil {
		t.Tolerate("cannot look for unused links", err)
		return model.Unused{}, old.Guarded
	}
	claims.Guarded = append(linksOf(want.Rules.Guards), vacancy.formerGuards(old.Guarded, want.Rules.Guards)...)
	if store && (stored == nil || !reflect.DeepEqual(claims, *stored)) {
		t.Tolerate("cannot store the claims on links", t.Store.PutOwned(claims))
	}
	return unused, claims.Guarded
}

// LeftBridge reports whether a bridge of rec's is waiting for its last container to go.
func (h *Host) LeftBridge(rec *model.Attachment) bool {
	claims := h.Store.Owned()
	return claims != nil && slices.ContainsFunc(claims.Occupied, func(name string) bool {
		return slices.Contains(rec.Network.Guarded, model.LinkPattern(name)) ||
			slices.ContainsFunc(rec.Network.Links.Bridges, func(b model.Bridge) bool { return b.Name == name })
	})
}
