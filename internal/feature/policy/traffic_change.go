package policy

import (
	"context"
	"iter"
	"maps"
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/logbook"
	"nomad-bridge-cni/internal/feature/policy/lookups"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// This is a transaction's share in the logbook. It runs before the ledger and the kernel change.

const (
	// maxDepartures is how many may wait for a collection.
	maxDepartures = 2048
	// Without the agent, `repair` collects once the book is as old as this.
	maxBookAge = 10 * time.Minute
)

// holdersIn yields each address under a policy with its holder, as far as the snapshot and its directory tell.
func holdersIn(s desired.Snapshot, directory model.Directory) iter.Seq2[netip.Addr, logbook.Holder] {
	type group struct {
		logbook.Holder
		containers []model.Container
	}
	var groups []group
	for _, network := range directory.Remote {
		if PartOf(s).RealmOf(network.Network) != nil {
			groups = append(groups, group{logbook.Holder{Network: network.Network, Remote: true}, network.Containers})
		}
	}
	for _, stored := range PartOf(s).Realms {
		for _, m := range deadMembers(s, stored) {
			groups = append(groups, group{logbook.Holder{Network: m.Network}, []model.Container{{Addrs: m.Addrs, Job: m.Job}}})
		}
		for _, n := range stored.Networks {
			groups = append(groups, group{logbook.Holder{Network: n.Name}, directory.Local[n.Name]})
		}
	}
	return func(yield func(netip.Addr, logbook.Holder) bool) {
		for _, g := range groups {
			for _, c := range g.containers {
				g.Job = c.Job.Identity()
				for _, addr := range c.Addrs {
					if !yield(addr, g.Holder) {
						return
					}
				}
			}
		}
	}
}

// sameRemoteContainers reports whether both list the same, in the same order.
func sameRemoteContainers(a, b model.Directory) bool {
	sameContainer := func(x, y model.Container) bool { return x.Job == y.Job && slices.Equal(x.Addrs, y.Addrs) }
	return slices.EqualFunc(a.Remote, b.Remote, func(x, y model.RemoteNetwork) bool {
		return slices.EqualFunc(x.Containers, y.Containers, sameContainer)
	})
}

// handover is what a change does to the holders of addresses.
type handover struct {
	reconcile.Change
	host  *reconcile.Host
	files logbook.Files
	// leaving has the former holder of each address that loses it.
	leaving map[netip.Addr]logbook.Holder
	// reused are the addresses that get a holder, and whose former one may still have counts in the kernel.
	reused map[netip.Addr]bool
}

// keepLogbook sees to it that the kernel's counts keep their meaning through a change. No change fails for that.
func keepLogbook(h *reconcile.Host, c reconcile.Change) {
	if len(PartOf(c.Before).Realms)+len(PartOf(c.After).Realms) == 0 {
		return
	}
	o := handoverOf(h, c)
	mustCollect := o.needsCollection()
	if mustCollect || len(o.reused) > 0 {
		err := o.collect(mustCollect)
		h.Tolerate("cannot collect the flows", err)
		if err == nil {
			maps.DeleteFunc(o.leaving, func(addr netip.Addr, _ logbook.Holder) bool { return o.reused[addr] })
		}
	}
	if len(o.leaving) < maxDepartures && len(PartOf(c.After).networks()) > 0 {
		h.Tolerate("cannot note whose an address was", o.noteDepartures())
	}
}

func handoverOf(h *reconcile.Host, c reconcile.Change) handover {
	before, after := c.Before.Directory(), c.After.Directory()
	if sameRemoteContainers(before, after) { // They may be very many.
		before.Remote, after.Remote = nil, nil
	}
	o := handover{Change: c, host: h, files: logbook.In(h.Store), reused: map[netip.Addr]bool{}}
	o.leaving = maps.Collect(holdersIn(c.Before, before))
	for addr, holder := range holdersIn(c.After, after) {
		former, wasHeld := o.leaving[addr]
		switch {
		case wasHeld && former == holder:
			delete(o.leaving, addr)
		case wasHeld || o.files.HasDeparture(addr):
			o.reused[addr] = true
		}
	}
	return o
}

// needsCollection reports whether there is another reason for one than an address that is reused.
func (o handover) needsCollection() bool {
	sameRealm := func(a, b StoredRealm) bool { return a.File == b.File && sameInForce(a, b) }
	if !slices.EqualFunc(PartOf(o.Before).Realms, PartOf(o.After).Realms, sameRealm) {
		return true
	}
	if o.Depth == reconcile.Thorough && o.files.OlderThan(maxBookAge) {
		return true
	}
	return len(o.leaving) > 0 && len(o.leaving)+len(o.files.DepartedAddrs()) >= maxDepartures
}

// collect moves the kernel's counts into the logbook if must is set, or if a count has a reused address. Otherwise
// it only removes the departures of the reused addresses, and does not read the ledger.
func (o handover) collect(must bool) error {
	const patience = 10 * time.Second
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	conn := o.host.NFT()
	return collecting(ctx, o.host, conn, PartOf(o.Before).Realms, func(c *collection) error {
		settled := slices.Collect(maps.Keys(o.reused))
		if must || c.has(func(count tables.Count) bool { return o.reused[count.From] || o.reused[count.To] }) {
			if err := o.interpret(c); err != nil {
				return err
			}
			if err := c.move(ctx, conn); err != nil {
				return err
			}
			settled = o.files.DepartedAddrs()
		}
		for _, addr := range settled {
			o.files.RemoveDeparture(addr)
		}
		return nil
	})
}

func (o handover) interpret(c *collection) error {
	if o.Depth >= reconcile.Whole {
		return c.interpret(o.Before)
	}
	return c.readLedger()
}

func (o handover) noteDepartures() error {
	if len(o.leaving) == 0 {
		return nil
	}
	given := o.lookupsOfLeaving()
	for addr, holder := range o.leaving {
		if err := o.files.PutDeparture(addr, logbook.Departure{Holder: holder, At: ledger.Now(), Lookups: given[addr]}); err != nil {
			return err
		}
	}
	return nil
}

// lookupsOfLeaving returns for each of this node's addresses that is given up the lookups of its family.
func (o handover) lookupsOfLeaving() map[netip.Addr][]spec.Lookup {
	given := map[netip.Addr][]spec.Lookup{}
	for _, rec := range o.Before.Attachments {
		for _, addr := range rec.Addrs() {
			if _, leaves := o.leaving[addr]; !leaves || rec.Network.Nameserver == nil {
				continue
			}
			for _, l := range lookups.In(o.host.Store).Read(lookupsFileOf(spec.MemberOf(rec))) {
				if l.Addr.Is4() == addr.Is4() {
					given[addr] = append(given[addr], l)
				}
			}
		}
	}
	return given
}
