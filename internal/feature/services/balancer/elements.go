package balancer

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// Service is what the kernel needs of a service in one family. It is much smaller than a catalog.Service.
type Service struct {
	Addr    netip.Addr
	Targets []Target
}

// Target is an instance that gets traffic.
type Target struct {
	At  netip.AddrPort
	Via catalog.Via
}

// ServicesOf returns a Service for each address of a service.
func ServicesOf(s catalog.Service) (all []Service) {
	counted := s.Counted()
	for _, addr := range s.Addrs {
		targets := make([]Target, 0, len(counted))
		for _, i := range counted {
			if i.At.Addr().BitLen() == addr.BitLen() && i.Obstacle() == "" {
				targets = append(targets, Target{i.At, i.Via})
			}
		}
		all = append(all, Service{addr, slices.Compact(targets)})
	}
	return all
}

// destination returns where an audience's connections are sent. A packet's destination is translated only once
// on a host, so a mapped port of this host would not answer.
func (t Target) destination(audience Audience) netip.AddrPort {
	hasRoute := t.Via.Network == "" || t.Via.Network == audience.Network
	if t.Via.To.IsValid() && hasRoute {
		return t.Via.To
	}
	return t.At
}

func (d Design) appendServices(elements []nft.Element, services []Service) []nft.Element {
	count := len(services)
	for _, s := range services {
		count += len(s.Targets)
	}
	elements = slices.Grow(elements, count*len(d.Audiences))
	for _, m := range d.allMaps() {
		servicesMap := m.name(mapServices)
		instancesMap := m.name(mapInstances)
		for _, s := range services {
			if len(s.Targets) == 0 || nft.FamilyOf(s.Addr) != m.Family || !d.serves(s.Addr) {
				continue
			}
			addr := s.Addr.AsSlice()
			elements = append(elements, nft.Element{Set: servicesMap, Key: nft.Key(addr), Jump: m.pickChain(slotsFor(len(s.Targets)))})
			for slot, target := range s.Targets {
				to := target.destination(d.Audiences[m.audience])
				key := nft.Key(addr, nft.Native(uint32(slot)))
				elements = append(elements, nft.Element{Set: instancesMap, Key: key, Value: nft.Key(to.Addr().AsSlice(), nft.Big16(to.Port()))})
			}
		}
	}
	return elements
}

// containerElements returns those of a container on any network, since any may be an instance.
func (d Design) containerElements(rec *model.Attachment) (elements []nft.Element) {
	families := d.families()
	for _, addr := range rec.Addrs() {
		if f := nft.FamilyOf(addr); slices.Contains(families, f) {
			elements = append(elements, nft.Element{Set: f.Set(setSelf), Key: nft.Key(addr.AsSlice(), addr.AsSlice())})
		}
	}
	for _, target := range rec.Ports.Targets {
		addr := target.Addr()
		f := nft.FamilyOf(addr)
		for _, m := range rec.Ports.Mappings {
			if slices.Contains(families, f) && m.Serves(addr) && !m.HostIP.IsLoopback() {
				key := nft.Key(addr.AsSlice(), []byte{m.Protocol.Number()}, nft.Big16(m.ContainerPort))
				elements = append(elements, nft.Element{Set: f.Set(setMapped), Key: key})
			}
		}
	}
	return elements
}
