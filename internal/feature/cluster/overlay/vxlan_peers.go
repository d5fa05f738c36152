package overlay

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/nlsock"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
)

// A packet for a peer takes three steps on a VXLAN link. Its route names a next hop, a neighbour
// entry gives that hop's MAC, and an entry of the forwarding database (FDB) gives the address of the
// peer with that MAC. The entries are permanent, so nothing is ever flooded, asked for or learnt.

// nextHop returns the address that stands for a peer on the link. IPv6 takes no next hop from within
// an unreachable range, so it gets a link-local one.
func (vxlan) nextHop(peer topology.Node, subnet netip.Prefix) netip.Addr {
	if subnet.Addr().Is4() {
		return model.GatewayOf(subnet)
	}
	addr := [16]byte{0xfe, 0x80}
	copy(addr[10:], vxlanMAC(peer))
	return netip.AddrFrom16(addr)
}

// neighbour is a neighbour entry, or an entry of the FDB.
type neighbour struct {
	inFDB bool
	// addr is the peer's own address in the FDB, and otherwise a route's next hop.
	addr netip.Addr
	// mac holds the raw bytes.
	mac string
	// via is the index of the link that an entry of the FDB sends on, or 0 for any.
	via int
}

// key returns the part by which the kernel finds the entry. A new entry replaces one with the same key.
func (n neighbour) key() neighbour {
	if n.inFDB {
		return neighbour{inFDB: true, mac: n.mac}
	}
	return neighbour{addr: n.addr}
}

// change sends a request about the entry. The netlink library cannot name the link to send on.
func (n neighbour) change(link, kind, flags int) error {
	header := &netlink.Ndmsg{Family: unix.AF_INET6, Index: uint32(link), State: netlink.NUD_PERMANENT}
	if n.inFDB {
		header.Family = unix.AF_BRIDGE
		header.Flags = netlink.NTF_SELF
	} else if n.addr.Is4() {
		header.Family = unix.AF_INET
	}
	parts := []nlsock.Part{header, nl.NewRtAttr(unix.NDA_DST, n.addr.AsSlice()), nl.NewRtAttr(unix.NDA_LLADDR, []byte(n.mac))}
	if n.via != 0 {
		parts = append(parts, nl.NewRtAttr(unix.NDA_IFINDEX, nl.Uint32Attr(uint32(n.via))))
	}
	_, err := rtnl.Request(kind, flags|unix.NLM_F_ACK, parts...)
	return err
}

func (n neighbour) set(link int) error {
	return n.change(link, unix.RTM_NEWNEIGH, unix.NLM_F_CREATE|unix.NLM_F_REPLACE)
}

func (n neighbour) remove(link int) error {
	if n.inFDB {
		// This stands for every destination of the MAC. The kernel would refuse to name a link that is gone.
		n.addr = model.FamilyOf(n.addr).Unspecified()
		n.via = 0
	}
	return n.change(link, unix.RTM_DELNEIGH, 0)
}

// neighbours returns the entries that a network's link should have. A peer's entry in the FDB comes
// before the neighbour entries that lead to it.
func (v vxlan) neighbours(m topology.Mesh, via int) (entries []neighbour) {
	for _, peer := range m.Peers {
		if !UsesTunnel(m.Membership, peer) {
			continue
		}
		mac := string(vxlanMAC(peer))
		entries = append(entries, neighbour{inFDB: true, addr: peer.Endpoint(), mac: mac, via: via})
		for _, subnet := range peer.Subnets {
			if PathTo(m.Membership, peer, subnet).IsTunnel() {
				entries = append(entries, neighbour{addr: v.nextHop(peer, subnet), mac: mac})
			}
		}
	}
	return entries
}

// addNeighbours adds the entries that a link lacks. It returns the function that removes all others,
// or nil if it cannot tell which those are.
func addNeighbours(r *run, link model.Link, want []neighbour) (removeStale func()) {
	have, err := readNeighbours(link.Index)
	if err != nil {
		r.fail("list the neighbours of "+link.Name, err)
		return nil
	}
	name := func(n neighbour) string { return fmt.Sprintf("the entry for %s on %s", n.addr, link.Name) }
	missing, stale := differ(want, have, neighbour.key)
	changeAll(r, missing, name, "missing", func(n neighbour) error { return n.set(link.Index) })
	return func() {
		changeAll(r, stale, name, "stale", func(n neighbour) error { return n.remove(link.Index) })
	}
}

// readNeighbours returns a link's permanent entries.
func readNeighbours(link int) (have []neighbour, err error) {
	// A dump is limited to one link by an attribute, and that of the FDB by its header.
	only := nl.NewRtAttr(unix.NDA_IFINDEX, nl.Uint32Attr(uint32(link)))
	dumps := [][]nlsock.Part{{&netlink.Ndmsg{}, only}, {&netlink.Ndmsg{Family: unix.AF_BRIDGE, Index: uint32(link)}}}
	for _, dump := range dumps {
		replies, err := rtnl.Request(unix.RTM_GETNEIGH, unix.NLM_F_DUMP, dump...)
		if err != nil {
			return nil, err
		}
		for _, reply := range replies {
			if entry, permanent := parseNeighbour(reply); permanent {
				have = append(have, entry)
			}
		}
	}
	return have, nil
}

// parseNeighbour decodes a struct ndmsg and its attributes.
func parseNeighbour(reply []byte) (entry neighbour, permanent bool) {
	const stateAt = 8
	attrs := nlsock.AttrsOf(reply, unix.SizeofNdMsg)
	entry = neighbour{
		inFDB: reply[0] == unix.AF_BRIDGE,
		addr:  attrs.Addr(unix.NDA_DST),
		mac:   string(attrs.Get(unix.NDA_LLADDR)),
		via:   attrs.Int(unix.NDA_IFINDEX, 0),
	}
	state := binary.NativeEndian.Uint16(reply[stateAt:])
	return entry, entry.addr.IsValid() && state&netlink.NUD_PERMANENT != 0
}
