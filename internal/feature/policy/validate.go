package policy

import (
	"net"
	"net/netip"
	"reflect"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/desired"
)

// Validate implements reconcile.Feature. It checks the networks and the container that the edits name.
func (Feature) Validate(c reconcile.Change) error {
	part := PartOf(c.After)
	if len(part.Realms) == 0 {
		return nil
	}
	for _, choice := range reconcile.EditsOf[fileChoice](c.Edits) {
		if err := checkNetwork(c.After, choice.Network); err != nil {
			return err
		}
	}
	rec := reconcile.RecordPut(c.Edits)
	if rec == nil || rec.Phase == model.Removing {
		return nil
	}
	if d := part.RealmOf(rec.Network.Name); d != nil {
		if err := checkContainer(c, *d, rec); err != nil {
			return err
		}
	}
	if rec.Phase == model.Adding {
		return checkNetwork(c.After, rec.Network.Name)
	}
	return nil
}

// checkContainer refuses a container that the policy could take for another.
func checkContainer(c reconcile.Change, d StoredRealm, rec *model.Attachment) error {
	var macs []string
	for _, r := range reconcile.EditsOf[addArgs](c.Edits) {
		if r.doubt != nil {
			return r.doubt
		}
		macs = requestedMACs(r.args)
	}
	old := c.Before.Find(rec.Key())
	running := old != nil && old.Phase == model.Attached
	takenOver := rec.Phase == model.Attached && !rec.Published()
	if running || takenOver {
		return nil // It runs already, and to refuse it would not stop it.
	}
	// Two ADDs may both begin before either container has the MAC, so the finished record is checked
	// too. A sample is no problem then: two containers with one MAC would own the same set element,
	// and that makes the transaction start over with the whole ledger.
	for _, veth := range spec.MemberOf(rec).Veths {
		macs = append(macs, veth.MAC)
	}
	if err := checkMACs(c.After, rec, macs); err != nil {
		return err
	}
	if rec.Phase == model.Adding {
		return checkNamed(d, rec.Job)
	}
	return nil
}

// requestedMACs returns every MAC in CNI_ARGS. Of several, the stock plugins take the last.
func requestedMACs(args config.Args) (macs []string) {
	for pair := range strings.SplitSeq(string(args), ";") {
		text, isMAC := strings.CutPrefix(pair, "MAC=")
		if !isMAC {
			continue
		}
		if mac, err := net.ParseMAC(text); err == nil {
			macs = append(macs, mac.String())
		}
	}
	return macs
}

// checkMACs refuses a container with a neighbour's MAC. The bridge would send it that neighbour's
// packets, and the policy would then drop them.
func checkMACs(s desired.Snapshot, rec *model.Attachment, macs []string) error {
	if len(macs) == 0 {
		return nil
	}
	for _, other := range s.In(model.Attached) {
		if other.Key() == rec.Key() {
			continue
		}
		for _, veth := range spec.MemberOf(other).Veths {
			sameBridge := slices.ContainsFunc(rec.Network.Links.Bridges, func(b model.Bridge) bool { return b.Name == veth.Bridge })
			if sameBridge && slices.Contains(macs, veth.MAC) {
				return cnierr.Environment.Errorf("CNI_ARGS: MAC %s belongs to %s; choose another, or remove it from the job's cni args",
					veth.MAC, other)
			}
		}
	}
	return nil
}

// checkNetwork fails if no policy could hold on a network that is under one. It also fails if the
// network shares a bridge or a subnet with one that differs in its policy. A network that is under no
// policy and has no containers harms nobody, and does not count.
func checkNetwork(s desired.Snapshot, name string) error {
	part := PartOf(s)
	own := part.RealmOf(name)
	if n := s.Network(name); own != nil && n != nil && !routesAll(*n) {
		return cnierr.Config.Errorf("policyFile: network %s is not a bridge or ptp network that this host routes, with host-local "+
			"addresses and no VLAN; make it one, or remove the key and run `policy apply`", name)
	}
	counts := func(network string) bool { return part.RealmOf(network) != nil || s.Uses(network) }
	if !counts(name) {
		return nil
	}
	// Each container keeps a copy of its network, and most copies are alike.
	all := slices.CompactFunc(s.InForce(), sameLinks)
	ours := slices.DeleteFunc(slices.Clone(all), func(n model.Network) bool { return n.Name != name })
	for _, other := range all {
		if part.RealmOf(other.Name) == own {
			continue
		}
		overlaps := slices.ContainsFunc(ours, func(n model.Network) bool { return share(n, other) })
		if overlaps && counts(other.Name) {
			return cnierr.Config.Errorf(`networks %s and %s share a bridge or a subnet but differ in "policyFile"; `+
				"give both the same file and run `policy apply`, or give each its own bridge and subnet", name, other.Name)
		}
	}
	return nil
}

// routesAll reports whether all of a network's pools are behind its bridges or on veths.
func routesAll(n model.Network) bool {
	for _, pool := range n.Pools {
		onOwnBridge := slices.ContainsFunc(n.Links.Bridges, func(b model.Bridge) bool { return b.Name == pool.Link })
		if !pool.Routed || (pool.Link != "" && !onOwnBridge) {
			return false
		}
	}
	return len(n.Pools) > 0
}

func sameLinks(a, b model.Network) bool {
	return a.Name == b.Name && reflect.DeepEqual(a.Pools, b.Pools) && reflect.DeepEqual(a.Links.Bridges, b.Links.Bridges)
}

// share reports whether two networks have a bridge or a part of a subnet in common.
func share(a, b model.Network) bool {
	for _, bridge := range a.Links.Bridges {
		if slices.ContainsFunc(b.Links.Bridges, func(o model.Bridge) bool { return o.Name == bridge.Name }) {
			return true
		}
	}
	return slices.ContainsFunc(a.PoolSubnets(), func(subnet netip.Prefix) bool {
		return slices.ContainsFunc(b.PoolSubnets(), subnet.Overlaps)
	})
}
