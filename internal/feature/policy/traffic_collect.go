package policy

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/logbook"
	"nomad-bridge-cni/internal/feature/policy/lookups"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// collection moves the kernel's counts into the logbook. Package logbook says when, and why.
type collection struct {
	host  *reconcile.Host
	files logbook.Files
	// counts are by the policy's file. They were read at the time now.
	counts map[string][]tables.Count
	now    time.Time
	// meanings has one for each realm, once the ledger has been read.
	meanings []*logbook.Meaning
}

// collecting takes the logbook's lock, reads the kernel's counts for some realms, and calls work.
func collecting(ctx context.Context, h *reconcile.Host, conn *nft.Conn, realms []StoredRealm, work func(*collection) error) error {
	c := &collection{host: h, files: logbook.In(h.Store), counts: map[string][]tables.Count{}}
	held, err := c.files.Lock(ctx)
	if err != nil {
		return err
	}
	defer held.Release()
	for _, d := range realms {
		c.counts[d.File], err = tables.ReadCounts(ctx, conn, d.File)
		if err != nil {
			return err
		}
	}
	c.now = time.Now()
	return work(c)
}

// has reports whether any count is chosen.
func (c *collection) has(chosen func(tables.Count) bool) bool {
	for _, counts := range c.counts {
		if slices.ContainsFunc(counts, chosen) {
			return true
		}
	}
	return false
}

func (c *collection) isEmpty() bool { return !c.has(func(tables.Count) bool { return true }) }

// readLedger finds out what the counts mean.
func (c *collection) readLedger() error {
	contents, err := c.host.WholeContents()
	if err != nil {
		return err
	}
	return c.interpret(contents.Snapshot)
}

// interpret is readLedger for a ledger that has been read whole. A departure is stored before the ledger
// changes, so it is read after that.
func (c *collection) interpret(s desired.Snapshot) error {
	departures := c.files.Departures()
	holders := map[netip.Addr]logbook.Holder{}
	for addr, holder := range holdersIn(s, s.Directory()) {
		if _, departed := departures[addr]; departed {
			holders[addr] = holder
		}
	}
	ages := map[netip.Addr]time.Duration{}
	for _, rec := range s.In(model.Attached) {
		for _, addr := range rec.Addrs() {
			ages[addr] = ledger.Now() - rec.Order
		}
	}
	doubtful := map[netip.Addr]bool{}
	for addr, d := range departures {
		holder, isHeld := holders[addr]
		doubtful[addr] = d.Network == "" || (isHeld && holder != d.Holder)
	}

	for i, d := range realmsIn(s) {
		if len(d.Subnets) == 0 {
			continue
		}
		stored := PartOf(s).Realms[i]
		d.Members = slices.Concat(deadMembers(s, stored), d.Members)
		d = withAllLookups(c.host.Store, d)
		for addr, departure := range departures {
			if _, isHeld := holders[addr]; !isHeld && stored.Network(departure.Network) != nil {
				d = withDeparted(d, addr, departure)
			}
		}
		evaluator, err := evaluatorOf(d)
		if err != nil {
			return err
		}
		c.meanings = append(c.meanings, &logbook.Meaning{Evaluator: evaluator, Ages: ages, Doubtful: doubtful})
	}
	return nil
}

// deadMembers returns the containers of a realm that have ended, and still have their addresses.
func deadMembers(s desired.Snapshot, stored StoredRealm) (members []spec.Member) {
	for _, rec := range s.In(model.Dead) {
		if stored.Network(rec.Network.Name) != nil {
			members = append(members, spec.MemberOf(rec))
		}
	}
	return members
}

func withDeparted(d spec.Realm, addr netip.Addr, departure logbook.Departure) spec.Realm {
	addrs := []netip.Addr{addr}
	if departure.Remote {
		d.Remote = append(d.Remote, model.RemoteNetwork{Containers: []model.Container{{Addrs: addrs, Job: departure.Job}}})
	} else {
		d.Members = append(d.Members, spec.Member{Network: departure.Network, Job: departure.Job, Addrs: addrs, Lookups: departure.Lookups})
	}
	return d
}

// clerk returns one that has added the counts to the book, in memory.
func (c *collection) clerk() *logbook.Clerk {
	clerk := c.files.Read().Open(c.now)
	for _, m := range c.meanings {
		clerk.Credit(m, c.counts[m.File])
		for _, member := range m.Members {
			if !m.UsesResolver() || len(member.Veths) == 0 || len(member.Addrs) == 0 {
				continue
			}
			for _, r := range lookups.In(c.host.Store).Open(lookupsFileOf(member)).Refusals() {
				clerk.CreditRefusal(m, member.Addrs[0], r)
			}
		}
	}
	return clerk
}

// move writes the book before it empties the kernel's sets, so a full disk loses nothing.
func (c *collection) move(ctx context.Context, conn *nft.Conn) error {
	clerk := c.clerk()
	if err := c.files.Write(clerk.Book()); err != nil {
		return err
	}
	var failure error
	grown := false
	for _, m := range c.meanings {
		added, err := tables.TakeCounts(ctx, conn, c.host.Store.CommitUnstamped, m.File, c.counts[m.File])
		failure = cmp.Or(failure, err)
		clerk.Credit(m, added)
		grown = grown || len(added) > 0
	}
	if !grown {
		return failure
	}
	return errors.Join(failure, c.files.Write(clerk.Book()))
}

// collectInterval is how often the agent collects.
const collectInterval = time.Minute

// collectRegularly is the agent's duty. It also collects when the agent stops, as it does before a reboot.
func collectRegularly(a duty.Agent) duty.Duty {
	return func(ctx context.Context) error {
		ticker := time.NewTicker(collectInterval)
		defer ticker.Stop()
		var lastErr error
		for stopping := false; !stopping; {
			select {
			case <-ctx.Done():
				stopping = true
			case <-ticker.C:
			}
			realms := storedPart(a.Store).Realms
			if len(realms) == 0 {
				continue
			}
			a.Work(context.WithoutCancel(ctx), "collection of the flows", func(ctx context.Context, h *reconcile.Host) {
				err := collectBetweenChanges(ctx, h, realms)
				if err != nil && lastErr == nil {
					a.Log.Warn("cannot collect the flows; the kernel keeps them meanwhile", "error", err)
				}
				lastErr = err
			})
		}
		return nil
	}
}

// collectBetweenChanges needs no host lock.
func collectBetweenChanges(ctx context.Context, h *reconcile.Host, realms []StoredRealm) error {
	var conn nft.Conn
	defer conn.Close()
	began := ledger.Now()
	return collecting(ctx, h, &conn, realms, func(c *collection) error {
		departures := c.files.Departures()
		if !c.isEmpty() {
			if err := c.readLedger(); err != nil {
				return err
			}
			if err := c.move(ctx, &conn); err != nil {
				return err
			}
		}
		for addr, d := range departures {
			// A younger one may be that of a transaction which has yet to close the address.
			if began-d.At > collectInterval/2 {
				c.files.RemoveDeparture(addr)
			}
		}
		return nil
	})
}
