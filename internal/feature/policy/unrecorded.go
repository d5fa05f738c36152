package policy

import (
	"context"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// A network may come under a policy while containers that stock plugins attached run on it. They
// have no record and no identity. They get a label without a job, and go on running as outsiders.

// withNewOutsiders adds such labels for each of a realm's networks that joins it, or that is edited
// and may so bring other links under the policy.
func withNewOutsiders(ctx context.Context, h *reconcile.Host, c reconcile.Change, d StoredRealm, have labelling) (labelling, error) {
	if c.Depth < reconcile.Whole {
		return have, nil
	}
	for _, n := range d.Networks {
		joins := PartOf(c.Before).RealmOf(n.Name) == nil
		edited := slices.ContainsFunc(c.ChangedNetworks(), func(changed model.Network) bool { return changed.Name == n.Name })
		if !joins && !edited {
			continue
		}
		found, err := findUnrecorded(ctx, h, c, d.File, n.Name)
		if err != nil {
			return have, err
		}
		have = have.withOutsiders(n.Name, found)
	}
	return have, nil
}

// findUnrecorded returns a network's containers that have no record, on links that no policy has
// covered yet. On the others, an unknown container is closed and stays so.
func findUnrecorded(ctx context.Context, h *reconcile.Host, c reconcile.Change, file, network string) ([]spec.Member, error) {
	// A realm of this network alone gives its bridges and subnets.
	alone := withoutMembers(c.After, StoredRealm{Networks: []Network{{Name: network}}})
	hasRecord := func(nsid model.NSID) bool {
		return slices.ContainsFunc(c.After.Attachments, func(rec *model.Attachment) bool {
			return rec.Sandbox.NSID == nsid && rec.Network.Name == network
		})
	}
	members, err := ContainersOn(alone, hasRecord)
	if err != nil {
		return nil, err
	}
	covered := localRealms(c.Before)
	// Release 1.1.0 wrote no labels, so only the tables know of the containers whose records it has lost.
	inTables, err := tables.Veths(ctx, h.NFT(), file)
	return slices.DeleteFunc(members, func(m spec.Member) bool {
		covers := func(d spec.Realm) bool { return d.Covers(m.Addrs[0]) }
		return slices.ContainsFunc(covered, covers) || slices.Contains(inTables, m.Veths[0].Veth)
	}), err
}

// ContainersOn returns the containers on a realm's links, other than those in the namespaces for
// which known is true. It fails if a bridge has a port that a policy would cut off.
func ContainersOn(d spec.Realm, known func(model.NSID) bool) (members []spec.Member, err error) {
	links, err := rtnl.Host.Links()
	if err != nil {
		return nil, err
	}
	bridges := map[int]string{}
	for _, link := range links {
		if slices.Contains(d.Bridges, link.Name) {
			bridges[link.Index] = link.Name
		}
	}
	for _, link := range links {
		bridge := bridges[link.Master]
		leadsToContainer := link.Kind == "veth" && link.ParentNS != model.NoNSID
		if bridge != "" && !leadsToContainer {
			return nil, config.Faultf(Key, "bridge %s has the port %s, which leads to no container and would be cut off",
				bridge, link.Name).Fixf("give the network a bridge of its own")
		}
		mayBePTP := link.Master == 0 && len(d.PTP) > 0
		inRealm := bridge != "" || mayBePTP
		if !leadsToContainer || !inRealm || known(link.ParentNS) {
			continue
		}
		m, err := memberBehind(link, bridge, d)
		if err != nil {
			return nil, err
		}
		if len(m.Addrs) > 0 {
			members = append(members, m)
		}
	}
	return members, nil
}

// memberBehind returns the container at the other end of a veth, with its addresses in the realm.
func memberBehind(veth model.Link, bridge string, d spec.Realm) (m spec.Member, err error) {
	inside := rtnl.Namespace(veth.ParentNS)
	peer, err := inside.LinkAt(veth.Parent)
	if peer == nil {
		return m, err
	}
	prefixes, err := inside.UsableAddrs(veth.Parent)
	for _, prefix := range prefixes {
		if d.Covers(prefix.Addr()) {
			m.Addrs = append(m.Addrs, prefix.Addr())
		}
	}
	m.Veths = []spec.VethPair{{Veth: veth.Name, MAC: peer.MAC, Bridge: bridge}}
	return m, err
}
