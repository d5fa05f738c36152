package cluster

import (
	"log/slog"
	"net/netip"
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
