package reconcile

import (
	"context"
	"maps"
	"os"
	"slices"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// The methods in this file tell a process that watches the host whether a transaction is worth
// its cost. They take no lock and read no rule.

// RulesetVersion identifies a state of the host's firewall rules.
type RulesetVersion struct {
	// Generation is the kernel's count of nftables transactions, or 0 if it is unknown.
	Generation uint32
	// Tables is what an iptables.Stamper gives. It changes with the legacy tables, which have no such count.
	Tables uint64
}

// Covers reports whether v is the same state as other, or a later one.
func (v RulesetVersion) Covers(other RulesetVersion) bool {
	if v.Tables != other.Tables {
		return false
	}
	ahead := int32(v.Generation - other.Generation) // the count wraps around
	return other.Generation == 0 || ahead >= 0
}

// RulesetVersion returns the present one.
func (h *Host) RulesetVersion(ctx context.Context) RulesetVersion {
	defer h.nft.Close()
	s := h.readStamp(ctx)
	return RulesetVersion{Generation: s.generation, Tables: s.iptables}
}

// Verified returns the last version in which any process has found the rules in order.
func (h *Host) Verified() (v RulesetVersion, ok bool) {
	digest := h.Store.Digest()
	if digest == nil {
		return v, false
	}
	s := parseStamp(digest.Stamp)
	return RulesetVersion{Generation: s.generation, Tables: s.iptables}, s.valid
}

// Busy reports whether a call or a command is at work.
func (h *Host) Busy() bool {
	locks, _ := os.ReadDir(h.Store.LockDir()) // there are none before the first call
	for _, file := range locks {
		if ledger.Held(h.Store.AttachmentLock(model.Key(file.Name()))) {
			return true
		}
	}
	return ledger.Held(h.Store.HostLock())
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
	if !hostnet.Hold(digest.Links, digest.Indexes) {
		return false
	}
	if len(keys) == 0 {
		return true
	}
	// The routes to the bridges' subnets come first, since they are few and the records may be many.
	subnetRoutes := &hostnet.Syncer{Want: model.Links{Bridges: digest.Links.Bridges}, SubnetRoutes: true}
	if len(subnetRoutes.Diff(context.Background()).Drift) > 0 {
		return false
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
	return len(diffLinks(desired.OwnLinks(running...)).Drift) == 0
}

// FeaturesUnchanged is Unchanged for the links and routes of the features, which may be thousands.
func (h *Host) FeaturesUnchanged(ctx context.Context) bool {
	s, _ := h.readShared(Local, nil) // what cannot be read asks for nothing
	look := &transaction{Host: h, looksOnly: true}
	for _, feature := range h.Features {
		wants := feature.Desired(s, desired.Facts{})
		for _, syncer := range []model.Syncer{wants.Close, wants.Open} {
			report := look.sync(ctx, syncer)
			if len(report.Drift) > 0 {
				return false
			}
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
