package reconcile

import (
	"context"
	"maps"
	"reflect"
	"slices"

	"nomad-bridge-cni/internal/host/firewall/nftables"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// A full comparison leaves a digest, which says: "when the ruleset had this stamp, and the shared
// links these indexes, the kernel matched these attachments". It is deleted before the ledger or the
// rules change and written after, so a crash in between costs one full comparison.

// cache is the digest as a transaction finds it.
type cache struct {
	// digest is nil if there is none, or if it cannot be trusted.
	digest *ledger.Digest
	// stamp is the ruleset's at the start of the transaction.
	stamp stamp
	// linksHold says that the shared links are as the digest has them.
	linksHold bool
	// linksJustSeen says that this goes for the record's own links too, and that none was looked at again.
	linksJustSeen bool
	// interrupted means that an earlier call may not have done its later work.
	interrupted bool
	// abandoned are the paths of such calls' notes.
	abandoned []string
}

// checkCache finds out cheaply whether anything has changed since the digest was written.
func (t *transaction) checkCache(ctx context.Context) cache {
	seen := t.linksSeen
	t.linksSeen = nil
	digest := t.Store.Digest()
	abandoned := t.Store.AbandonedTasks()
	if digest == nil || len(abandoned) > 0 {
		return cache{interrupted: true, abandoned: abandoned}
	}
	c := cache{digest: digest, stamp: t.readStamp(ctx)}
	c.linksJustSeen = t.followsBuiltinDriver() && sameLinks(seen, digest)
	c.linksHold = c.linksJustSeen || hostnet.Hold(digest.Links, digest.Indexes)
	if c.linksHold {
		t.linksSeen = digest
	}
	return c
}

// followsBuiltinDriver reports whether this is an ADD's second transaction, with only the builtin
// driver's work since the first. It may then rely on the first one's look at the links, a moment ago.
//
// With another look, which would run beside the container's announcement, an ADD with nftables takes
// 2% longer, and 8% among 250 containers.
func (t *transaction) followsBuiltinDriver() bool {
	return slices.ContainsFunc(EditsOf[PutRecord](t.edits), func(edit PutRecord) bool { return edit.JustBuilt })
}

// sameLinks reports whether no transaction has changed the shared links between two digests. The
// earlier one may be nil.
func sameLinks(earlier, later *ledger.Digest) bool {
	return earlier != nil && maps.Equal(earlier.Indexes, later.Indexes) && reflect.DeepEqual(earlier.Links, later.Links)
}

// rulesHold reports whether the rules are as the digest has them, given that stock portmap has made
// so many nftables transactions since this process last left them in order.
func (t *transaction) rulesHold(stockCommits uint32) bool {
	then := t.cache.stamp
	if stockCommits > 0 {
		then = t.lastStamp
	}
	if t.cache.digest == nil {
		return false
	}
	return parseStamp(t.cache.digest.Stamp).same(then) && t.cache.stamp.same(then.after(stockCommits))
}

// forgetDigest comes before every change of the ready records or of the rules.
func (t *transaction) forgetDigest() error { return t.Store.DeleteDigest() }

// remember leaves the digest of a full comparison.
func (t *transaction) remember(c *comparison) {
	digest := &ledger.Digest{Stamp: c.verified.String(), Links: c.State.Shared().Links, Firewalld: c.firewalldRuns}
	digest.Indexes = hostnet.Indexes(digest.Links)
	for _, rec := range c.Snapshot.Attachments {
		digest.Add(rec)
	}
	for _, other := range slices.Concat(c.Firewall.Stock, c.Firewall.OrphanPorts) {
		digest.AddStock(other.Addrs, other.Mappings)
	}
	tables := nftables.Tables(c.State.Rules)
	for _, f := range c.features {
		tables = append(tables, f.Tables.Want...)
	}
	digest.Owners = nft.CountOwners(tables)

	t.lastStamp = c.verified
	if !t.putDigest(digest, c.Later) {
		return
	}
	// This transaction has taken over the work that those calls left.
	for _, path := range t.cache.abandoned {
		t.Tolerate("cannot update the ledger", t.Store.Remove(path))
	}
}

// putDigest stores a digest, unless it would hide from the next call that later work is due.
func (t *transaction) putDigest(digest *ledger.Digest, later []model.Task) (stored bool) {
	if !t.noteTasks(later) {
		return false
	}
	err := t.Store.PutDigest(digest)
	t.Tolerate("cannot cache the host's state", err)
	return err == nil
}
