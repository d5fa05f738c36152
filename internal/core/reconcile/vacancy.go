package reconcile

import (
	"context"
	"net/netip"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// vacancy tells whether rules or links that no record asks for still serve a
// container, whose record must then be lost. It looks at most once, by netlink alone.
type vacancy struct {
	snapshot desired.Snapshot
	// disowned are the networks that are being left to other plugins.
	disowned []model.Network
	scan     func() *liveness.Scan
}

func newVacancy(ctx context.Context, s desired.Snapshot, disowned ...model.Network) vacancy {
	return vacancy{s, disowned, sync.OnceValue(func() *liveness.Scan { return liveness.ScanNamespaces(ctx, liveness.Numbered) })}
}

// proved reports whether it is proved that nothing needs our rules for a prefix.
func (v vacancy) proved(prefix netip.Prefix) bool {
	disowned := slices.ContainsFunc(v.disowned, func(n model.Network) bool {
		return slices.ContainsFunc(n.Subnets, func(s model.Subnet) bool { return s.Prefix.Contains(prefix.Addr()) && s.Prefix.Bits() <= prefix.Bits() })
	})
	return disowned || v.scan().JudgeSubnet(prefix, func(addr netip.Addr) bool {
		return slices.ContainsFunc(v.snapshot.Attachments, func(rec *model.Attachment) bool { return rec.Has(addr) })
	}) == liveness.Gone
}

// needlessGuards returns the orphans that guard no link with route_localnet on, other
// than those that the guards inPlace do. The guard of every link is also all that closes
// the localhost ports of the subnets that were made with it, so it outlasts orphaned ones.
func (v vacancy) needlessGuards(orphans []model.LinkPattern, inPlace []model.Guard, orphanedSubnets bool) []model.LinkPattern {
	return slices.DeleteFunc(slices.Clone(orphans), func(orphan model.LinkPattern) bool {
		exposed, err := hostnet.WithLocalnet(func(name string) bool {
			return orphan.Matches(name) && !v.disownsBridge(name) && !slices.ContainsFunc(inPlace, func(g model.Guard) bool { return g.Link.Matches(name) })
		})
		return len(exposed) > 0 || err != nil || (orphan == model.EveryLink && orphanedSubnets)
	})
}

func (v vacancy) disownsBridge(name string) bool {
	return slices.ContainsFunc(v.disowned, func(n model.Network) bool {
		return slices.ContainsFunc(n.Links.Bridges, func(b model.Bridge) bool { return b.Name == name })
	})
}
