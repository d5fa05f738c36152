package overlay

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

func withKey(n topology.Node, first byte) topology.Node {
	n.PublicKey = wgtypes.Key{first}.String()
	return n
}

func wireguardMesh(peers ...topology.Node) topology.Mesh {
	m := meshOf(topology.TunnelWireGuard, peers...)
	m.Self = withKey(m.Self, 1)
	return m
}

func TestWireGuardIsTheOnlyPath(t *testing.T) {
	garbled := near
	garbled.PublicKey = "not a key"
	for name, c := range map[string]struct {
		peer topology.Node
		want Path
	}{
		"on the same link":     {withKey(near, 2), "wireguard"},
		"with only IPv6":       {withKey(farIPv6, 2), "wireguard"},
		"without a key":        {near, NoPath},
		"with a garbled key":   {garbled, NoPath},
		"with this node's key": {withKey(near, 1), NoPath},
	} {
		if got := PathTo(wireguardMesh().Membership, c.peer, c.peer.Subnets[0]); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestWhenAnEndpointIsWritten(t *testing.T) {
	const published, roamed, port = "192.0.2.4:4789", "203.0.113.1:1234", 4789
	now := time.Now()
	want := wireguardPeers(wireguardMesh(withKey(nearIPv4, 4)))
	for name, c := range map[string]struct {
		endpoint, knownAt string
		age               time.Duration
		listening         int
		written           bool
	}{
		"as published":                {published, "192.0.2.4/32", time.Hour, port, false},
		"behind NAT":                  {roamed, "192.0.2.4/32", time.Minute, port, false},
		"behind NAT, and long silent": {roamed, "192.0.2.4/32", time.Hour, port, true},
		"at a new address":            {roamed, "192.0.2.9/32", time.Minute, port, true},
		"on a new port":               {roamed, "192.0.2.4/32", time.Minute, port + 1, true},
	} {
		have := wgtypes.Peer{
			PublicKey: want[0].key, Endpoint: net.UDPAddrFromAddrPort(netip.MustParseAddrPort(c.endpoint)),
			PersistentKeepaliveInterval: keepAlive, LastHandshakeTime: now.Add(-c.age),
		}
		for _, prefix := range append(prefixes(c.knownAt), nearIPv4.Subnets...) {
			have.AllowedIPs = append(have.AllowedIPs, *model.IPNet(prefix))
		}
		changes := peerChanges(&wgtypes.Device{ListenPort: c.listening, Peers: []wgtypes.Peer{have}}, want, port, now)
		if written := len(changes) > 0; written != c.written || written && changes[0].Endpoint.String() != published {
			t.Errorf("%s: got %+v", name, changes)
		}
	}
}

func TestAnAddressLeadsToOnePeerAtMost(t *testing.T) {
	docker, own := netip.MustParseAddr("172.17.0.1"), netip.MustParseAddr("203.0.113.4")
	first, second := nearIPv4, farIPv6
	first.OtherAddrs = []netip.Addr{docker, own, second.Endpoint(), self.Endpoint()}
	second.OtherAddrs = []netip.Addr{docker}
	var got []string
	for _, peer := range peerHosts(wireguardMesh(first, second)) {
		got = append(got, fmt.Sprint(peer.addrs))
	}
	expectLines(t, got, `
		[192.0.2.4 203.0.113.4]
		[2001:db8:1::5]`)
}

func TestADamagedKeyIsReplaced(t *testing.T) {
	keys := Keys{Dir: filepath.Join(t.TempDir(), "networks")}
	public := func() string {
		key, err := keys.Public("apps")
		if err != nil || !isKey(key) {
			t.Fatalf("got %q: %v", key, err)
		}
		return key
	}
	first := public()
	if public() != first {
		t.Error("a sound key has changed")
	}
	if err := os.WriteFile(keys.path("apps"), []byte("half a k"), 0o600); err != nil {
		t.Fatal(err)
	}
	if public() == first {
		t.Error("a damaged key has stayed")
	}
	if _, err := keys.privateFor("apps", first); err == nil {
		t.Error("the new key is handed out for the old public one")
	}
}

func TestBlocksCoverExactlyTheirRanges(t *testing.T) {
	ranges := topology.PortRanges{{First: 1, Last: 1}, {First: 15, Last: 4111}, {First: 20000, Last: 32000}, {First: 61440, Last: 65535}}
	addr := near.Endpoint()
	elements := map[nft.Element]bool{}
	for _, e := range blockElements(addr, ranges) {
		elements[e] = true
	}
	for port := range 1 << 16 {
		found := slices.ContainsFunc(blockSizes, func(size int) bool {
			return elements[nft.Element{Set: setOfBlocks(nft.IPv4, size), Key: nft.Key(addr.AsSlice(), nft.Big16(uint16(port&^(size-1))))}]
		})
		if found != ranges.Contains(uint16(port)) {
			t.Fatalf("port %d is in a block: %t", port, found)
		}
	}
}
