package overlay

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// crowdedPeer draws its addresses from so few that peers share them in every way.
func crowdedPeer(random *rand.Rand, c topology.Cluster, slot int) topology.Node {
	addr := func() netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, byte(1 + random.IntN(8))}) }
	n := topology.Node{ID: fmt.Sprint(slot), Subnets: c.SubnetsAt(slot), Release: "2.0.0", Lists: true}
	n.Addrs = []netip.Prefix{model.HostPrefix(addr())}
	for range random.IntN(3) {
		n.OtherAddrs = model.Union(n.OtherAddrs, addr())
	}
	if random.IntN(3) == 0 {
		n.Inside = addr()
	}
	return n
}

// onePortEach returns a list for each of the peers.
func onePortEach(m topology.Mesh, port uint16, peers ...topology.Node) (lists []topology.PeerContainers) {
	for _, peer := range peers {
		list := topology.PeerContainers{Network: m.Network, Node: peer.ID, Subnets: peer.Subnets}
		to := netip.AddrPortFrom(model.GatewayOf(peer.Subnets[0]).Next(), 80)
		list.Ports = topology.Ports{{Protocol: portmap.TCP, At: netip.AddrPortFrom(netip.IPv4Unspecified(), port), To: to}}
		lists = append(lists, list)
	}
	return lists
}

// The fast path sees only the peers that a change concerns, and must write what it would if it saw all.
func TestConcernedPeersTellTheWholeDifference(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	between := func(before, after []nft.Table) [2][]nft.Element {
		differences, _ := nft.Between(before, after)
		return [2][]nft.Element{differences[0].Stale, differences[0].Missing}
	}
	tables := func(m topology.Mesh, lists ...[]topology.PeerContainers) []nft.Table {
		return Tables([]topology.Mesh{m}, slices.Concat(lists...), []string{m.Network})
	}
	leftOut := 0
	for round := range 500 {
		var m topology.Mesh
		m.Network = "mesh"
		m.Ranges = []topology.Range{{Subnet: netip.MustParsePrefix("10.64.0.0/16"), NodePrefix: 24}}
		m.Tunnel = []topology.Tunnel{topology.TunnelAuto, topology.TunnelWireGuard}[round%2]
		m.Self = crowdedPeer(random, m.Cluster, 0)
		for slot := range 10 {
			m.Peers = append(m.Peers, crowdedPeer(random, m.Cluster, 1+slot))
		}
		at := random.IntN(len(m.Peers))
		all := onePortEach(m, 8080, m.Peers...)

		sample := topology.Mesh{Membership: m.Membership, Peers: m.PeersConcernedBy(m.Peers[at : at+1])}
		leftOut += len(m.Peers) - len(sample.Peers)
		edited := slices.Replace(slices.Clone(all), at, at+1, onePortEach(m, 9090, m.Peers[at])...)
		got := between(tables(sample, all), tables(sample, edited))
		if want := between(tables(m, all), tables(m, edited)); !reflect.DeepEqual(got, want) {
			t.Fatalf("a new list of peer %d of %v:\ngot  %q\nwant %q", at, m.Peers, got, want)
		}

		later := topology.Mesh{Membership: m.Membership, Peers: slices.Clone(m.Peers)}
		later.Peers[at] = crowdedPeer(random, m.Cluster, 1+at)
		leaving := random.IntN(len(m.Peers))
		later.Peers = slices.Delete(later.Peers, leaving, leaving+1)
		read := onePortEach(m, 8080, m.PeersConcernedBy(topology.ChangedPeers(m.Peers, later.Peers))...)
		got = between(tables(m, read), tables(later, read))
		if want := between(tables(m, all), tables(later, all)); !reflect.DeepEqual(got, want) {
			t.Fatalf("from %v to %v:\ngot  %q\nwant %q", m.Peers, later.Peers, got, want)
		}
	}
	if leftOut == 0 {
		t.Error("every sample has had all peers")
	}
}
