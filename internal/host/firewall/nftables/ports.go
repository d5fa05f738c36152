package nftables

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	nft "github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// elementsPerMessage keeps each list below netlink's 16-bit attribute length,
// beyond which the library silently truncates it.
const elementsPerMessage = 512

// portMap maps [host address .] protocol . port to container address . port.
type portMap struct {
	name     string
	family   model.Family
	specific bool
}

// portMaps is in lookup order: a specific address before the wildcard.
var portMaps = []portMap{
	{"hostip_ports4", model.IPv4, true},
	{"ports4", model.IPv4, false},
	{"hostip_ports6", model.IPv6, true},
	{"ports6", model.IPv6, false},
}

// elements is the content of all the maps.
type elements map[firewall.Socket]netip.AddrPort

func elementsOf(forwards firewall.Forwards) elements {
	out := make(elements, len(forwards))
	for socket, forward := range forwards {
		// Our chains run before iptables', so a newer mapping of one address there
		// has to be repeated here, or an older wildcard of ours would win.
		wildcard, covered := forwards[socket.Wildcard()]
		if served(forward) || (covered && served(wildcard)) {
			out[socket] = forward.To
		}
	}
	return out
}

func served(f firewall.Forward) bool { return f.By.Backend == model.NFTables && !f.By.Opaque }

func targetsOf(e elements) []netip.Addr {
	var addrs []netip.Addr
	for _, to := range e {
		addrs = append(addrs, to.Addr())
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return slices.Compact(addrs)
}

func hostPrefix(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// wantedElements adds to the elements of want those of have that may serve a
// container without a record, unless a port set has taken their port.
func wantedElements(report *firewall.Report, have elements, want model.Rules) elements {
	forwards := firewall.Resolve(want.PortSets)
	wanted := elementsOf(forwards)
	for socket, to := range have {
		if _, taken := forwards[socket]; !taken && report.KeepOrphan(want, hostPrefix(to.Addr())) {
			wanted[socket] = to
			report.OrphanPorts = append(report.OrphanPorts, firewall.StockContainer{Addrs: []netip.Addr{to.Addr()}, Mappings: []portmap.Mapping{socket.Mapping(to.Port())}})
		}
	}
	slices.SortFunc(report.OrphanPorts, func(a, b firewall.StockContainer) int {
		return strings.Compare(a.Mappings[0].String(), b.Mappings[0].String())
	})
	slices.SortFunc(report.Orphans, netip.Prefix.Compare)
	return wanted
}

// elementChange is what to delete from the maps, and what to add to them.
type elementChange struct{ stale, missing elements }

func changeOf(have, want elements) elementChange {
	return elementChange{stale: have.without(want), missing: want.without(have)}
}

// updateOf is the change for port sets whose ports no other has.
func updateOf(before, after []model.PortSet) elementChange {
	return changeOf(elementsOf(firewall.Resolve(before)), elementsOf(firewall.Resolve(after)))
}

func (e elements) without(other elements) elements {
	rest := maps.Clone(e)
	maps.DeleteFunc(rest, func(socket firewall.Socket, to netip.AddrPort) bool { return other[socket] == to })
	return rest
}

func (e elementChange) noteIn(report *firewall.Report) {
	note := func(kind model.DriftKind, changed elements) {
		for _, addr := range targetsOf(changed) {
			report.Note(kind, fmt.Sprintf("nftables port mappings to %s", addr))
			report.Rewired = append(report.Rewired, addr)
		}
	}
	note(model.Stale, e.stale)
	note(model.Missing, e.missing)
}

// queueElements puts deletions first, since a key that changes hands must be free.
func (c *Conn) queueElements(change elementChange) error {
	return errors.Join(change.stale.queue(c.nft.SetDeleteElements), change.missing.queue(c.nft.SetAddElements))
}

func (e elements) queue(operation func(*nft.Set, []nft.SetElement) error) error {
	byMap := map[portMap][]nft.SetElement{}
	for socket, to := range e {
		m := mapFor(socket)
		byMap[m] = append(byMap[m], m.encode(socket, to))
	}
	for m, list := range byMap {
		for part := range slices.Chunk(list, elementsPerMessage) {
			if err := operation(m.set(), part); err != nil {
				return err
			}
		}
	}
	return nil
}

func mapFor(socket firewall.Socket) portMap {
	return portMaps[slices.IndexFunc(portMaps, func(m portMap) bool {
		return m.family == model.FamilyOf(socket.Addr()) && m.specific != socket.Addr().IsUnspecified()
	})]
}

func (m portMap) set() *nft.Set {
	addr := nft.TypeIPAddr
	if m.family == model.IPv6 {
		addr = nft.TypeIP6Addr
	}
	key := []nft.SetDatatype{nft.TypeInetProto, nft.TypeInetService}
	if m.specific {
		key = slices.Insert(key, 0, addr)
	}
	return &nft.Set{
		Table: table, Name: m.name, IsMap: true,
		KeyType:  nft.MustConcatSetType(key...),
		DataType: nft.MustConcatSetType(addr, nft.TypeInetService),
	}
}

// encode pads each field of a concatenation to four bytes, as registers are.
func (m portMap) encode(socket firewall.Socket, to netip.AddrPort) nft.SetElement {
	port := func(b []byte, p uint16) []byte { return append(binary.BigEndian.AppendUint16(b, p), 0, 0) }
	var key []byte
	if m.specific {
		key = socket.Addr().AsSlice()
	}
	return nft.SetElement{
		Key: port(append(key, socket.Protocol, 0, 0, 0), socket.Port()),
		Val: port(to.Addr().AsSlice(), to.Port()),
	}
}

func (m portMap) decode(e nft.SetElement) (socket firewall.Socket, to netip.AddrPort, ok bool) {
	size, host := layouts[m.family].addrLen, m.family.Unspecified()
	key := e.Key
	if m.specific && len(key) > int(size) {
		host, _ = netip.AddrFromSlice(key[:size])
		key = key[size:]
	}
	if len(key) != 8 || len(e.Val) != int(size)+4 || m.specific == host.IsUnspecified() {
		return socket, to, false
	}
	addr, _ := netip.AddrFromSlice(e.Val[:size])
	return firewall.Socket{Protocol: key[0], AddrPort: netip.AddrPortFrom(host, binary.BigEndian.Uint16(key[4:]))},
		netip.AddrPortFrom(addr, binary.BigEndian.Uint16(e.Val[size:])), true
}

// lookupRule translates a new connection to a local address through the map.
func (m portMap) lookupRule() rule {
	l := layouts[m.family]
	exprs := l.isFamily()
	if m.family == model.IPv6 {
		// IPv6 has no route_localnet. Left alone, ::1 refuses at once, and a
		// client of "localhost" moves on to 127.0.0.1.
		exprs = append(exprs, l.matchPrefix(l.dst, firewall.Match[netip.Prefix]{Value: hostPrefix(netip.IPv6Loopback()), Not: true})...)
	}
	exprs = append(exprs, isLocal(expr.Fib{FlagDADDR: true})...)
	next := uint32(unix.NFT_REG32_00)
	if m.specific {
		exprs = append(exprs, &expr.Payload{DestRegister: next, Base: expr.PayloadBaseNetworkHeader, Offset: l.dst, Len: l.addrLen})
		next += l.addrLen / 4
	}
	return rule{comment: "mapped " + m.name, exprs: append(exprs,
		&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: next},
		&expr.Payload{DestRegister: next + 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2},
		&expr.Lookup{SourceRegister: unix.NFT_REG32_00, DestRegister: unix.NFT_REG32_00, IsDestRegSet: true, SetName: m.name},
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(l.nfproto), RegAddrMin: unix.NFT_REG32_00, RegProtoMin: unix.NFT_REG32_00 + l.addrLen/4},
	)}
}
