package reconcile

import (
	"context"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/liveness"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// observation answers the questions about the host that edits and the desired state depend on.
type observation interface {
	model.Unrecorded
	// abandoned reports whether the operator is done with a network that has no containers.
	abandoned(n model.Network) bool
}

// hostView is the observation of a full comparison. All views of one transaction share one scan of
// the namespaces, which is made by netlink alone.
type hostView struct {
	// ledger tells which of the containers that the scan finds have a record.
	ledger desired.Snapshot
	scan   func() *liveness.Scan
}

func (t *transaction) observationOf(s desired.Snapshot) hostView { return hostView{s, t.scan} }

// MayUse implements model.Unrecorded. The containers of a disowned network do not count, since
// they have other plugins' rules by now.
func (v hostView) MayUse(prefix netip.Prefix) bool {
	holdsPrefix := func(s model.Subnet) bool { return s.Prefix.Contains(prefix.Addr()) && s.Prefix.Bits() <= prefix.Bits() }
	for _, n := range v.ledger.Disowned {
		if slices.ContainsFunc(n.Subnets, holdsPrefix) {
			return false
		}
	}
	recorded := func(addr netip.Addr) bool {
		return slices.ContainsFunc(v.ledger.Attachments, func(rec *model.Attachment) bool { return rec.Has(addr) })
	}
	return v.scan().JudgeSubnet(prefix, recorded) != liveness.Gone
}

// abandoned reports whether a bridge of the network has been deleted, or is the operator's own and
// has been changed.
func (hostView) abandoned(n model.Network) bool {
	return slices.ContainsFunc(n.Links.Bridges, func(b model.Bridge) bool {
		link, err := rtnl.Host.LinkNamed(b.Name)
		if link == nil {
			return err == nil
		}
		if hostnet.Ours(link) {
			return false
		}
		b.Localnet = b.Localnet && n.Serves(model.IPv4)
		return len(diffLinks(model.Links{Bridges: []model.Bridge{b}}).Drift) > 0
	})
}

// disownedBridges returns those of the networks that are being left to other plugins.
func (v hostView) disownedBridges() (names []string) {
	for _, n := range v.ledger.Disowned {
		for _, bridge := range n.Links.Bridges {
			names = append(names, bridge.Name)
		}
	}
	return names
}

func diffLinks(want model.Links) model.Report {
	return (&hostnet.Syncer{Want: want}).Diff(context.Background())
}

// observe looks at the host, once, for all that the desired state depends on besides the ledger. It
// leaves the facts in c, and brings the ledger's notes and the features' parts up to date with them.
func (c *comparison) observe(ctx context.Context, before desired.Snapshot) {
	host := c.observationOf(c.Snapshot)
	asked := desired.Of(c.Snapshot, desired.Facts{})
	notes := c.Snapshot.Notes

	c.facts = desired.Facts{Unrecorded: host, Interrupted: c.cache.interrupted}
	notes.Owned = c.observeOwned(before, asked, host)
	notes.Transit = c.observeTransit(ctx, asked.Links)
	c.keepNotes(notes)

	for _, f := range c.features {
		observer, observes := f.Feature.(Observer)
		if !observes {
			continue
		}
		part, err := observer.Observe(ctx, c.Host, before, c.Snapshot)
		if err != nil {
			f.unobserved = err
			continue
		}
		c.Snapshot = c.Snapshot.WithPart(part)
	}
}

// keepNotes replaces the ledger's notes, and stores them unless the comparison only looks.
func (c *comparison) keepNotes(notes model.Notes) {
	if !c.looksOnly {
		c.Tolerate("cannot update the ledger", c.Store.PutNotes(c.Snapshot.Notes, notes))
	}
	c.Snapshot.Notes = notes
}
