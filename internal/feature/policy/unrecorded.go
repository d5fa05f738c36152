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
// have no record and no identity. The domain notes them, so that they go on running as outsiders.

// findUnrecorded returns such containers of a network that is joining the domain of a file. Where
// a policy has been in force already, a container without a record has lost it instead, and must
// not become an outsider that nothing limits.
func findUnrecorded(ctx context.Context, h *reconcile.Host, c reconcile.Change, file, network string) ([]spec.Member, error) {
	// A domain of this network alone gives its bridges and subnets.
	alone := withoutMembers(c.After, StoredDomain{Networks: []Network{{Name: network}}})
	hasRecord := func(nsid model.NSID) bool {
		return slices.ContainsFunc(c.After.Attachments, func(rec *model.Attachment) bool {
			return rec.Sandbox.NSID == nsid && rec.Network.Name == network
		})
	}
	members, err := ContainersOn(alone, hasRecord)
	if err != nil {
		return nil, err
	}
	before := PartOf(c.Before)
	hasTables, err := tables.Exists(ctx, h.NFT(), file)
	if err != nil {
		return nil, err
	}
	// If the ledger has lost this domain, these containers have lost their records, and must stay limited.
	domainWasLost := hasTables && before.domainWith(file) == nil
	if domainWasLost {
		return nil, nil
	}
	inTables, err := tables.Veths(ctx, h.NFT(), file)
	return slices.DeleteFunc(members, func(m spec.Member) bool {
		covered := func(d StoredDomain) bool { return withoutMembers(c.Before, d).Covers(m.Addrs[0]) }
		return slices.ContainsFunc(before.Domains, covered) || slices.Contains(inTables, m.Veths[0].Veth)
	}), err
}

// isGone reports whether a container's veth is seen not to exist.
func isGone(m spec.Member) bool {
	veth, err := rtnl.Host.LinkNamed(m.Veths[0].Veth)
	return veth == nil && err == nil
}

// ContainersOn returns the containers on a domain's links, other than those in the namespaces for
// which known is true. It fails if a bridge has a port that a policy would cut off.
func ContainersOn(d spec.Domain, known func(model.NSID) bool) (members []spec.Member, err error) {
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
		inDomain := bridge != "" || mayBePTP
		if !leadsToContainer || !inDomain || known(link.ParentNS) {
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

// memberBehind returns the container at the other end of a veth, with its addresses in the domain.
func memberBehind(veth model.Link, bridge string, d spec.Domain) (m spec.Member, err error) {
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
