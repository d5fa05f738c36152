package policy

import (
	"errors"
	"net/netip"
	"slices"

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

// endConnections gives each of the listed connections its fate.
func endConnections(listed []conntrack.Connection, fateOf func(conntrack.Connection) fate) error {
	byFate := map[fate][]conntrack.Connection{}
	for _, c := range listed {
		f := fateOf(c)
		byFate[f] = append(byFate[f], c)
	}
	forgetErr := conntrack.Remove(byFate[forget])
	stopErr := conntrack.SetMark(byFate[stop], tables.EndedMark)
	resumeErr := conntrack.SetMark(byFate[resume], 0)
	return errors.Join(forgetErr, stopErr, resumeErr)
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
	if part.DomainOf(rec.Network.Name) == nil {
		return nil
	}
	// By the time of a retry, an address may have that next owner already.
	successors, err := store.Successors(rec)
	if err != nil {
		return err
	}
	addrs := slices.DeleteFunc(rec.Addrs(), func(addr netip.Addr) bool { return successors[addr] != "" })
	if len(addrs) == 0 {
		return nil
	}
	own, err := conntrack.List(func(c conntrack.Connection) bool {
		return either(c, func(addr netip.Addr) bool { return slices.Contains(addrs, addr) })
	})
	return errors.Join(err, conntrack.Remove(own))
}
