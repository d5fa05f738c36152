package cluster

import (
	"errors"
	"log/slog"
	"net/netip"
	"os"
	"reflect"
	"testing"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
)

func meshWithPeers(network, subnet string, peers int) topology.Mesh {
	ranges := []topology.Range{{Subnet: netip.MustParsePrefix(subnet), NodePrefix: 24}}
	c := topology.Cluster{Ranges: ranges, Tunnel: topology.TunnelAuto}
	var nodes []topology.Node
	for slot := range 1 + peers {
		addr := netip.AddrFrom4([4]byte{192, 0, 2, byte(1 + slot)})
		nodes = append(nodes, topology.Node{
			ID: addr.String(), Subnets: c.SubnetsAt(slot), Addrs: []netip.Prefix{netip.PrefixFrom(addr, 24)}, MTU: 1500,
		})
	}
	return topology.Mesh{Membership: topology.Membership{Network: network, Cluster: c, Self: nodes[0]}, Peers: nodes[1:]}
}

// The syncer of the routes deletes every route that it is not given, whichever network has changed.
func TestAJoinKeepsTheRoutesOfOtherNetworks(t *testing.T) {
	h := &reconcile.Host{Store: ledger.Store{Durable: t.TempDir()}, Log: slog.New(slog.DiscardHandler)}
	for _, m := range []topology.Mesh{meshWithPeers("apps", "10.64.0.0/16", 1), meshWithPeers("other", "10.128.0.0/16", 1)} {
		if err := FilesIn(h.Store).PutMesh(m); err != nil {
			t.Fatal(err)
		}
	}
	join := PutMesh{Mesh: meshWithPeers("apps", "10.64.0.0/16", 2)}
	if depth := join.Requires(h.Store).Depth; depth != reconcile.Sample {
		t.Fatalf("a join asks for depth %d, not for a sample", depth)
	}
	routesAt := func(depth reconcile.Depth) model.Syncer {
		part, err := Feature{}.Load(h, depth, []reconcile.Edit{join})
		if err != nil {
			t.Fatal(err)
		}
		after := join.Apply(desired.Snapshot{}.WithPart(part), nil)
		return Feature{}.Desired(after, desired.Facts{}).Open
	}
	if got, want := routesAt(reconcile.Sample), routesAt(reconcile.Whole); !reflect.DeepEqual(got, want) {
		t.Errorf("from a sample:\n%v\nfrom the whole ledger:\n%v", got, want)
	}
}

func TestAListIsReadWithoutTheOtherPeers(t *testing.T) {
	h := &reconcile.Host{Store: ledger.Store{Durable: t.TempDir()}, Log: slog.New(slog.DiscardHandler)}
	files := FilesIn(h.Store)
	m := meshWithPeers("apps", "10.64.0.0/16", 50)
	var lists []topology.PeerContainers
	for i, peer := range m.Peers {
		m.Peers[i].OtherAddrs = []netip.Addr{netip.MustParseAddr("172.17.0.1")}
		lists = append(lists, topology.PeerContainers{Network: m.Network, Node: peer.ID, Subnets: peer.Subnets})
		if err := files.PutList(lists[i]); err != nil {
			t.Fatal(err)
		}
	}
	if err := files.PutMesh(m); err != nil {
		t.Fatal(err)
	}
	load := func() (desired.Part, error) {
		return Feature{}.Load(h, reconcile.Sample, []reconcile.Edit{PutLists{Lists: lists[7:8]}})
	}
	part, err := load()
	if p := part.(Part); err != nil || len(p.Meshes[0].Peers) != 3 || len(p.Lists) != 3 {
		t.Errorf("got %d peers and %d lists, want the author and two that share its address: %v", len(p.Meshes[0].Peers), len(p.Lists), err)
	}

	// What this process has written does not stand in for a file that is damaged since.
	if err := os.Truncate(files.listPath(lists[7]), 10); err != nil {
		t.Fatal(err)
	}
	if _, err := load(); !errors.Is(err, reconcile.ErrNoFastPath) {
		t.Errorf("with a damaged list: %v", err)
	}
}
