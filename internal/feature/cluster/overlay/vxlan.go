package overlay

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/host/trace"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/pkg/portmap"
)

// vxlan is the Transport that wraps Ethernet frames in UDP, with neither encryption nor authentication.
// A node's end of the tunnel is its first address, and its link's MAC follows from its subnet.
type vxlan struct{}

const vxlanKind = "vxlan"

// GreatestVNI is the greatest network identifier that fits into VXLAN's header.
const GreatestVNI = 1<<24 - 1

// DefaultVNI derives an identifier from a network's name, so that all nodes agree on it.
func DefaultVNI(network string) int {
	// Smaller VNIs are those that people choose, such as flannel's 1 and Swarm's from 4096 on.
	const least = 1 << 16
	sum := sha256.Sum256([]byte(network))
	return least + int(binary.BigEndian.Uint32(sum[:])%(GreatestVNI+1-least))
}

func (vxlan) Traits() Traits {
	return Traits{Kind: vxlanKind, LinkPrefix: "nbv-", DefaultPort: 4789, Pinned: true, Modules: []string{vxlanKind}}
}

// vxlanMAC returns the MAC of a node's link, which every peer can work out.
func vxlanMAC(n topology.Node) net.HardwareAddr {
	return binary.BigEndian.AppendUint32([]byte{0x02, 0x6e}, topology.SubnetNumber(n.Subnets[0]))
}

// overhead counts the outer IP, UDP and VXLAN headers, and the inner Ethernet header.
func (vxlan) overhead(n topology.Node) int {
	const overIPv4, overIPv6 = 50, 70
	if n.Endpoint().Is4() {
		return overIPv4
	}
	return overIPv6
}

// publish leaves out the carrier's subnets if that has no MAC, so that no peer seems to be on the same
// link and all get the tunnel. Such a link, as WireGuard and Nebula make it, goes by a packet's
// destination and ignores the gateway of a plain route.
func (vxlan) publish(self topology.Node, carrier model.Link) topology.Node {
	if carrier.MAC != "" {
		return self
	}
	self.Addrs = slices.Clone(self.Addrs)
	for i, prefix := range self.Addrs {
		self.Addrs[i] = model.HostPrefix(prefix.Addr())
	}
	return self
}

// obstacle requires both ends to be of one family, since a VXLAN link has only one.
func (vxlan) obstacle(self, peer topology.Node) (fix string) {
	ours := self.Endpoint()
	theirs := peer.Endpoint()
	if ours.IsValid() && ours.BitLen() == theirs.BitLen() {
		return ""
	}
	return "give both nodes an IPv4 address on cluster.interface, or neither"
}

func (vxlan) Arriving(m topology.Membership, peer topology.Node) trace.Packet {
	own := m.Self.LocalEndpoint()
	return trace.Packet{
		IPv6:      own.Is6(),
		In:        m.Interface,
		Src:       peer.Endpoint(),
		Dst:       own,
		Protocol:  portmap.UDP,
		Port:      m.Port,
		ToHost:    true,
		Untracked: true, // guardOuterPackets sees to that
	}
}

// guardOuterPackets lets packets with our VNI pass only between peers, on the cluster's interface.
// That also stops one that a container has made, which masquerading would give the node's address.
//
// They are not tracked, so neither an inner packet's mark nor a mapped port gets them translated.
func (vxlan) guardOuterPackets(b *builder, arriving nft.AddRule) {
	ours := matchVXLAN(b.Port, b.VNI)
	untracked := nft.Exprs{&expr.Notrack{}}
	f := nft.FamilyOf(b.Self.Endpoint())

	arriving(ours, nft.GoTo(chainToTunnel))
	rule := b.Chain(chainToTunnel)
	for _, carrier := range b.arrivingOnCarrier() {
		rule(carrier, f.Packet(), nft.In(f.Set(setPeers), f.Src()), untracked, nft.Accept())
	}
	rule(nft.Count(), nft.Drop())
	b.passMarks(ours)
	b.Chain(chainFromTunnel)(ours, nft.Count(), nft.Drop()) // Another node's container has made it.

	leaving := b.Hooked("output", nftables.ChainHookOutput, *nftables.ChainPriorityRaw)
	leaving(ours, b.leavingOnCarrier(), untracked, nft.Accept())
	leaving(ours, nft.Count(), nft.Drop())
}

// matchVXLAN matches the outer packets of one network's tunnel.
func matchVXLAN(port uint16, vni uint32) nft.Exprs {
	const udpHeaderLen, vniOffset = 8, 4
	vniField := nft.Payload(nftables.SetDatatype{Bytes: 3}, expr.PayloadBaseTransportHeader, udpHeaderLen+vniOffset)
	return slices.Concat(
		nft.Protocol().Is(unix.IPPROTO_UDP),
		nft.DstPort().Is(nft.Big16(port)...),
		vniField.Is(byte(vni>>16), byte(vni>>8), byte(vni)),
	)
}

// link describes a network's link. It has its MAC from the start, or udev would give it another.
// It names no lower link: it would be deleted with that, and its MTU could be capped below the
// least that IPv6 needs.
func (v vxlan) link(m topology.Membership) *netlink.Vxlan {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = linkName(v, m.Network)
	attrs.MTU = ContainerMTU(m.Cluster, m.Self)
	attrs.HardwareAddr = vxlanMAC(m.Self)
	return &netlink.Vxlan{
		LinkAttrs: attrs,
		VxlanId:   int(m.VNI),
		Port:      int(m.Port),
		SrcAddr:   m.Self.LocalEndpoint().AsSlice(),
		UDPCSum:   true,
	}
}

func (v vxlan) prune(r *run, users []topology.Membership) {
	links, err := rtnl.Host.LinksOfKind(vxlanKind)
	r.fail("list tunnels", err)
	for _, link := range links {
		ours := link.Kind == vxlanKind && strings.HasPrefix(link.Name, v.Traits().LinkPrefix)
		if !ours {
			continue
		}
		fault, err := v.faultOf(link, users)
		r.fail("read "+link.Name, err)
		if fault != "" {
			r.change("vxlan "+link.Name+" "+fault, func() error { return rtnl.Host.DeleteLink(link.Index) })
		}
	}
}

// faultOf says why a link of ours must be deleted. It returns "" if the link may stay, or cannot be read.
func (v vxlan) faultOf(link model.Link, users []topology.Membership) (string, error) {
	i := slices.IndexFunc(users, func(m topology.Membership) bool { return linkName(v, m.Network) == link.Name })
	if i < 0 {
		return "is unused", nil
	}
	found, err := netlink.LinkByIndex(link.Index)
	if err != nil {
		return "", err
	}
	have, isVXLAN := found.(*netlink.Vxlan)
	if !isVXLAN || sameVXLAN(have, v.link(users[i])) {
		return "", nil
	}
	return "has another VNI, port, address or MAC than its network needs", nil
}

// sameVXLAN compares the settings that are given to a link only when it is made.
func sameVXLAN(a, b *netlink.Vxlan) bool {
	return a.VxlanId == b.VxlanId &&
		a.Port == b.Port &&
		a.SrcAddr.Equal(b.SrcAddr) &&
		a.Learning == b.Learning &&
		slices.Equal(a.HardwareAddr, b.HardwareAddr)
}

func (v vxlan) open(r *run, m topology.Mesh, _ Keys) tunnel {
	want := v.link(m.Membership)
	link := ensureLink(r, want.Name, []string{vxlanKind}, func() error { return addVXLAN(want) })
	if link == nil {
		return tunnel{}
	}
	guardLink(r, link.Name)
	up := bringUp(r, *link, m.Membership)
	if !up {
		return tunnel{}
	}
	via, err := BoundLink(m.Membership)
	r.fail("look for "+m.Interface, err)
	return tunnel{index: link.Index, forgetOldPeers: addNeighbours(r, *link, v.neighbours(m, via))}
}

func addVXLAN(link *netlink.Vxlan) error {
	err := netlink.LinkAdd(link)
	switch {
	case errors.Is(err, unix.EEXIST):
		return fmt.Errorf("%w: another tunnel has this VNI and port; set cluster.vni on every node", err)
	case errors.Is(err, unix.EOPNOTSUPP):
		return fmt.Errorf("%w: the kernel lacks the module vxlan; install the running kernel's modules", err)
	}
	return err
}
