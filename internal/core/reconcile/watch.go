package reconcile

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// These tell a process that watches the host whether a transaction is worth its cost.
// They take no lock and read no rule.

// Mark is a state of the ruleset.
type Mark struct {
	// Generation counts nftables transactions. Tables is the stamp of an iptables.Stamper.
	Generation uint32
	Tables     uint64
}

// Covers reports whether m is that state, or a later one.
func (m Mark) Covers(o Mark) bool {
	return m.Tables == o.Tables && (o.Generation == 0 || int32(m.Generation-o.Generation) >= 0)
}

// Mark returns the present one.
func (h *Host) Mark(ctx context.Context) Mark {
	defer h.nft.Close()
	s := h.readStamp(ctx)
	return Mark{s.generation, s.iptables}
}

// Verified returns the last in which any process has found the rules in order.
func (h *Host) Verified() (m Mark, ok bool) {
	digest := h.Store.Digest()
	if digest == nil {
		return m, false
	}
	_, err := fmt.Sscanf(digest.Stamp, stampFormat, new(uint64), &m.Generation, &m.Tables)
	return m, err == nil
}

// Busy reports whether a call or a command is at work.
func (h *Host) Busy() bool {
	entries, _ := os.ReadDir(h.Store.LockDir()) // none before the first call
	return slices.ContainsFunc(entries, func(e os.DirEntry) bool { return ledger.Held(h.Store.AttachmentLock(model.Key(e.Name()))) }) ||
		ledger.Held(h.Store.HostLock())
}

// Unchanged reports whether the shared links and the sysctls are as the last transaction left them,
// and whether those attachments are alive, with their veths and routes in place. It is false if there
// is nothing to go by.
func (h *Host) Unchanged(keys ...model.Key) bool {
	digest := h.Store.Digest()
	if digest == nil {
		return false
	}
	digest.Links.Idle = len(digest.Sample(nil, nil)) == 0
	if !linksHold(digest) {
		return false
	}
	if len(keys) == 0 {
		return true
	}
	var running []*model.Attachment
	for _, key := range keys {
		rec, _ := h.Store.Get(ledger.Ready, key)
		if rec == nil || !digest.Attached(key) {
			continue
		}
		if liveness.Of(rec) == liveness.Gone {
			return false
		}
		running = append(running, rec)
	}
	want := desired.OwnLinks(running...)
	want.Bridges = digest.Links.Bridges
	return len((&hostnet.Syncer{Want: want, SubnetRoutes: true}).Diff(context.Background()).Drift) == 0
}

// FeaturesUnchanged is Unchanged for the links and routes of the features, which may be thousands.
func (h *Host) FeaturesUnchanged(ctx context.Context) bool {
	s, _ := h.readShared(Local, nil) // what cannot be read asks for nothing
	look := &transaction{Host: h, looksOnly: true}
	for _, feature := range h.Features {
		wants := feature.Desired(s, desired.Facts{})
		if len(look.sync(ctx, wants.Close).Drift) > 0 || len(look.sync(ctx, wants.Open).Drift) > 0 {
			return false
		}
	}
	return true
}

// SharedLinks returns the indexes of the links that belong to no single attachment, as the
// last transaction left them.
func (h *Host) SharedLinks() []int {
	digest := h.Store.Digest()
	if digest == nil {
		return nil
	}
	return slices.Collect(maps.Values(digest.Indexes))
}
