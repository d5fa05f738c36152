package attach

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/firewall"
	"nomad-bridge-cni/internal/firewall/iptables"
	"nomad-bridge-cni/internal/firewall/nftables"
	"nomad-bridge-cni/internal/hostnet"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/rtnl"
	"nomad-bridge-cni/pkg/chain"
)

// host is the engine while it holds the host lock.
type host struct {
	*Engine
	// digest is nil if there was none and nothing has been reconciled yet.
	digest *ledger.Digest
	// seen is the stamp that rulesHold refers to.
	seen stamp
	// rulesHold and linksHold say that the kernel is still as the digest has it.
	rulesHold, linksHold bool
}

// survey finds out cheaply whether anything has changed behind our back.
func (e *Engine) survey() *host {
	h := &host{Engine: e, digest: e.Store.Digest()}
	if h.digest == nil {
		return h
	}
	h.seen = e.stamp()
	h.rulesHold = h.seen.valid && h.seen.String() == h.digest.Stamp
	h.linksHold = maps.Equal(h.digest.Links, linkIndexes(h.digest.Host))
	// One look at the links' settings serves a whole call, unless they were made anew.
	if h.linksHold && (e.soundLinks == nil || !maps.Equal(e.soundLinks, h.digest.Links)) {
		drift, err := hostnet.Sync(h.digest.Host, true)
		if h.linksHold = err == nil && len(drift) == 0; h.linksHold {
			e.soundLinks = h.digest.Links
		}
	}
	return h
}

func (h *host) settled() bool { return h.rulesHold && h.linksHold }

// stamp identifies a state of the whole ruleset, other programs' rules included.
type stamp struct {
	valid      bool
	generation uint32
	legacy     uint64
}

func (s stamp) String() string {
	if !s.valid {
		return ""
	}
	return fmt.Sprintf("%d-%d-%x", rtnl.HostInode(), s.generation, s.legacy)
}

func (e *Engine) stamp() stamp {
	generation, err := e.nft.Generation()
	legacy, legacyErr := iptables.Stamp(context.TODO())
	return stamp{(err == nil || nftables.Absent(err)) && legacyErr == nil, generation, legacy}
}

func linkIndexes(state model.Links) map[string]int {
	var names []string
	for _, bridge := range state.Bridges {
		names = append(names, bridge.Name)
	}
	for _, link := range state.HostLinks {
		names = append(names, link.Name)
	}
	indexes := map[string]int{}
	for _, name := range names {
		if device, _ := rtnl.Host.LinkNamed(name); device != nil {
			indexes[name] = device.Index
		}
	}
	return indexes
}

func (h *host) saveDigest() {
	h.tolerate("cannot cache the host's state", h.Store.PutDigest(h.digest))
}

// publish makes rec a ready attachment, and the kernel match.
func (h *host) publish(ctx context.Context, rec *ledger.Record, replaced *ledger.Record) (firewall.Forwards, error) {
	stored := h.Store.Network(rec.Network.Name)
	if rec.Network.DropIn = len(rec.DropIn) > 0; rec.Network.DropIn {
		rec.Network.Companions = rec.DropIn[1:]
	}
	known := rec.Network.Equal(stored) && h.digest != nil && !slices.ContainsFunc(rec.Network.Host.HostLinks, func(l model.HostLink) bool {
		return h.digest.Links[l.Name] == 0
	})
	if err := h.Store.DeleteDigest(); err != nil {
		return nil, err
	}
	if err := h.Store.Put(ledger.Ready, rec); err != nil {
		return nil, err
	}
	if known && h.arrivesAlone(rec) && (replaced == nil || (h.alone(replaced) && len(replaced.Ports.Mappings) == 0)) {
		entry, after := entryOf(rec, true), publicationsOf(rec)
		if _, err := hostnet.Sync(hostStateOf(model.Links{}, rec), false); err != nil {
			return nil, err
		}
		if h.move(ctx, rec, nil, after, &entry) {
			return firewall.Resolve(after), nil
		}
	}

	pass := pass{subject: rec}
	if replaced != nil && len(replaced.Ports.Mappings) > 0 {
		pass.departures = []model.Removal{{Owner: rec.Owner()}}
	}
	// A record of an earlier revision must not bring that back.
	if !known && (stored == nil || stored.Revision == rec.Network.Revision) {
		if err := h.Store.PutNetwork(rec.Network); err != nil {
			return nil, err
		}
	}
	out, err := h.reconcile(ctx, pass)
	if err != nil {
		return nil, err
	}
	if rivals := out.rivals(rec); len(rivals) > 0 && rec.Order != 0 {
		for _, r := range rivals {
			h.warn(rec, `took host port %s from %s; set "portConflict": "refuse" to fail instead`, r.mapping, r.owner)
		}
		h.tolerate("cannot store a warning", h.Store.Put(ledger.Ready, rec))
	}
	return out.forwards(), out.errFor(rec.Network)
}

// withdraw takes rec off the Ready shelf, and its rules and routes out of the
// kernel.
func (h *host) withdraw(ctx context.Context, rec *ledger.Record) error {
	if err := h.Store.DeleteDigest(); err != nil {
		return err
	}
	if err := h.Store.Delete(ledger.Ready, rec.Key()); err != nil {
		return err
	}
	var err error
	if !h.leavesAlone(rec) || !h.move(ctx, rec, h.published(rec), nil, nil) {
		departure := model.Removal{Owner: rec.Owner(), Stock: rec.Stock, Addrs: rec.Addrs()}
		var out *outcome
		if out, err = h.reconcile(ctx, pass{subject: rec, departures: []model.Removal{departure}}); err != nil {
			return err
		}
		err = out.errLeaving(rec)
	}
	holders := h.digest.Holders(rec.Network.Name)
	if slices.ContainsFunc(rec.Addrs(), func(addr netip.Addr) bool { return holders[addr] != "" }) {
		// The stock firewall plugin would take the successor's rules for its own.
		rec.Steps = slices.DeleteFunc(rec.Steps, func(s chain.Step) bool { return s.Type == config.TypeFirewall })
	}
	for _, route := range hostStateOf(model.Links{}, rec).Routes {
		if _, reused := holders[route.To]; !reused && err == nil {
			err = hostnet.RemoveRoute(route)
		}
	}
	return err
}
