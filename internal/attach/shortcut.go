package attach

import (
	"context"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/firewall/iptables"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
)

// The reconciler's short cut: where the kernel is as the digest has it, and an
// attachment concerns no other, only its own rules change and none is read.

// alone reports whether rec's rules can change without a look at any other's.
func (h *host) alone(rec *ledger.Record) bool {
	if !h.settled() || rec.Stock || len(rec.Subnets) > 0 || h.digest.StockLeadsTo(rec.Addrs()) {
		return false
	}
	return len(rec.Ports.Mappings) == 0 ||
		(!rec.Ports.Opaque && !h.digest.Contested(rec.Key(), rec.Ports.Mappings) && (!inChain(rec) || !h.hasSiblings(rec)))
}

// inChain reports whether rec's ports are iptables rules rather than map elements.
func inChain(rec *ledger.Record) bool {
	return rec.Ports.Backend == model.IPTables && len(rec.Ports.Mappings) > 0
}

// hasSiblings reports whether another attachment of rec's container has ports,
// and so may share its chain.
func (h *host) hasSiblings(rec *ledger.Record) bool {
	return slices.ContainsFunc(h.digest.Entries, func(other ledger.Entry) bool {
		return other.HasPorts() && other.Key != rec.Key() && strings.HasPrefix(string(other.Key), rec.ContainerID+"@")
	})
}

// arrivesAlone reports whether rec can be published by the short cut. Its chain,
// if it has one, must be all that has been written since its admission.
func (h *host) arrivesAlone(rec *ledger.Record) bool {
	if inChain(rec) {
		want := h.admitted
		want.generation += iptables.StockCommits(publicationsOf(rec))
		if len(rec.Ports.Mappings) > stockPortmapLimit || !want.valid || h.seen != want || h.digest.Stamp != h.admitted.String() {
			return false
		}
		h.rulesHold = true
	}
	return h.alone(rec)
}

// leavesAlone reports whether rec can be withdrawn by the short cut. An ADD that
// never got as far as publishing may have left any part of a chain.
func (h *host) leavesAlone(rec *ledger.Record) bool {
	return h.alone(rec) && (!inChain(rec) || rec.Order != 0)
}

// move swaps rec's publications and digest entry, or removes the entry if that is
// nil. It reports whether that worked; if not, reconcile.
func (h *host) move(ctx context.Context, rec *ledger.Record, before, after []model.PortSet, entry *ledger.Entry) bool {
	want := h.seen
	if len(before)+len(after) > 0 {
		commits, err := h.rewrite(ctx, rec, before, after)
		want.generation += commits
		// Any other count means that someone else changed the ruleset meanwhile, or
		// that iptables is the legacy variant, whose stamp cannot be foreseen.
		h.rulesHold = err == nil && h.stamp() == want
	}
	if !h.rulesHold {
		return false
	}
	if h.digest.Drop(rec.Key()); entry != nil {
		h.digest.Entries = append(h.digest.Entries, *entry)
	}
	h.seen, h.digest.Stamp = want, want.String()
	h.saveDigest()
	return true
}

// rewrite returns how many transactions it took.
func (h *host) rewrite(ctx context.Context, rec *ledger.Record, before, after []model.PortSet) (uint32, error) {
	if inChain(rec) {
		return iptables.Syncer{}.Update(ctx, before, after)
	}
	return h.nft.Update(ctx, before, after)
}

// published returns what the kernel holds for rec, which is nothing if it never
// became ready or was found dead.
func (h *host) published(rec *ledger.Record) []model.PortSet {
	if entry, _ := h.digest.Entry(rec.Key()); !entry.HasPorts() {
		return nil
	}
	return publicationsOf(rec)
}
