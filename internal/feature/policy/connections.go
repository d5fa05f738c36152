package policy

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/conntrack"
	"nomad-bridge-cni/internal/model"
)

// ends returns a connection's real client and server, whatever NAT has made of them.
func ends(c conntrack.Connection) (client, server netip.Addr) {
	return c.Original.Src.Addr(), c.Reply.Src.Addr()
}

// either reports whether one end of a connection, or both, match.
func either(c conntrack.Connection, match func(netip.Addr) bool) bool {
	client, server := ends(c)
	return match(client) || match(server)
}

// settle gives each of the listed connections its fate.
//
// The policy may change between a decision and its mark, and the review of that change may list the
// connection too early to see the mark. So whatever gets another mark is judged again, by the ledger as it
// is afterwards. Any change that comes later still has a review that sees the mark.
func settle(ctx context.Context, listed []conntrack.Connection, latestJudge func() (*judge, error), enact func(verdicts) error) error {
	for len(listed) > 0 {
		j, err := latestJudge()
		if err != nil {
			return err
		}
		v := verdicts{}
		for _, c := range listed {
			f := j.fateOf(c)
			v[f] = append(v[f], c)
		}
		if err := enact(v); err != nil {
			return err
		}
		listed = slices.Concat(withMark(v[stop], tables.EndedMark), withMark(v[resume], 0))
		if len(listed) > 0 && ctx.Err() != nil {
			return ctx.Err()
		}
	}
	return nil
}

// verdicts are connections by their fate.
type verdicts map[fate][]conntrack.Connection

func enact(v verdicts) error {
	forgetErr := conntrack.Remove(v[forget])
	stopErr := conntrack.SetMark(v[stop], tables.EndedMark)
	resumeErr := conntrack.SetMark(v[resume], 0)
	return errors.Join(forgetErr, stopErr, resumeErr)
}

// withMark returns copies of the connections, as they are once they have that mark.
func withMark(connections []conntrack.Connection, mark uint32) (marked []conntrack.Connection) {
	for _, c := range connections {
		c.Mark = mark
		marked = append(marked, c)
	}
	return marked
}

// mastersOf returns the connections for which a helper has expected any of the listed ones.
func mastersOf(listed []conntrack.Connection) (map[conntrack.Master]conntrack.Connection, error) {
	wanted := map[conntrack.Master]bool{}
	for _, c := range listed {
		if c.Master.IsValid() {
			wanted[c.Master] = true
		}
	}
	if len(wanted) == 0 {
		return nil, nil
	}

	found, err := conntrack.List(func(c conntrack.Connection) bool { return wanted[c.AsMaster()] })
	masters := map[conntrack.Master]conntrack.Connection{}
	for _, c := range found {
		masters[c.AsMaster()] = c
	}
	return masters, err
}

// ReleaseAddrs implements reconcile.AddrReleaser. It deletes every connection of a removed
// container, so that the next owner of its addresses is let into none.
func (Feature) ReleaseAddrs(store ledger.Store, rec *model.Attachment) error {
	part, err := FilesIn(store).Read()
	if err != nil {
		return err // The network may be under a policy, so its addresses must stay taken.
	}
	realm := part.RealmOf(rec.Network.Name)
	if realm == nil {
		return nil
	}
	forgetLookups(store, *realm, spec.MemberOf(rec))
	// By the time of a retry, an address may have that next owner already.
	successors, err := store.Successors(rec)
	if err != nil {
		return err
	}
	addrs := slices.DeleteFunc(rec.Addrs(), func(addr netip.Addr) bool { return successors[addr] != "" })
	if len(addrs) == 0 {
		return nil
	}
	own, err := conntrack.ListWithEnd(addrs)
	return errors.Join(err, conntrack.Remove(own))
}
