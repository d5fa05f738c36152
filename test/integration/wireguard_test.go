package integration

import (
	"fmt"
	"testing"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// joinByHand gives two nodes the files of a cluster network with WireGuard, as their agents would.
func joinByHand(h *lab.Host, nodes [2]*site.Node) {
	const dir = "/var/lib/nomad-bridge-cni/cluster/networks/mesh/"
	var described [2]string
	for i, n := range nodes {
		key, err := wgtypes.GeneratePrivateKey()
		h.Must(err)
		h.Write(n.Path(dir+"wireguard.key"), key.String(), 0o600)
		described[i] = fmt.Sprintf(`{"id": %[1]q, "name": %[1]q, "subnets": ["10.64.%[2]d.0/24", "fd64:0:0:%[2]d::/64"],
			"addrs": ["%[3]s/24"], "mtu": 1500, "release": "test", "publicKey": %[4]q,
			"portRanges": [{"first": 8080, "last": 8080}]}`, n.Name, i, n.V4(), key.PublicKey())
	}
	for i, n := range nodes {
		h.Write(n.Path(dir+"peers.json"), `{"version": 1, "peers": [`+described[1-i]+`]}`, 0o600)
		h.Write(n.Path(dir+"membership.json"), `{"version": 1, "network": "mesh", "ranges": [`+site.Range4+`, `+site.Range6+`],
			"tunnel": "wireguard", "vni": 7, "port": 15820, "interface": "eth0", "self": `+described[i]+`}`, 0o600)
	}
}

// The mesh lane has the rest, on wireguard-go.
func TestVMWireGuard(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		h.NeedLink("wireguard")
		s := site.New(h)
		capture := s.Capture()
		a, b := s.Node("a", site.East, 1), s.Node("b", site.West, 2)
		joinByHand(h, [2]*site.Node{a, b})
		network := h.Network("mesh", `"cluster": {"ranges": [`+site.Range4+`, `+site.Range6+`], "tunnel": "wireguard", "vni": 7}`)
		ca, cb := a.Add(network, a.Container(site.Secret+"a")), b.Add(network, b.Container(site.Secret+"b", 8080))
		h.Eventually(func() error { return ca.ReachAsItself(cb.IP6(), lab.Port, cb.ID) })
		h.Must(ca.Transfer(cb.IP(), 5001, cb.Netns, 5001))
		h.Must(ca.ReachAsItself(b.V4(), 8080, cb.ID))
		a.Reaches(b.V4(), 8080, cb.ID)
		a.Run(site.Plugin, "repair", "--dry-run")

		a.Sh("ip link del nbw-mesh; nft flush ruleset")
		_, _ = ca.Glance(lab.TCP, b.V4(), 8080) // Only the capture counts.
		_, _ = a.Glance(lab.TCP, b.V4(), 8080)
		a.Run(site.Plugin, "repair")
		h.Eventually(func() error { return ca.ReachAsItself(b.V4(), 8080, cb.ID) })
		h.Must(capture.Plain())

		a.Del(network, ca)
		a.Run(site.Plugin, "reset")
		if left := a.Sh("ip link show type wireguard; ip route show table all proto 110; ip rule | grep 'proto 110' || true"); left != "" {
			t.Errorf("reset has left:\n%s", left)
		}
	})
}
