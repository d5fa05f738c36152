package policy

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/lookups"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// This is a transaction's share in egress by name. The agent's is in gatekeeper.go. They take no lock
// against each other, and neither can miss what the other does, since each writes before it reads:
//
//	the agent        notes a lookup, reads the stored policy, and writes the elements for that
//	a transaction    stores the policy, writes its tables, reads the lookups, and adds what is missing

// addResolvers says where the realm's containers ask the agent for names, and which addresses no name opens.
func addResolvers(d *spec.Realm, stored StoredRealm, s desired.Snapshot, directory model.Directory) {
	for _, n := range s.InForce() {
		if n.Nameserver == nil || stored.Network(n.Name) == nil {
			continue
		}
		d.ServiceDomain = n.Nameserver.Domain // All of a host's networks have the same.
		d.ServiceRanges = model.Union(d.ServiceRanges, n.Virtual...)
		for _, gateway := range n.Gateways() {
			d.Resolvers = model.Union(d.Resolvers, gateway.Addr)
		}
	}
	for _, n := range s.Networks {
		if n.Nameserver == nil && stored.Network(n.Name) != nil {
			d.WithoutResolver = append(d.WithoutResolver, n.Name)
		}
	}
	if !d.UsesResolver() {
		return
	}
	slices.SortFunc(d.Resolvers, netip.Addr.Compare)
	internal := slices.Concat(spec.NeverByName(), everyNetwork(s).Subnets)
	for _, remote := range directory.Remote {
		for _, r := range remote.Ranges {
			internal = append(internal, r.Whole)
		}
	}
	var closed netipx.IPSetBuilder
	for _, prefix := range internal {
		closed.AddPrefix(prefix)
	}
	set, _ := closed.IPSet() // Every prefix is valid.
	d.NotByName = set.Prefixes()
}

// lookupsFileOf names the file of a member's lookups.
func lookupsFileOf(m spec.Member) string {
	asker, _ := tables.AskerOf(m) // A member without a veth shares the name of a file that is never written.
	return asker.String()
}

// withLookups returns the realm with the lookups of those members that are chosen by their job.
func withLookups(store ledger.Store, d spec.Realm, chosen func(model.Job) bool) spec.Realm {
	if !d.UsesResolver() {
		return d
	}
	d.Members = slices.Clone(d.Members)
	for i, m := range d.Members {
		if chosen(m.Job) {
			d.Members[i].Lookups = lookups.In(store).Read(lookupsFileOf(m))
		}
	}
	return d
}

// withAllLookups returns the realm with the lookups of all its members.
func withAllLookups(store ledger.Store, d spec.Realm) spec.Realm {
	return withLookups(store, d, func(model.Job) bool { return true })
}

// withListedLookups returns the realm with the lookups that its policy can depend on.
func withListedLookups(store ledger.Store, d spec.Realm) spec.Realm {
	if !d.UsesResolver() {
		return d
	}
	named, err := tables.NamedIn(d.File, d.Text)
	if err != nil {
		return d // Writing the tables reports it.
	}
	return withLookups(store, d, named.Concerns)
}

// observeNamed returns the elements for the sets that an edit of a policy makes, by their table. They
// are written together with the rules, so that a name which stays listed is never closed for a moment.
func observeNamed(store ledger.Store, after desired.Snapshot) map[nft.TableID][]nft.Timed {
	if !PartOf(after).edited {
		return nil
	}
	byTable := map[nft.TableID][]nft.Timed{}
	for _, d := range realmsIn(after) {
		named, err := tables.NamedIn(d.File, d.Text)
		if err != nil {
			continue
		}
		for _, m := range withListedLookups(store, d).Members {
			byTable[named.Table] = append(byTable[named.Table], named.Elements(m)...)
		}
	}
	return byTable
}

// namedSyncer is the model.Syncer that brings the timed elements in line with the lookups, and removes what
// is left of containers that have gone. Both change all the time, so it reports no drift.
type namedSyncer struct {
	host    *reconcile.Host
	realms  []spec.Realm
	failure model.Failure
}

func (namedSyncer) Diff(context.Context) model.Report { return model.Report{} }

func (s namedSyncer) Apply(ctx context.Context) (report model.Report) {
	running := map[string]bool{}
	for _, d := range s.realms {
		if !d.UsesResolver() {
			continue
		}
		for _, m := range d.Members {
			running[lookupsFileOf(m)] = true
		}
		err := s.sync(ctx, d)
		if err != nil && !errors.Is(err, unix.ENOENT) { // The next call restores what has just been flushed.
			report.Fail(s.failure, fmt.Errorf("restore the addresses of the domains in %s: %w", d.File, err))
		}
	}
	s.host.Tolerate("cannot remove old lookups", lookups.In(s.host.Store).RemoveAllBut(running))
	return report
}

func (s namedSyncer) sync(ctx context.Context, d spec.Realm) error {
	named, err := tables.NamedIn(d.File, d.Text)
	if err != nil {
		return err
	}
	changes, err := named.Changes(ctx, s.host.NFT(), withListedLookups(s.host.Store, d).Members)
	if err != nil {
		return err
	}
	return writeTimed(ctx, s.host.Store, s.host.NFT(), named.Table, changes)
}

// writeTimed needs no host lock, and costs no call its fast path.
func writeTimed(ctx context.Context, store ledger.Store, conn *nft.Conn, table nft.TableID, elements []nft.Timed) error {
	for part := range slices.Chunk(elements, nft.MaxTimed) {
		write := func() (uint32, error) { return conn.Write(ctx, nft.Difference{TableID: table, Timed: part}) }
		if err := store.CommitUnstamped(ctx, write); err != nil {
			return err
		}
	}
	return nil
}

// forgetLookups removes those of a container that has been withdrawn, and their elements. They mean nothing
// to another container, so whatever stays after an error can wait for the next full comparison.
func forgetLookups(store ledger.Store, d StoredRealm, m spec.Member) {
	dir := lookups.In(store)
	if !dir.Has(lookupsFileOf(m)) {
		return
	}
	for _, l := range dir.Read(lookupsFileOf(m)) {
		m.Lookups = append(m.Lookups, spec.Lookup{Name: l.Name, Addr: l.Addr})
	}
	_ = dir.Remove(lookupsFileOf(m))
	if named, err := tables.NamedIn(d.File, d.Text); err == nil {
		var conn nft.Conn
		defer conn.Close()
		_ = writeTimed(context.Background(), store, &conn, named.Table, named.Elements(m))
	}
}
