package firewall

import (
	"net/netip"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Socket is the host side of a mapping in one family. Its address is
// unspecified if the mapping serves every local address.
type Socket struct {
	Protocol uint8
	netip.AddrPort
}

// Wildcard returns the same port on every address of the family.
func (s Socket) Wildcard() Socket {
	return Socket{s.Protocol, netip.AddrPortFrom(model.FamilyOf(s.Addr()).Unspecified(), s.Port())}
}

// Mapping returns the mapping that leads from the socket to a container's port.
func (s Socket) Mapping(containerPort uint16) portmap.Mapping {
	m := portmap.Mapping{HostIP: s.Addr(), HostPort: s.Port(), ContainerPort: containerPort}
	for _, protocol := range []portmap.Protocol{portmap.TCP, portmap.UDP, portmap.SCTP} {
		if protocol.Number() == s.Protocol {
			m.Protocol = protocol
		}
	}
	return m
}

// Forward is where a Socket leads.
type Forward struct {
	To netip.AddrPort
	// By is the port set that has won the socket.
	By *model.PortSet
}

// Forwards is the outcome of all port conflicts. A specific address takes
// precedence over the wildcard.
type Forwards map[Socket]Forward

// Resolve gives each socket to the first port set that covers it.
func Resolve(newestFirst []model.PortSet) Forwards {
	forwards := Forwards{}
	for i := range newestFirst {
		p := &newestFirst[i]
		for _, m := range p.Mappings {
			for _, target := range p.Targets {
				if !m.Serves(target.Addr()) {
					continue
				}
				socket := socketOf(m, model.FamilyOf(target.Addr()))
				if _, taken := forwards.Lookup(socket); !taken {
					forwards[socket] = Forward{netip.AddrPortFrom(target.Addr(), m.ContainerPort), p}
				}
			}
		}
	}
	return forwards
}

func socketOf(m portmap.Mapping, family model.Family) Socket {
	addr := family.Unspecified()
	if m.Specific() {
		addr = m.HostIP
	}
	return Socket{m.Protocol.Number(), netip.AddrPortFrom(addr, m.HostPort)}
}

// Lookup returns where a packet to the local socket s goes.
func (f Forwards) Lookup(s Socket) (Forward, bool) {
	forward, ok := f[s]
	if !ok {
		forward, ok = f[s.Wildcard()]
	}
	return forward, ok
}
