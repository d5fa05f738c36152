package overlay

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// wireguard is the Transport that encrypts and authenticates. A peer is known by its public key, so its
// packets may come from any address. The link is the kernel's own, unless the operator runs a program
// such as wireguard-go on a tun link of that name.
type wireguard struct{}

const (
	wireguardKind = "wireguard"
	tunKind       = "tun"
)

// Traits has another port than WireGuard's usual one, which the operator's own tunnel may have. It is
// below those that Nomad and the kernel hand out. It names no module, since a tun link needs none.
func (wireguard) Traits() Traits {
	return Traits{Kind: wireguardKind, LinkPrefix: "nbw-", DefaultPort: 15820, Encrypts: true}
}

// overhead counts the outer IPv6, UDP and WireGuard headers. It is the same over IPv4, since a peer may
// move from one family to the other.
func (wireguard) overhead(topology.Node) int { return 80 }

// publish adds nothing. The public key is published apart, because peers need it before the tunnel is in force.
func (wireguard) publish(self topology.Node, _ model.Link) topology.Node { return self }

func (wireguard) obstacle(self, peer topology.Node) (fix string) {
	switch {
	case !isKey(self.PublicKey) || !isKey(peer.PublicKey):
		return "start nomad-bridge-agent of this release on both nodes, so that each publishes its WireGuard key"
	case self.PublicKey == peer.PublicKey:
		return "delete " + keyFile + " on the node that is a copy of the other, and its agent makes a new key"
	case !wireguardEndpoint(self, peer).IsValid():
		return "give both nodes an IPv4 address on cluster.interface, or neither"
	}
	return ""
}

// wireguardEndpoint returns the first of a peer's addresses that this node can send to, if there is one.
func wireguardEndpoint(self, peer topology.Node) netip.Addr {
	for _, prefix := range peer.Addrs {
		if self.Addr(model.FamilyOf(prefix.Addr())).IsValid() {
			return prefix.Addr()
		}
	}
	return netip.Addr{}
}

// nextHop is none, since the link picks a peer by the packet's destination.
func (wireguard) nextHop(topology.Node, netip.Prefix) netip.Addr { return netip.Addr{} }

func (wireguard) Arriving(m topology.Membership, peer topology.Node) trace.Packet {
	from := wireguardEndpoint(m.Self, peer)
	own := m.Self.LocalEndpoint()
	if own.BitLen() != from.BitLen() {
		own = wireguardEndpoint(peer, m.Self)
	}
	return trace.Packet{IPv6: own.Is6(), In: m.Carriers()[0], Src: from, Dst: own, Protocol: portmap.UDP, Port: m.Port, ToHost: true}
}

// guardOuterPackets adds no rule. WireGuard ignores whatever no peer has sent, and the address of a peer
// behind NAT is not known. The packets are tracked, so a firewall admits the answers to this node's own.
func (wireguard) guardOuterPackets(*builder, nft.AddRule) {}

// prune deletes the kernel's links. A tun link is the operator's, and only loses what we have given it.
func (w wireguard) prune(r *run, users []topology.Membership) {
	for _, link := range w.unusedLinks(r, wireguardKind, users) {
		r.change("wireguard "+link.Name+" is unused", func() error { return rtnl.Host.DeleteLink(link.Index) })
	}
	for _, link := range w.unusedLinks(r, tunKind, users) {
		device, err := readDevice(link.Name)
		if err != nil || isBlank(device) { // A link that cannot be read has not been configured either.
			continue
		}
		r.change("wireguard "+link.Name+" is unused", func() error {
			return errors.Join(blankDevice(link.Name), netlink.LinkSetDown(rtnl.Device(link.Index)))
		})
	}
}

func (w wireguard) unusedLinks(r *run, kind string, users []topology.Membership) []model.Link {
	links, err := rtnl.Host.LinksOfKind(kind)
	r.fail("list tunnels", err)
	return slices.DeleteFunc(links, func(link model.Link) bool {
		ours := link.Kind == kind && strings.HasPrefix(link.Name, w.Traits().LinkPrefix)
		used := slices.ContainsFunc(users, func(m topology.Membership) bool { return linkName(w, m.Network) == link.Name })
		return !ours || used
	})
}

// open brings the link up before it gives it its port. Only in that order does wireguard-go tell that
// the port is taken.
func (w wireguard) open(r *run, m topology.Mesh, keys Keys) tunnel {
	name := linkName(w, m.Network)
	link := ensureLink(r, name, []string{wireguardKind, tunKind}, func() error { return addWireGuard(name) })
	if link == nil || !bringUp(r, *link, m.Membership) {
		return tunnel{}
	}
	if !configureDevice(r, name, m, keys) {
		return tunnel{}
	}
	return tunnel{index: link.Index}
}

func addWireGuard(name string) error {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = name
	err := netlink.LinkAdd(&netlink.Wireguard{LinkAttrs: attrs})
	if errors.Is(err, unix.EOPNOTSUPP) {
		return fmt.Errorf("%w: the kernel lacks the module wireguard; "+
			"install the running kernel's modules, or run `wireguard-go %s`", err, name)
	}
	return err
}
