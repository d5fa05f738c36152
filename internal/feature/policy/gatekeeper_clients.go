package policy

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"nomad-bridge-cni/internal/feature/policy/lookups"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model"
)

// client is a container that asks the resolver, under one identity.
type client struct {
	spec.Member
	*history
	// record is an outline, or nil if only a label tells of the container.
	record *model.Attachment
	party  atomic.Pointer[partyUnderPolicy]
}

// history is what stays when a container's record is rewritten.
type history struct {
	// commits paces its nftables transactions. Each makes other programs that are reading the ruleset start over.
	commits *rate.Limiter

	mu sync.Mutex
	// log is nil until it is needed.
	log *lookups.Log
	// writtenFor is the policy for which the kernel has all elements of log, or nil.
	writtenFor *spec.Policy
}

func newHistory() *history {
	const perSecond, burst = 20, 200
	return &history{commits: rate.NewLimiter(perSecond, burst)}
}

type partyUnderPolicy struct {
	policy *spec.Policy
	// enforced decides. onTrial has the rules in audit mode as well.
	enforced, onTrial spec.Party
}

// partyUnder saves going through all rules for each query.
func (c *client) partyUnder(p *spec.Policy) *partyUnderPolicy {
	known := c.party.Load()
	if known == nil || known.policy != p {
		e := spec.Endpoint{Kind: spec.Container, Job: c.Job}
		known = &partyUnderPolicy{policy: p, enforced: p.Party(e), onTrial: p.Trial().Party(e)}
		c.party.Store(known)
	}
	return known
}

// openLog needs mu.
func (c *client) openLog(store ledger.Store) *lookups.Log {
	if c.log == nil {
		c.log = lookups.In(store).Open(lookupsFileOf(c.Member))
	}
	return c.log
}

func (c *client) isNew(store ledger.Store, answer lookups.Answer) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.openLog(store).IsNew(answer)
}

// clientCache finds a container by its address. An address may pass to another container at any time, so each use
// checks that the container's record is unchanged. The other records are read only if it has changed, or is not known.
type clientCache struct {
	index ledger.Index

	mu     sync.Mutex
	byAddr map[netip.Addr]*client
	// seen is the folder of the records as it was when byAddr was made. It vouches for the addresses that have none.
	seen files.Listing
	// hasLabels says that byAddr has the containers that only a label tells of.
	hasLabels bool
}

// at returns nil for an address that no container of ours has.
func (cache *clientCache) at(addr netip.Addr) *client {
	const maxAge = time.Second // Nothing tells of a new label.
	cache.mu.Lock()
	defer cache.mu.Unlock()
	if c := cache.byAddr[addr]; c != nil && c.record != nil && cache.index.IsCurrent(c.record) {
		return c
	}
	earlier := cache.byAddr
	if !cache.seen.Holds(maxAge) {
		cache.readRecords()
	}
	if cache.byAddr[addr] == nil && !cache.hasLabels {
		cache.readLabels(earlier)
	}
	return cache.byAddr[addr]
}

func (cache *clientCache) readRecords() {
	earlier := cache.byAddr
	cache.byAddr = map[netip.Addr]*client{}
	cache.hasLabels = false
	cache.seen = cache.index.Store.Listed(ledger.Ready)
	records, _ := cache.index.Records()
	// A dead container's record may still have an address that a newer one has taken.
	slices.SortFunc(records, func(a, b *model.Attachment) int { return cmp.Compare(b.Order, a.Order) })
	for _, rec := range records {
		cache.add(spec.MemberOf(rec), rec, earlier)
	}
}

func (cache *clientCache) readLabels(earlier map[netip.Addr]*client) {
	labelled, err := readLabelling()
	cache.hasLabels = err == nil
	for _, l := range labelled.labels {
		cache.add(l.Member, nil, earlier)
	}
}

// add gives a container those of its addresses that are free. It keeps what was known of it earlier.
func (cache *clientCache) add(m spec.Member, record *model.Attachment, earlier map[netip.Addr]*client) {
	if len(m.Veths) == 0 || len(m.Addrs) == 0 {
		return
	}
	c := &client{Member: m, history: newHistory(), record: record}
	switch old := earlier[m.Addrs[0]]; {
	case old == nil:
	case record != nil && old.record == record:
		c = old
	case old.Veths[0].Veth == m.Veths[0].Veth && old.Job == m.Job:
		c.history = old.history
	}
	for _, addr := range m.Addrs {
		if cache.byAddr[addr] == nil {
			cache.byAddr[addr] = c
		}
	}
}
