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
		err := Clash(n, rec.Network)
		if err != nil && rec.Key() != self {
			return cnierr.Config.Errorf("network %s has running containers: %w", rec.Network.Name, err)
		}
	}
	return nil
}

// Clash returns why two networks cannot both have containers, or nil.
func Clash(n, other model.Network) error {
	for _, ours := range n.Pools {
		for _, theirs := range other.Pools {
			if c := poolClash(ours, theirs); c != nil {
				const format = "subnet %s of network %s and subnet %s of network %s %s"
				return config.Faultf("", format, c.ours, n.Name, c.theirs, other.Name, c.why).Fixf("%s", c.fix)
			}
		}
	}
	return nil
}

// clash is two subnets that cannot both have containers.
type clash struct {
	ours, theirs netip.Prefix
	why, fix     string
}

// poolClash returns the first clash between the pools' ranges, or nil.
func poolClash(a, b model.Pool) *clash {
	for _, ra := range a.Ranges {
		for _, rb := range b.Ranges {
			if why, fix := rangeClash(a, b, ra, rb); why != "" {
				return &clash{ours: ra.Subnet, theirs: rb.Subnet, why: why, fix: fix}
			}
		}
	}
	return nil
}

// rangeClash says why the range ra of pool a cannot be used beside the range rb of pool b. Both
// results are empty if it can.
func rangeClash(a, b model.Pool, ra, rb model.Range) (why, fix string) {
	separateLeases := a.Dir != "" && b.Dir != "" && a.Dir != b.Dir
	if separateLeases && ra.Overlaps(rb) {
		return "overlap with separate leases, so two containers could get one address", "give each network its own subnet or range"
	}
	if !a.Routed || !b.Routed {
		return "", ""
	}
	if a.Link != b.Link && ra.Subnet.Overlaps(rb.Subnet) {
		return "overlap on different links, so only one could be routed", "choose another subnet, or stop those containers first"
	}
	sameBridge := a.Link == b.Link && a.Link != ""
	bothIPv4 := ra.First.Is4() && rb.First.Is4()
	shareSubnet := hasSubnet(b, ra.Subnet) || hasSubnet(a, rb.Subnet)
	if sameBridge && bothIPv4 && !shareSubnet {
		return fmt.Sprintf("would share bridge %s, which holds one IPv4 gateway", a.Link), `set "bridge" to another name`
	}
	return "", ""
}

func hasSubnet(pool model.Pool, subnet netip.Prefix) bool {
	return slices.ContainsFunc(pool.Ranges, func(r model.Range) bool { return r.Subnet == subnet })
}

// CheckAccess fails if n, or one of its containers, shares a subnet with running containers of a
// network that admits other clients. Rules go by the subnet, and could not tell them apart.
func (s Snapshot) CheckAccess(n model.Network) error {
	own := s.subnetsOf(n)
	for _, rec := range s.In(model.Attached) {
		if rec.Network.Name == n.Name {
			continue
		}
		for _, subnet := range rec.Network.Subnets {
			if !slices.ContainsFunc(own, subnet.Same) {
				continue
			}
			ours := subnet.WithAccess(n.Access)
			theirs := subnet.WithAccess(s.accessOf(rec))
			if !sameLimits(ours, theirs) {
				return cnierr.Config.Errorf(`networks %s and %s share %s but differ in "ingress" or "allowFrom"; `+
					"give each its own bridge and subnet", n.Name, rec.Network.Name, subnet.Prefix)
			}
		}
	}
	return nil
}

// subnetsOf returns n's subnets, and those that its running containers still have.
func (s Snapshot) subnetsOf(n model.Network) []model.Subnet {
	all := slices.Clone(n.Subnets)
	for _, rec := range s.In(model.Attached) {
		if rec.Network.Name != n.Name {
			continue
		}
		for _, subnet := range rec.Network.Subnets {
			if !slices.ContainsFunc(all, subnet.Same) {
				all = append(all, subnet)
			}
		}
	}
	return all
}

// sameLimits reports whether both subnets' rules drop the same clients.
func sameLimits(a, b model.Subnet) bool {
	aPublished := a.Ingress == model.IngressPublished
	bPublished := b.Ingress == model.IngressPublished
	return aPublished == bPublished && slices.Equal(a.AllowFrom, b.AllowFrom)
}

// ErrDuplicate is in the error for an address that two containers would have.
var ErrDuplicate = errors.New("IPAM gave out an address that is in use")

// CheckAddrs is the last guard against two running containers on one address, for
// IPAM plugins that keep no leases and for leases lost during the call.
func (s Snapshot) CheckAddrs(rec *model.Attachment) error {
	for _, other := range s.In(model.Attached) {
		if other.Network.Name != rec.Network.Name {
			continue
		}
		for _, addr := range other.Addrs() {
			if rec.Has(addr) && other.Key() != rec.Key() {
				return errors.Join(AddressTaken(addr, other.String()), ErrDuplicate)
			}
		}
	}
	return nil
}

// AddressTaken returns the error for an address whose owner is still running.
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
		mapping, contested := Contested(rec, other.ContainerID, other.Ports.Mappings, other.Network.Serves)
		if contested && other.Key() != rec.Key() {
			rivals = append(rivals, Rival{Mapping: mapping, Owner: other.String()})
		}
	}
	return rivals
}

// Contested returns the first mapping of rec that collides with one of theirs, in a family that both
// sides serve. owner is their container's ID, and served tells their families.
func Contested(rec *model.Attachment, owner string, theirs []portmap.Mapping, served func(model.Family) bool) (portmap.Mapping, bool) {
	theirsByPort := map[uint16][]portmap.Mapping{}
	for _, m := range theirs {
		// A runtime sends a container's mappings to each of its networks, and the container answers
		// through any of them. So it is no rival of itself.
		isOwn := owner == rec.ContainerID && slices.Contains(rec.Ports.Mappings, m)
		if !isOwn {
			theirsByPort[m.HostPort] = append(theirsByPort[m.HostPort], m)
		}
	}
	for _, family := range model.Families {
		if !rec.Network.Serves(family) || !served(family) {
			continue
		}
		for _, m := range rec.Ports.Mappings {
			if collides(m, theirsByPort[m.HostPort], family) {
				return m, true
			}
		}
	}
	return portmap.Mapping{}, false
}

// collides reports whether m and one of the others would take the same clients of a family.
func collides(m portmap.Mapping, others []portmap.Mapping, family model.Family) bool {
	anyAddr := family.Unspecified()
	if !m.Serves(anyAddr) {
		return false
	}
	return slices.ContainsFunc(others, func(o portmap.Mapping) bool { return o.Serves(anyAddr) && m.Conflicts(o) })
}
