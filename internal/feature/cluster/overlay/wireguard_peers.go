package overlay

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"go4.org/netipx"
	"golang.zx2c4.com/wireguard/wgctrl/wgtypes"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/model"
)

const (
	// keepAlive keeps a NAT's mapping open. Every node sends them, since none can tell that it is behind one.
	keepAlive = 25 * time.Second
	// SessionLife is how long WireGuard uses the keys of one handshake at most. Nodes that can reach each
	// other have the next before then, even if they are idle.
	SessionLife = 3 * time.Minute
)

// wireguardPeer is what a device should know of one node.
type wireguardPeer struct {
	key      wgtypes.Key
	endpoint netip.AddrPort
	// allowed has the addresses that lead to the node, and that its packets may come from.
	allowed []netip.Prefix
}

// wireguardPeers returns one peer for each key. A node that is moving to other subnets holds two
// variables for a moment, which have the same key.
func wireguardPeers(m topology.Mesh) (peers []wireguardPeer) {
	places := map[wgtypes.Key]int{}
	for _, node := range peerHosts(m) {
		if !UsesTunnel(m.Membership, node.Node) {
			continue
		}
		key, _ := wgtypes.ParseKey(node.PublicKey) // A node without a sound key does not use the tunnel.
		at, known := places[key]
		if !known {
			at = len(peers)
			places[key] = at
			peers = append(peers, wireguardPeer{key: key, endpoint: netip.AddrPortFrom(wireguardEndpoint(m.Self, node.Node), m.Port)})
		}
		peers[at].allowed = append(peers[at].allowed, node.Subnets...)
		for _, addr := range node.addrs {
			peers[at].allowed = append(peers[at].allowed, model.HostPrefix(addr))
		}
	}
	return peers
}

// syncPeers makes the device's whole list of peers that of the mesh. It leaves alone the peers that are
// in order, whose sessions so go on.
func syncPeers(r *run, device *wgtypes.Device, m topology.Mesh) {
	changes := peerChanges(device, wireguardPeers(m), m.Port, time.Now())
	if len(changes) == 0 {
		return
	}
	what := fmt.Sprintf("%d of the peers of %s are missing, outdated or stale", len(changes), device.Name)
	r.change(what, func() error { return writeDevice(device.Name, wgtypes.Config{Peers: changes}) })
}

// peerChanges returns what must be written to a device that is to have these peers, and that port.
func peerChanges(device *wgtypes.Device, want []wireguardPeer, port uint16, now time.Time) (changes []wgtypes.PeerConfig) {
	unwanted := make(map[wgtypes.Key]wgtypes.Peer, len(device.Peers))
	for _, peer := range device.Peers {
		unwanted[peer.PublicKey] = peer
	}
	portChanges := device.ListenPort != int(port)
	for _, peer := range want {
		have := unwanted[peer.key]
		delete(unwanted, peer.key)

		change := wgtypes.PeerConfig{PublicKey: peer.key}
		if portChanges || peer.needsEndpoint(have, now) {
			change.Endpoint = net.UDPAddrFromAddrPort(peer.endpoint)
		}
		if have.PersistentKeepaliveInterval != keepAlive {
			change.PersistentKeepaliveInterval = new(keepAlive)
		}
		if !slices.Equal(allowedOf(have), slices.SortedFunc(slices.Values(peer.allowed), netip.Prefix.Compare)) {
			change.ReplaceAllowedIPs = true
			for _, prefix := range peer.allowed {
				change.AllowedIPs = append(change.AllowedIPs, *model.IPNet(prefix))
			}
		}
		if change.Endpoint != nil || change.PersistentKeepaliveInterval != nil || change.ReplaceAllowedIPs {
			changes = append(changes, change)
		}
	}
	for key := range unwanted {
		changes = append(changes, wgtypes.PeerConfig{PublicKey: key, Remove: true})
	}
	return changes
}

// needsEndpoint reports whether the device must be given the endpoint that the peer has published. The
// device follows a peer to wherever its packets come from, which behind NAT is another address. That one
// stays for as long as it works, unless the peer has published a new address since.
func (p wireguardPeer) needsEndpoint(have wgtypes.Peer, now time.Time) bool {
	if have.Endpoint == nil {
		return true
	}
	current := have.Endpoint.AddrPort()
	if current.Addr().Unmap() == p.endpoint.Addr() && current.Port() == p.endpoint.Port() {
		return false
	}
	published := model.HostPrefix(p.endpoint.Addr())
	hasMoved := slices.Contains(p.allowed, published) && !slices.Contains(allowedOf(have), published)
	hasLapsed := now.Sub(have.LastHandshakeTime) > SessionLife
	return hasMoved || hasLapsed
}

// allowedOf returns the allowed addresses of a device's peer, sorted.
func allowedOf(peer wgtypes.Peer) (allowed []netip.Prefix) {
	for _, network := range peer.AllowedIPs {
		prefix, _ := netipx.FromStdIPNet(&network) // One that is not valid differs from all that are wanted.
		allowed = append(allowed, prefix)
	}
	slices.SortFunc(allowed, netip.Prefix.Compare)
	return allowed
}
