package model

import (
	"net/netip"
	"slices"

	"nomad-bridge-cni/pkg/portmap"
)

// MappedPort is a port of a host, and the container's port that it leads to.
type MappedPort struct {
	Protocol portmap.Protocol
	// At has an unspecified address if the port is mapped on every address of that family.
	At netip.AddrPort
	// To is not valid for a port that is only an exception to a mapping on every address.
	To netip.AddrPort
}

// MappedPorts are those of one host, after all conflicts have been settled.
type MappedPorts []MappedPort

// On returns the ports that are mapped on one address of the host, each with that address.
// A mapping of just that address comes before one of every address.
func (ports MappedPorts) On(addr netip.Addr) (found MappedPorts) {
	for _, port := range ports {
		if port.At.Addr() == addr {
			found = append(found, port)
		}
	}
	specific := found

	everyAddr := FamilyOf(addr).Unspecified()
	for _, port := range ports {
		if port.At.Addr() != everyAddr {
			continue
		}
		port.At = netip.AddrPortFrom(addr, port.At.Port())
		sameSocket := func(other MappedPort) bool { return other.Protocol == port.Protocol && other.At == port.At }
		if !slices.ContainsFunc(specific, sameSocket) {
			found = append(found, port)
		}
	}
	return slices.DeleteFunc(found, func(port MappedPort) bool { return !port.To.IsValid() })
}
