package desired

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/portmap"
)

// CheckPools fails if n cannot coexist with a network that has containers other
// than the attachment self.
func (s Snapshot) CheckPools(n model.Network, self model.Key) error {
	for _, rec := range s.In(model.Adding, model.Attached) {
		if err := Clash(n, rec.Network); err != nil && rec.Key() != self {
			return cnierr.Config.Errorf("network %s has running containers: %w", rec.Network.Name, err)
		}
	}
	return nil
}

// Clash returns why two networks cannot both have containers, or nil.
func Clash(n, other model.Network) error {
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

// CheckAccess fails if n, or a container of its name, shares a subnet with running
// containers that are filtered otherwise. Rules cannot tell them apart.
func (s Snapshot) CheckAccess(n model.Network) error {
	running, own := s.In(model.Attached), slices.Clone(n.Subnets)
	for _, rec := range running {
		for _, subnet := range rec.Network.Subnets {
			if rec.Network.Name == n.Name && !slices.ContainsFunc(own, subnet.Same) {
				own = append(own, subnet)
			}
		}
	}
	for _, rec := range running {
		for _, subnet := range rec.Network.Subnets {
			ours, theirs := subnet.WithAccess(n.Access), subnet.WithAccess(s.accessOf(rec))
			differ := (ours.Ingress == model.IngressPublished) != (theirs.Ingress == model.IngressPublished) || !slices.Equal(ours.AllowFrom, theirs.AllowFrom)
			if differ && rec.Network.Name != n.Name && slices.ContainsFunc(own, subnet.Same) {
				return cnierr.Config.Errorf(`networks %s and %s share %s but differ in "ingress" or "allowFrom"; give each its own bridge and subnet`,
					n.Name, rec.Network.Name, subnet.Prefix)
			}
		}
	}
	return nil
}

// ErrDuplicate is in the error for an address that two containers would have.
var ErrDuplicate = errors.New("IPAM gave out an address that is in use")

// CheckAddrs is the last guard against two running containers on one address, for
// IPAM plugins that keep no leases and for leases lost during the call.
func (s Snapshot) CheckAddrs(rec *model.Attachment) error {
	for _, other := range s.In(model.Attached) {
		for _, addr := range other.Addrs() {
			if other.Network.Name == rec.Network.Name && rec.Has(addr) && other.Key() != rec.Key() {
				return errors.Join(AddressTaken(addr, other.String()), ErrDuplicate)
			}
		}
	}
	return nil
}

// AddressTaken is the error for an address whose owner runs.
func AddressTaken(addr netip.Addr, owner string) error {
	return cnierr.AddressTaken.Errorf("address %s belongs to %s, which is still running; stop it, or ask for another address", addr, owner)
}

// Rival is a container that has one of an attachment's host ports.
type Rival struct {
	Mapping portmap.Mapping
	Owner   string
}

// Rivals returns the other attachments in the phases that have one of rec's ports.
func (s Snapshot) Rivals(rec *model.Attachment, phases ...model.Phase) (rivals []Rival) {
	for _, other := range s.In(phases...) {
		if m, contested := Contested(rec, other.ContainerID, other.Ports.Mappings, other.Network.Serves); contested && other.Key() != rec.Key() {
			rivals = append(rivals, Rival{m, other.String()})
		}
	}
	return rivals
}

// Contested returns the first mapping of rec that collides with one of theirs, in a
// family that both sides serve. owner is their container's ID. A runtime sends a
// container's mappings to each of its networks, and it answers through any of them.
func Contested(rec *model.Attachment, owner string, theirs []portmap.Mapping, served func(model.Family) bool) (portmap.Mapping, bool) {
	byPort := map[uint16][]portmap.Mapping{}
	for _, m := range theirs {
		if owner != rec.ContainerID || !slices.Contains(rec.Ports.Mappings, m) {
			byPort[m.HostPort] = append(byPort[m.HostPort], m)
		}
	}
	for _, family := range model.Families {
		if !rec.Network.Serves(family) || !served(family) {
			continue
		}
		like := family.Unspecified()
		for _, m := range rec.Ports.Mappings {
			if m.Serves(like) && slices.ContainsFunc(byPort[m.HostPort], func(o portmap.Mapping) bool { return o.Serves(like) && m.Conflicts(o) }) {
				return m, true
			}
		}
	}
	return portmap.Mapping{}, false
}
