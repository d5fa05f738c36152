package hostports

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// Socket is a socket of the host's that takes new clients.
type Socket struct {
	Protocol portmap.Protocol
	netip.AddrPort
	// DualStack says that a socket on :: takes IPv4 as well.
	DualStack bool
	Inode     uint32
}

func (s Socket) String() string { return fmt.Sprintf("%s/%s", s.AddrPort, s.Protocol) }

// Listener returns the socket as records name it.
func (s Socket) Listener() model.Listener {
	return model.Listener{Protocol: s.Protocol, At: s.AddrPort}
}

// shares reports whether m, in one family, and the socket want some of the same clients.
func (s Socket) shares(m portmap.Mapping, family model.Family) bool {
	addr := s.Addr()
	if s.DualStack {
		addr = family.Unspecified()
	}
	return model.FamilyOf(addr) == family && m.Conflicts(portmap.Mapping{Protocol: s.Protocol, HostIP: addr, HostPort: s.Port()})
}

// Conflict is a mapping and a socket that want the same clients.
type Conflict struct {
	Mapping portmap.Mapping
	Socket  Socket
}

// OnLoopbackAlone reports whether the socket has only a loopback address, and the mapping
// has other addresses to serve.
func (c Conflict) OnLoopbackAlone() bool {
	return c.Socket.Addr().IsLoopback() && !c.Mapping.Specific()
}

// Find returns the conflicts of mappings in the families that are served. For a few
// ports that are free, its cost does not depend on how many sockets the host has.
func Find(mappings []portmap.Mapping, served func(model.Family) bool) (conflicts []Conflict, err error) {
	families := slices.DeleteFunc(slices.Clone(model.Families[:]), func(f model.Family) bool { return !served(f) })
	for _, protocol := range []portmap.Protocol{portmap.TCP, portmap.UDP, portmap.SCTP} {
		found, listErr := listed(maybeTaken(mappings, protocol, families), protocol, families)
		if listErr != nil {
			err = errors.Join(err, fmt.Errorf("list the host's %s sockets: %w", protocol, listErr))
			found = unlisted(mappings, protocol, families)
		}
		conflicts = append(conflicts, found...)
	}
	return conflicts, err
}

// maybeTaken returns, by host port, the mappings of one protocol that are not known to be free.
func maybeTaken(mappings []portmap.Mapping, protocol portmap.Protocol, families []model.Family) map[uint16][]portmap.Mapping {
	const mostBinds = 64 // beyond this, one listing is cheaper
	byPort := map[uint16][]portmap.Mapping{}
	for _, m := range mappings {
		if m.Protocol != protocol {
			continue
		}
		free := len(mappings) <= mostBinds && tryBind(m, families) == nil
		if !free {
			byPort[m.HostPort] = append(byPort[m.HostPort], m)
		}
	}
	return byPort
}

// listed returns the conflicts of mappings with the sockets that the kernel lists on their ports.
func listed(byPort map[uint16][]portmap.Mapping, protocol portmap.Protocol, families []model.Family) (conflicts []Conflict, err error) {
	if len(byPort) == 0 {
		return nil, nil
	}
	ports := slices.Collect(maps.Keys(byPort))
	sockets, err := list(protocol, slices.Min(ports), slices.Max(ports))
	for _, s := range sockets {
		for _, m := range byPort[s.Port()] {
			if slices.ContainsFunc(families, func(f model.Family) bool { return s.shares(m, f) }) {
				conflicts = append(conflicts, Conflict{m, s})
			}
		}
	}
	return conflicts, err
}

// unlisted returns the conflicts that binding alone can show, for a kernel that cannot list
// a protocol's sockets. Each socket is taken to have all of its mapping's addresses.
func unlisted(mappings []portmap.Mapping, protocol portmap.Protocol, families []model.Family) (conflicts []Conflict) {
	for _, m := range mappings {
		if m.Protocol != protocol {
			continue
		}
		if err := tryBind(m, families); errors.Is(err, unix.EADDRINUSE) {
			at := netip.AddrPortFrom(cmp.Or(m.HostIP, netip.IPv4Unspecified()), m.HostPort)
			conflicts = append(conflicts, Conflict{m, Socket{Protocol: protocol, AddrPort: at}})
		}
	}
	return conflicts
}

// tryBind returns nil if a mapping's port can be bound. That is one lookup in a hash
// table, where even a filtered listing walks all of it. The bind lasts microseconds,
// on a port whose clients are the container's anyway.
func tryBind(m portmap.Mapping, families []model.Family) error {
	if m.Protocol == portmap.SCTP {
		return errors.ErrUnsupported // a socket would load the module
	}
	for _, family := range families {
		addr := family.Unspecified()
		if m.Specific() {
			addr = m.HostIP
		}
		if model.FamilyOf(addr) != family || !m.Serves(addr) {
			continue
		}
		if err := bind(m.Protocol, netip.AddrPortFrom(addr, m.HostPort)); err != nil {
			return err
		}
	}
	return nil
}

func bind(protocol portmap.Protocol, at netip.AddrPort) error {
	kind := unix.SOCK_DGRAM
	if protocol == portmap.TCP {
		kind = unix.SOCK_STREAM
	}
	domain := unix.AF_INET6
	address := unix.Sockaddr(&unix.SockaddrInet6{Addr: at.Addr().As16(), Port: int(at.Port())})
	if at.Addr().Is4() {
		domain = unix.AF_INET
		address = &unix.SockaddrInet4{Addr: at.Addr().As4(), Port: int(at.Port())}
	}
	fd, err := unix.Socket(domain, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	// Otherwise :: would collide with a socket of the other family.
	if domain == unix.AF_INET6 {
		if err := unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 1); err != nil {
			return err
		}
	}
	// With SO_REUSEADDR only a listener makes a TCP bind fail, and a lingering connection does
	// not. A UDP socket must not have it, or it would share the port with a server.
	if protocol == portmap.TCP {
		if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1); err != nil {
			return err
		}
	}
	return unix.Bind(fd, address)
}

// Taken is the phrase by which a conflict can be recognised among the warnings that an ADD has stored.
const Taken = "is in use by the host's socket"

// String names both sides.
func (c Conflict) String() string {
	return fmt.Sprintf("host port %s %s %s", c.Mapping, Taken, c.Socket.AddrPort)
}
