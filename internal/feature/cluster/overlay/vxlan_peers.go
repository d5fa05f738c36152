package overlay

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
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
}

// key returns the part by which the kernel finds the entry. A new entry replaces one with the same key.
func (n neighbour) key() neighbour {
	if n.inFDB {
		return neighbour{inFDB: true, mac: n.mac}
	}
	return neighbour{addr: n.addr}
}

func (n neighbour) request(link int) *netlink.Neigh {
	entry := &netlink.Neigh{LinkIndex: link, State: netlink.NUD_PERMANENT, IP: n.addr.AsSlice(), HardwareAddr: net.HardwareAddr(n.mac)}
	if n.inFDB {
		entry.Family = unix.AF_BRIDGE
		entry.Flags = netlink.NTF_SELF
	}
	return entry
}

// neighbours returns the entries that a network's link should have. A peer's entry in the FDB comes
// before the neighbour entries that lead to it.
func (v vxlan) neighbours(m topology.Mesh) (entries []neighbour) {
	for _, peer := range m.Peers {
		if !UsesTunnel(m.Membership, peer) {
			continue
		}
		mac := string(vxlanMAC(peer))
		entries = append(entries, neighbour{inFDB: true, addr: peer.Endpoint(), mac: mac})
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
	changeAll(r, missing, name, "missing", func(n neighbour) error { return netlink.NeighSet(n.request(link.Index)) })
	return func() {
		changeAll(r, stale, name, "stale", func(n neighbour) error { return netlink.NeighDel(n.request(link.Index)) })
	}
}

// readNeighbours returns a link's permanent entries.
func readNeighbours(link int) (have []neighbour, err error) {
	for _, family := range []int{unix.AF_UNSPEC, unix.AF_BRIDGE} {
		entries, err := netlink.NeighList(link, family)
		// An interrupted dump does no harm, since what it has missed is just written again.
		if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
			return nil, err
		}
		for _, e := range entries {
			addr, hasAddr := netip.AddrFromSlice(e.IP)
			if hasAddr && e.State&netlink.NUD_PERMANENT != 0 {
				have = append(have, neighbour{inFDB: family == unix.AF_BRIDGE, addr: addr.Unmap(), mac: string(e.HardwareAddr)})
			}
		}
	}
	return have, nil
}
