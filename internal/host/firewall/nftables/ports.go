package nftables

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// portMap maps [host address .] protocol . port to container address . port.
type portMap struct {
	name   string
	family nft.Family
	// specific means that its keys start with a host address.
	specific bool
}

// portMaps is in lookup order: a specific address before the wildcard.
var portMaps = []portMap{
	{"hostip_ports4", nft.IPv4, true},
	{"ports4", nft.IPv4, false},
	{"hostip_ports6", nft.IPv6, true},
	{"ports6", nft.IPv6, false},
}

func mapFor(socket firewall.Socket) portMap {
	at := slices.IndexFunc(portMaps, func(m portMap) bool {
		return m.family == nft.FamilyOf(socket.Addr()) && m.specific != socket.Addr().IsUnspecified()
	})
	return portMaps[at]
}

// key returns the fields of a packet that are looked up in the map.
func (m portMap) key() []nft.Field {
	if m.specific {
		return []nft.Field{m.family.Dst(), nft.Protocol(), nft.DstPort()}
	}
	return []nft.Field{nft.Protocol(), nft.DstPort()}
}

func (m portMap) set() *nft.Set {
	var key []nftables.SetDatatype
	for _, field := range m.key() {
		key = append(key, field.Kind)
	}
	return &nft.Set{Name: m.name, Key: nft.Concat(key...), Value: nft.Concat(m.family.AddrType(), nftables.TypeInetService)}
}

// onlyOwnAddrs ends the chain for a connection that is not for one of the host's addresses.
func onlyOwnAddrs() nft.Rule {
	target := nft.Route(expr.Fib{FlagDADDR: true, ResultADDRTYPE: true})
	return nft.Rule{Exprs: slices.Concat(target.IsNot(nft.Native(unix.RTN_LOCAL)...), nft.Return()), Comment: "not for this host"}
}

// lookupRule translates a new connection through the map.
func (m portMap) lookupRule() nft.Rule {
	var notLoopback nft.Exprs
	if m.family == nft.IPv6 {
		// IPv6 has no route_localnet. Left alone, ::1 refuses at once, and a
		// client of "localhost" moves on to 127.0.0.1.
		notLoopback = matchPrefix(m.family.Dst(), firewall.Match[netip.Prefix]{Value: model.HostPrefix(netip.IPv6Loopback()), Not: true})
	}
	return nft.Rule{
		Exprs:   slices.Concat(m.family.Packet(), notLoopback, m.family.RedirectBy(m.name, true, m.key()...)),
		Comment: "mapped " + m.name,
	}
}

// ports says where each socket of the host leads. It is the content of all the maps.
type ports map[firewall.Socket]netip.AddrPort

func portsOf(forwards firewall.Forwards) ports {
	mapped := make(ports, len(forwards))
	for socket, forward := range forwards {
		// Our chains run before iptables', so a newer mapping of one address there
		// has to be repeated here, or an older wildcard of ours would win.
		wildcard, covered := forwards[socket.Wildcard()]
		if served(forward) || (covered && served(wildcard)) {
			mapped[socket] = forward.To
		}
	}
	return mapped
}

// served reports whether this backend writes the mapping.
func served(f firewall.Forward) bool { return f.By.Backend == model.NFTables && !f.By.Opaque }

// elements returns the maps' elements, in an order that depends only on p.
func (p ports) elements() []nft.Element {
	elements := make([]nft.Element, 0, len(p))
	for socket, to := range p {
		elements = append(elements, encode(socket, to))
	}
	slices.SortFunc(elements, func(a, b nft.Element) int {
		return cmp.Or(strings.Compare(a.Set, b.Set), strings.Compare(a.Key, b.Key))
	})
	return elements
}

func encode(socket firewall.Socket, to netip.AddrPort) nft.Element {
	m := mapFor(socket)
	key := [][]byte{{socket.Protocol}, nft.Big16(socket.Port())}
	if m.specific {
		key = slices.Insert(key, 0, socket.Addr().AsSlice())
	}
	return nft.Element{Set: m.name, Key: nft.Key(key...), Value: nft.Key(to.Addr().AsSlice(), nft.Big16(to.Port()))}
}

// portsIn decodes elements, and leaves out any that encode cannot have made.
func portsIn(elements []nft.Element) ports {
	mapped := ports{}
	for _, e := range elements {
		if socket, to, ok := decode(e); ok {
			mapped[socket] = to
		}
	}
	return mapped
}

func decode(e nft.Element) (socket firewall.Socket, to netip.AddrPort, ok bool) {
	const word = 4 // A protocol and a port are each padded to this.
	at := slices.IndexFunc(portMaps, func(m portMap) bool { return m.name == e.Set })
	if at < 0 {
		return socket, to, false
	}
	m := portMaps[at]
	addrLen := int(m.family.AddrType().Bytes)
	key := []byte(e.Key)
	value := []byte(e.Value)
	host := model.Family(m.family).Unspecified()
	if m.specific && len(key) > addrLen {
		host, _ = netip.AddrFromSlice(key[:addrLen])
		key = key[addrLen:]
	}
	wellFormed := len(key) == 2*word && len(value) == addrLen+word
	if !wellFormed || m.specific == host.IsUnspecified() {
		return socket, to, false
	}
	container, _ := netip.AddrFromSlice(value[:addrLen])
	socket = firewall.Socket{Protocol: key[0], AddrPort: netip.AddrPortFrom(host, binary.BigEndian.Uint16(key[word:]))}
	return socket, netip.AddrPortFrom(container, binary.BigEndian.Uint16(value[addrLen:])), true
}

// targetsOf returns the container addresses that elements lead to, sorted.
func targetsOf(elements []nft.Element) (addrs []netip.Addr) {
	for _, to := range portsIn(elements) {
		addrs = append(addrs, to.Addr())
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}
