package attach

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/cnierr"
	"nomad-bridge-cni/internal/config"
	"nomad-bridge-cni/internal/hostnet"
	"nomad-bridge-cni/internal/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/lock"
	"nomad-bridge-cni/pkg/portmap"
)

// rival is a running container that has one of an attachment's host ports.
type rival struct {
	mapping portmap.Mapping
	owner   string
}

// rivals returns the first contested mapping of each.
func (o *outcome) rivals(rec *ledger.Record) []rival {
	rivals := recordedRivals(rec, o.live)
	for _, stock := range o.unowned {
		known := slices.ContainsFunc(slices.Concat(o.live, o.pending), func(r *ledger.Record) bool { return r.Owner() == stock.Owner })
		m, contested := firstConflict(rec, stock.Mappings, nil)
		if known || !contested {
			continue
		}
		if slices.ContainsFunc(stock.Addrs, func(a netip.Addr) bool { return o.orphaned(netip.PrefixFrom(a, a.BitLen()), rec) }) {
			rivals = append(rivals, rival{m, fmt.Sprintf("container %s on network %s, which stock plugins attached", stock.Owner.ContainerID, stock.Owner.Network)})
		}
	}
	return rivals
}

func recordedRivals(rec *ledger.Record, others []*ledger.Record) (rivals []rival) {
	for _, other := range others {
		if m, contested := firstConflict(rec, other.Ports.Mappings, other.Network.Chains); contested && other.Key() != rec.Key() {
			rivals = append(rivals, rival{m, other.String()})
		}
	}
	return rivals
}

// firstConflict returns a mapping of rec that collides with one of theirs, in a
// family that both sides have. Nil bases stand for every family.
func firstConflict(rec *ledger.Record, theirs []portmap.Mapping, bases []model.SharedChains) (portmap.Mapping, bool) {
	byPort := map[uint16][]portmap.Mapping{}
	for _, m := range theirs {
		byPort[m.HostPort] = append(byPort[m.HostPort], m)
	}
	for _, base := range rec.Network.Chains {
		if bases != nil && !slices.ContainsFunc(bases, func(b model.SharedChains) bool { return b.Family == base.Family }) {
			continue
		}
		family := base.Family.Unspecified()
		for _, m := range rec.Ports.Mappings {
			if m.Serves(family) && slices.ContainsFunc(byPort[m.HostPort], func(o portmap.Mapping) bool { return o.Serves(family) && m.Conflicts(o) }) {
				return m, true
			}
		}
	}
	return portmap.Mapping{}, false
}

// refusePorts fails if a running container, or an ADD under way, has one of rec's
// host ports.
func (h *host) refusePorts(ctx context.Context, rec *ledger.Record) error {
	pending, _, err := h.Store.All(ledger.Pending)
	if err != nil {
		return err
	}
	rivals := recordedRivals(rec, slices.DeleteFunc(pending, func(other *ledger.Record) bool {
		held, err := lock.Try(h.Store.AttachmentLock(other.Key()))
		if err == nil {
			held.Remove()
		}
		return err == nil || other.Order != 0 // abandoned, or on its way out
	}))
	if len(rivals) == 0 && h.digest.Contested(rec.Key(), rec.Ports.Mappings) {
		out, err := h.reconcile(ctx, pass{wanted: rec.Network.Name})
		if err != nil {
			return err
		}
		rivals = out.rivals(rec)
	}
	if len(rivals) > 0 {
		return cnierr.PortTaken.Errorf(`host port %s belongs to %s; stop that container, choose another port, or set "portConflict": "newest"`,
			rivals[0].mapping, rivals[0].owner)
	}
	return nil
}

// checkPools fails if n cannot coexist with a network that has running
// containers. It returns the idle networks that stand in its way.
func (w *world) checkPools(n ledger.Network, self ledger.Key) (idle []ledger.Network, err error) {
	for _, rec := range slices.Concat(w.live, w.pending) {
		if err := Clash(n, rec.Network); err != nil && rec.Key() != self {
			return nil, cnierr.Config.Errorf("network %s has running containers: %w", rec.Network.Name, err)
		}
	}
	for _, other := range w.networks {
		if other.Name != n.Name && Clash(n, other) != nil {
			idle = append(idle, other)
		}
	}
	return idle, nil
}

// Clash returns why two networks cannot both have containers, or nil.
func Clash(n, other ledger.Network) error {
	for _, a := range n.Pools {
		for _, b := range other.Pools {
			for _, ra := range a.Ranges {
				for _, rb := range b.Ranges {
					if why, fix := rangeClash(a, b, ra, rb); why != "" {
						return config.Faultf("", "subnet %s of network %s and subnet %s of network %s %s", ra.Subnet, n.Name, rb.Subnet, other.Name, why).
							Fixf("%s", fix)
					}
				}
			}
		}
	}
	return nil
}

func rangeClash(a, b model.Pool, ra, rb model.Range) (why, fix string) {
	inOther := func(p model.Pool, r model.Range) bool {
		return slices.ContainsFunc(p.Ranges, func(o model.Range) bool { return o.Subnet == r.Subnet })
	}
	switch {
	case a.Dir != "" && b.Dir != "" && a.Dir != b.Dir && ra.Overlaps(rb):
		return "overlap with separate leases, so two containers could get one address", "give each network its own subnet or range"
	case a.Routed && b.Routed && a.Link != b.Link && ra.Subnet.Overlaps(rb.Subnet):
		return "overlap on different links, so only one could be routed", "choose another subnet, or stop those containers first"
	case a.Routed && b.Routed && a.Link == b.Link && a.Link != "" && ra.First.Is4() && rb.First.Is4() && !inOther(b, ra) && !inOther(a, rb):
		return fmt.Sprintf("would share bridge %s, which holds one IPv4 gateway", a.Link), `set "bridge" to another name`
	}
	return "", ""
}

// checkBridges fails if a bridge of some other program, such as a stock network's
// or Docker's, already routes one of n's subnets. Bridges that we made for the
// known networks are dealt with by checkPools.
func checkBridges(n ledger.Network, known []ledger.Network) error {
	for _, pool := range n.Pools {
		for _, r := range pool.Ranges {
			if !pool.Routed {
				break
			}
			bridges, err := hostnet.BridgesWithin(r.Subnet)
			if err != nil {
				return err
			}
			for _, bridge := range bridges {
				retiring := hostnet.Ours(bridge) && slices.ContainsFunc(known, func(k ledger.Network) bool {
					return slices.ContainsFunc(k.Host.Bridges, func(b model.Bridge) bool { return b.Name == bridge.Name })
				})
				if bridge.Name != pool.Link && !retiring {
					return cnierr.Config.Errorf("subnet %s of network %s overlaps that of bridge %s, which has separate leases and would get "+
						"the containers' traffic; choose another subnet, or delete that bridge if it is unused", r.Subnet, n.Name, bridge.Name)
				}
			}
		}
	}
	return nil
}

// checkPolicy fails if n shares a subnet with a network that filters it otherwise.
// Rules cannot tell their containers apart.
func (h *host) checkPolicy(n ledger.Network) error {
	if n.Equal(h.Store.Network(n.Name)) {
		return nil
	}
	others, err := h.Store.Networks()
	for _, other := range others {
		for _, theirs := range other.Subnets {
			if other.Name != n.Name && slices.ContainsFunc(n.Subnets, func(s model.Subnet) bool {
				published := s.Ingress == model.IngressPublished
				return s.Same(theirs) && (published != (theirs.Ingress == model.IngressPublished) || !slices.Equal(s.AllowFrom, theirs.AllowFrom))
			}) {
				if len(h.digest.Holders(other.Name)) > 0 {
					return cnierr.Config.Errorf(`networks %s and %s share %s but differ in "ingress" or "allowFrom"; give each its own bridge and subnet`,
						n.Name, other.Name, theirs.Prefix)
				}
				h.rulesHold = false
				err = errors.Join(err, h.Store.DeleteNetwork(other.Name))
			}
		}
	}
	return err
}

// holderOf returns the record, other than self's, that has addr on the network.
func (e *Engine) holderOf(holders map[netip.Addr]ledger.Key, addr netip.Addr, self ledger.Key) *ledger.Record {
	key, held := holders[addr]
	if !held || key == self {
		return nil
	}
	rec, _ := e.Store.Get(ledger.Ready, key)
	return rec
}

func addressTaken(addr netip.Addr, owner string) error {
	return cnierr.AddressTaken.Errorf("address %s belongs to %s, which is still running; stop it, or ask for another address", addr, owner)
}
