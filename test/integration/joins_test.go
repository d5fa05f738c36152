package integration

import (
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/policy"

	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/cluster/topology"
	data "nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/test/lab"
)

// The test stands in for the agent, to reach states that it is in only for a moment, or after a fault.
func TestJoinsEqualTheFullComparison(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		h.Connect()
		h.WritePolicy(`{"version": 1, "isolateNamespaces": true}`)
		n := h.Network("mesh", lab.PolicyKey, `"cluster": {"ranges": [{"subnet": "10.64.0.0/16", "nodePrefix": 24}]}`)
		answerForAgent(h, "mesh")
		features := reconcile.Features{policy.Feature{}, cluster.Feature{}}
		files, err := conflist.Load(features.Schema(), []string{lab.ConfDir})
		h.Must(err)
		mesh := topology.Mesh{Membership: topology.Membership{Network: "mesh", Cluster: cluster.SettingsOf(files[0].Network).Cluster, Interface: "uplink0"}}
		node := func(slot int, addr string) topology.Node {
			return topology.Node{ID: fmt.Sprint("node", slot), Subnets: mesh.SubnetsAt(slot), Addrs: []netip.Prefix{netip.MustParsePrefix(addr + "/24")}, MTU: 1500}
		}
		mesh.Self = node(0, lab.HostV4)
		// join adds a peer on the LAN, and one beyond the router.
		join := func(when string) {
			for _, lan := range []string{"192.0.2.", "198.51.100."} {
				slot := len(mesh.Peers) + 1
				peer := node(slot, fmt.Sprint(lan, 200+slot))
				mesh.Peers = append(slices.Clone(mesh.Peers), peer)
				job := data.Container{Addrs: []netip.Addr{data.GatewayOf(peer.Subnets[0]).Next()}, Job: data.Job{Namespace: "prod", ID: "web", Group: "main"}}
				host := reconcile.NewHost(features, config.DefaultOptions, slog.New(slog.DiscardHandler), os.Environ(), io.Discard)
				h.Must(host.Store.Create())
				_, err := cluster.Update(t.Context(), host, &mesh, []topology.PeerContainers{
					{Network: mesh.Network, Node: peer.ID, Subnets: peer.Subnets, Workload: topology.Workload{Containers: []data.Container{job}}},
				})
				h.Must(err)
				if err := inOrder(h); err != nil {
					h.T.Fatalf("%s, after %s has joined: %v", when, peer.ID, err)
				}
			}
		}
		join("with no container")
		n.Add(h.Container("web").As("prod/web"))
		join("with a container")
		mesh.Ranges = []topology.Range{{Subnet: netip.MustParsePrefix("10.64.0.0/12"), NodePrefix: 24}}
		join("with a network from before the range was widened")
	})
}

// answerForAgent tells each ADD on a cluster network that the other nodes know of its container. The
// real agent needs Nomad's servers, which this lane lacks.
func answerForAgent(h *lab.Host, network string) {
	h.Must(os.MkdirAll(cluster.StatusDir, 0o700))
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: cluster.SocketPath(network)})
	h.Must(err)
	h.T.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			if json.NewDecoder(conn).Decode(new(cluster.Request)) == nil {
				_ = json.NewEncoder(conn).Encode(cluster.Reply{})
			}
			_ = conn.Close()
		}
	}()
}
