package overlay

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
)

// neighbour is a permanent entry of a tunnel. In the FDB, addr is the peer's own address.
// Otherwise it is a route's next hop.
type neighbour struct {
	fdb  bool
	addr netip.Addr
	mac  string
}

func (n neighbour) on(link int) *netlink.Neigh {
	entry := &netlink.Neigh{LinkIndex: link, State: netlink.NUD_PERMANENT, IP: n.addr.AsSlice(), HardwareAddr: net.HardwareAddr(n.mac)}
	if n.fdb {
		entry.Family, entry.Flags = unix.AF_BRIDGE, netlink.NTF_SELF
	}
	return entry
}

// nextHop returns the address that stands for a peer on the tunnel. IPv6 takes no next hop
// from within an unreachable range, so it gets a link-local one.
func nextHop(peer topology.Node, subnet netip.Prefix) netip.Addr {
	if subnet.Addr().Is4() {
		return model.GatewayOf(subnet)
	}
	addr := [16]byte{0xfe, 0x80}
	copy(addr[10:], peer.TunnelMAC())
	return netip.AddrFrom16(addr)
}

// addNeighbours adds the entries of a tunnel's peers, and returns what removes all others.
func (r *run) addNeighbours(w way) (removeStale func()) {
	if w.tunnel == 0 {
		return func() {}
	}
	var want []neighbour
	for _, peer := range w.Peers {
		mac, count := string(peer.TunnelMAC()), len(want)
		for _, subnet := range peer.Subnets {
			if w.PathTo(peer, model.FamilyOf(subnet.Addr())) == topology.VXLAN {
				want = append(want, neighbour{false, nextHop(peer, subnet), mac})
			}
		}
		if len(want) > count {
			want = slices.Insert(want, count, neighbour{true, w.Underlay(peer), mac})
		}
	}
	name := topology.TunnelLink(w.Network)
	have, err := neighbours(w.tunnel)
	if r.fail("list the neighbours of "+name, err) {
		return func() {}
	}
	describe := func(state string) func(neighbour) string {
		return func(n neighbour) string { return fmt.Sprintf("the entry for %s on %s is %s", n.addr, name, state) }
	}
	// An entry takes the place of one with the same key.
	key := func(n neighbour) neighbour {
		if n.fdb {
			return neighbour{fdb: true, mac: n.mac}
		}
		return neighbour{addr: n.addr}
	}
	missing, stale := differ(want, have, key)
	changeAll(r, missing, describe("missing"), func(n neighbour) error { return netlink.NeighSet(n.on(w.tunnel)) })
	return func() {
		changeAll(r, stale, describe("stale"), func(n neighbour) error { return netlink.NeighDel(n.on(w.tunnel)) })
	}
}

func neighbours(link int) (have []neighbour, err error) {
	for _, family := range []int{unix.AF_UNSPEC, unix.AF_BRIDGE} {
		entries, err := netlink.NeighList(link, family)
		// What an interrupted dump has missed is only written again.
		if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
			return nil, err
		}
		for _, e := range entries {
			if addr, ok := netip.AddrFromSlice(e.IP); ok && e.State&netlink.NUD_PERMANENT != 0 {
				have = append(have, neighbour{family == unix.AF_BRIDGE, addr.Unmap(), string(e.HardwareAddr)})
			}
		}
	}
	return have, nil
}

// differ returns what have lacks, and those of have whose keys are not wanted at all.
func differ[T, K comparable](want, have []T, key func(T) K) (missing, stale []T) {
	present, wanted := make(map[T]bool, len(have)), make(map[K]bool, len(want))
	for _, item := range have {
		present[item] = true
	}
	for _, item := range want {
		if wanted[key(item)] = true; !present[item] {
			missing = append(missing, item)
		}
	}
	return missing, slices.DeleteFunc(have, func(item T) bool { return wanted[key(item)] })
}
