package policy

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

// realmsIn returns what each stored realm amounts to: its policy, and to whom that applies.
func realmsIn(s desired.Snapshot) []spec.Realm {
	realms := localRealms(s)
	if len(realms) == 0 {
		return nil
	}
	directory := s.Directory()
	for i, stored := range PartOf(s).Realms {
		addResolvers(&realms[i], stored, s, directory)
		for _, r := range directory.Remote {
			// A network that the ledger has lost may have been in any realm, so each keeps its ranges closed.
			if r.Lost || stored.Network(r.Network) != nil {
				realms[i].Remote = append(realms[i].Remote, r)
			}
		}
		if len(realms[i].Remote) > 0 {
			realms[i].Unmasqueraded = unmasqueraded(s, stored)
		}
	}
	return realms
}

// unmasqueraded returns the traffic that a realm's networks leave its source address.
func unmasqueraded(s desired.Snapshot, stored StoredRealm) (kept []spec.Traffic) {
	for _, n := range s.Networks {
		if stored.Network(n.Name) == nil {
			continue
		}
		for _, subnet := range n.Subnets {
			destinations := subnet.NoMasquerade
			if !subnet.Masquerade {
				everywhere := netip.PrefixFrom(model.FamilyOf(subnet.Prefix.Addr()).Unspecified(), 0)
				destinations = []netip.Prefix{everywhere}
			}
			for _, to := range destinations {
				kept = append(kept, spec.Traffic{From: subnet.Prefix, To: to})
			}
		}
	}
	return kept
}

// realmsWith is realmsIn for a ledger that had these realms in place of its own.
func realmsWith(s desired.Snapshot, stored ...StoredRealm) []spec.Realm {
	return realmsIn(s.WithPart(Part{Realms: stored, labelling: PartOf(s).labelling}))
}

// localRealms is realmsIn without what lies on other nodes.
func localRealms(s desired.Snapshot) (realms []spec.Realm) {
	for _, stored := range PartOf(s).Realms {
		d := withoutMembers(s, stored)
		for _, rec := range s.In(model.Attached) {
			if stored.Network(rec.Network.Name) != nil && slices.ContainsFunc(rec.Addrs(), d.Covers) {
				d.Members = append(d.Members, spec.MemberOf(rec))
			}
		}
		d.Members = append(d.Members, unrecordedMembers(s, stored)...)
		realms = append(realms, d)
	}
	return realms
}

// unrecordedMembers returns those of a realm's containers that only their labels tell of. An address
// that a record or another label has too proves nothing, so such a container stays closed.
func unrecordedMembers(s desired.Snapshot, stored StoredRealm) (members []spec.Member) {
	labels := unrecordedLabels(s, stored)
	holders := map[netip.Addr]int{}
	for _, l := range labels {
		for _, addr := range l.Addrs {
			holders[addr]++
		}
	}
	for _, l := range labels {
		shared := slices.ContainsFunc(l.Addrs, func(addr netip.Addr) bool { return holders[addr] > 1 })
		if !l.nameless && !shared {
			members = append(members, l.Member)
		}
	}
	return members
}

// unrecordedLabels returns the labels of a realm's networks whose veth and addresses no record has.
func unrecordedLabels(s desired.Snapshot, stored StoredRealm) (labels []label) {
	all := PartOf(s).labelling.labels
	if len(all) == 0 {
		return nil
	}
	veths := map[string]bool{}
	addrs := map[netip.Addr]bool{}
	for _, rec := range s.Attachments {
		m := spec.MemberOf(rec)
		for _, veth := range m.Veths {
			veths[veth.Veth] = true
		}
		for _, addr := range m.Addrs {
			addrs[addr] = true
		}
	}
	for _, l := range all {
		recorded := veths[l.veth()] || slices.ContainsFunc(l.Addrs, func(addr netip.Addr) bool { return addrs[addr] })
		if !recorded && stored.Network(l.Network) != nil {
			labels = append(labels, l)
		}
	}
	return labels
}

// withoutMembers returns a realm's policy, links and subnets, without its members.
func withoutMembers(s desired.Snapshot, stored StoredRealm) spec.Realm {
	d := spec.Realm{File: stored.File, Text: stored.Text, Index: stored.Index}
	for _, n := range s.InForce() {
		if stored.Network(n.Name) == nil {
			continue
		}
		for _, pool := range n.Pools {
			if pool.Routed {
				addPool(&d, pool)
			}
		}
	}
	for _, l := range unrecordedLabels(s, stored) {
		addStray(&d, l)
	}
	slices.Sort(d.Families)
	slices.Sort(d.Bridges)
	slices.SortFunc(d.Gateways, netip.Addr.Compare)
	slices.SortFunc(d.Subnets, netip.Prefix.Compare)
	slices.SortFunc(d.PTP, netip.Prefix.Compare)
	return d
}

func addPool(d *spec.Realm, pool model.Pool) {
	for _, r := range pool.Ranges {
		d.Families = model.Union(d.Families, model.FamilyOf(r.Gateway))
		d.Subnets = model.Union(d.Subnets, r.Subnet)
		d.Gateways = model.Union(d.Gateways, r.Gateway)
		if pool.Link == "" {
			d.PTP = model.Union(d.PTP, r.Subnet)
		} else {
			d.Bridges = model.Union(d.Bridges, pool.Link)
		}
	}
}

// addStray makes a realm cover a container whose subnet the ledger no longer knows.
func addStray(d *spec.Realm, l label) {
	for _, addr := range l.Addrs {
		if d.Covers(addr) {
			continue
		}
		alone := netip.PrefixFrom(addr, addr.BitLen())
		d.Families = model.Union(d.Families, model.FamilyOf(addr))
		d.Subnets = append(d.Subnets, alone)
		if bridge := l.Veths[0].Bridge; bridge == "" {
			d.PTP = append(d.PTP, alone)
		} else {
			d.Bridges = model.Union(d.Bridges, bridge)
		}
	}
}

// evaluatorsOf returns the policy in force in each realm that has networks.
func evaluatorsOf(realms []spec.Realm) (evaluators []*spec.Evaluator, err error) {
	for _, d := range realms {
		if len(d.Subnets) == 0 {
			continue
		}
		evaluator, err := evaluatorOf(d)
		if err != nil {
			return nil, err
		}
		evaluators = append(evaluators, evaluator)
	}
	return evaluators, nil
}

// evaluatorOf returns a realm under the policy of its text.
func evaluatorOf(d spec.Realm) (*spec.Evaluator, error) {
	p, err := tables.Parse(d.File, d.Text)
	if err != nil {
		return nil, err
	}
	own, err := hostnet.Addrs()
	if err != nil {
		return nil, err
	}
	return p.In(d, own), nil
}
