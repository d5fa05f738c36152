package policy

import (
	"context"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/linux/xfrm"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// guardFacts is what a full comparison has seen of the guard.
type guardFacts struct {
	host   *reconcile.Host
	links  []guardedLink
	blocks []xfrm.Block
	// bridgesFiltered says that a bridge's packets can reach the inet table.
	bridgesFiltered bool
	// openAtOnce names the tables whose gates need not wait for a review, since the guard has dropped nothing
	// for lack of them. They are written with their gates open, so that a new policy loses no packet.
	openAtOnce []string
}

// guardedLink is a link that has the guard's filters.
type guardedLink struct {
	model.Link
	// bridge is the link itself or its master, or "" on ptp. There gateways are the link's addresses.
	bridge   string
	gateways []netip.Prefix
	// vacant says that it is a bridge without containers.
	vacant bool
}

// in reports whether the link is on one of a realm's networks.
func (l guardedLink) in(d spec.Realm) bool {
	return slices.Contains(d.Bridges, l.bridge) || slices.ContainsFunc(d.PTP, l.leadsTo)
}

func (l guardedLink) leadsTo(subnet netip.Prefix) bool {
	return slices.ContainsFunc(l.gateways, subnet.Overlaps)
}

func observeGuard(ctx context.Context, h *reconcile.Host, before, after desired.Snapshot) (*guardFacts, error) {
	// Asking for blocks loads a kernel module, which a host without ptp does not need.
	hasPTP := len(everyNetwork(before).PTP)+len(everyNetwork(after).PTP) > 0
	facts, err := findGuard(len(PartOf(before).Realms)+len(PartOf(after).Realms) > 0, hasPTP)
	if err != nil {
		return nil, err
	}
	facts.host = h
	for _, d := range enforced(localRealms(after)) {
		facts.bridgesFiltered = sysctl.BridgeNetfilter.State() == sysctl.Present
		closed, err := tables.Closed(ctx, h.NFT(), tables.IDs(d))
		if err != nil {
			return nil, err
		}
		if len(closed) == 0 {
			continue
		}
		cutOff, err := facts.isCutOff(ctx, d, localRealms(before))
		if err != nil {
			return nil, err
		}
		if !cutOff {
			facts.openAtOnce = append(facts.openAtOnce, tables.TableName(d.File))
		}
	}
	return facts, nil
}

// isCutOff reports whether the guard is dropping the packets of a realm whose gates are closed. It is not
// on the links that come from an earlier realm whose tables are at work.
func (f *guardFacts) isCutOff(ctx context.Context, d spec.Realm, earlier []spec.Realm) (bool, error) {
	dropping := slices.DeleteFunc(slices.Clone(f.links), func(l guardedLink) bool { return !l.in(d) })
	for _, other := range earlier {
		closed, err := tables.Closed(ctx, f.host.NFT(), tables.IDs(other))
		if err != nil {
			return false, err
		}
		if len(closed) == 0 {
			dropping = slices.DeleteFunc(dropping, func(l guardedLink) bool { return l.in(other) })
		}
	}
	return len(dropping) > 0, nil
}

// findGuard returns the guard's links and, if asked to, its blocks. Unless a guard is expected, it
// looks at every veth only if a bridge or a block shows that there is one.
func findGuard(expected, withBlocks bool) (facts *guardFacts, err error) {
	facts = &guardFacts{}
	if withBlocks {
		facts.blocks, err = xfrm.Blocks()
		if err != nil {
			return nil, err
		}
	}
	if !expected && len(facts.blocks) == 0 {
		guarded, err := guardedAmong(rtnl.Host.LinksOfKind("bridge"))
		if len(guarded) == 0 {
			return facts, err
		}
	}
	links, err := guardedAmong(rtnl.Host.Links())
	bridges := map[int]string{}
	for _, link := range links {
		l, err := locate(link, bridges)
		if err != nil {
			return nil, err
		}
		facts.links = append(facts.links, l)
	}
	return facts, err
}

// guardedAmong takes the results of a listing of links.
func guardedAmong(links []model.Link, err error) ([]model.Link, error) {
	if err != nil {
		return nil, err
	}
	return policyGuard.Among(links)
}

// locate finds out where a link is. bridges holds the names of the masters that have been looked up.
func locate(link model.Link, bridges map[int]string) (guardedLink, error) {
	if link.Kind == "bridge" {
		ports, err := rtnl.Host.Ports(link.Index)
		occupied := slices.ContainsFunc(ports, func(port model.Link) bool { return port.ParentNS != model.NoNSID })
		return guardedLink{Link: link, bridge: link.Name, vacant: !occupied}, err
	}
	if link.Master == 0 {
		gateways, err := rtnl.Host.UsableAddrs(link.Index)
		return guardedLink{Link: link, gateways: gateways}, err
	}
	if bridges[link.Master] == "" {
		master, err := rtnl.Host.LinkAt(link.Master)
		if master == nil {
			return guardedLink{Link: link}, err
		}
		bridges[link.Master] = master.Name
	}
	return guardedLink{Link: link, bridge: bridges[link.Master]}, nil
}

// enforced returns the realms that have networks and are not in audit mode.
func enforced(realms []spec.Realm) []spec.Realm {
	return slices.DeleteFunc(slices.Clone(realms), func(d spec.Realm) bool { return len(d.Families) == 0 || tables.Audits(d) })
}

// everyNetwork returns the links and subnets of all networks that the ledger knows, as one realm.
func everyNetwork(s desired.Snapshot) (all spec.Realm) {
	for _, n := range slices.Concat(s.InForce(), s.Disowned) {
		for _, pool := range n.Pools {
			if pool.Routed {
				addPool(&all, pool)
			}
		}
	}
	return all
}
