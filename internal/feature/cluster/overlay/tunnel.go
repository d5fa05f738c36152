package overlay

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
)

// tunnelOf describes a mesh's VXLAN link. It has its MAC from the start, or udev would give
// it another. It names no lower link, with which it would go, and which would cap its MTU
// below the least that IPv6 needs.
func tunnelOf(m topology.Mesh) *netlink.Vxlan {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU, attrs.HardwareAddr = topology.TunnelLink(m.Network), m.ContainerMTU(m.Self), m.Self.TunnelMAC()
	return &netlink.Vxlan{LinkAttrs: attrs, VxlanId: int(m.VNI), Port: int(m.Port), SrcAddr: m.Self.Addrs[0].Addr().AsSlice(), UDPCSum: true}
}

func (r *run) pruneTunnels(want []topology.Mesh) {
	links, err := rtnl.Host.LinksOfKind("vxlan")
	r.fail("list tunnels", err)
	for _, link := range links {
		if link.Kind != "vxlan" || !strings.HasPrefix(link.Name, topology.TunnelPrefix) {
			continue
		}
		what := "is unused"
		if i := slices.IndexFunc(want, func(m topology.Mesh) bool {
			return m.Tunnel != topology.TunnelNever && topology.TunnelLink(m.Network) == link.Name
		}); i >= 0 {
			found, err := netlink.LinkByIndex(link.Index)
			have, _ := found.(*netlink.Vxlan)
			if r.fail("read "+link.Name, err) || have == nil || sameTunnel(have, tunnelOf(want[i])) {
				continue
			}
			what = "has another VNI, port, address or MAC than its network needs"
		}
		r.change("vxlan "+link.Name+" "+what, func() error { return rtnl.Host.DeleteLink(link.Index) })
	}
}

func sameTunnel(a, b *netlink.Vxlan) bool {
	return a.VxlanId == b.VxlanId && a.Port == b.Port && a.SrcAddr.Equal(b.SrcAddr) && a.Learning == b.Learning && slices.Equal(a.HardwareAddr, b.HardwareAddr)
}

// tunnel returns the index of a mesh's link once that is up, or 0.
func (r *run) tunnel(m topology.Mesh) int {
	want := tunnelOf(m)
	link, err := rtnl.Host.LinkNamed(want.Name)
	if link == nil && err == nil && r.change("vxlan "+want.Name+" is missing", func() error { return explain(netlink.LinkAdd(want)) }) {
		link, err = rtnl.Host.LinkNamed(want.Name)
	}
	if link != nil && link.Kind != "vxlan" {
		err = fmt.Errorf("the name belongs to a %s link; rename that", link.Kind)
	}
	if r.fail("vxlan "+want.Name, err) || link == nil {
		return 0
	}
	device := rtnl.Device(link.Index)
	if link.MTU != want.MTU {
		r.change(fmt.Sprintf("%s has MTU %d, not %d", link.Name, link.MTU, want.MTU), func() error { return netlink.LinkSetMTU(device, want.MTU) })
	}
	if m.Serves(model.IPv6) {
		r.sysctl(sysctl.IPv6(link.Name, "accept_dad"), "0")
		r.sysctl(sysctl.IPv6(link.Name, "disable_ipv6"), "0")
	}
	if m.TunnelsToNodes() {
		r.sysctl(sysctl.IPv4(link.Name, "src_valid_mark"), "1") // so that rp_filter sees the mark
	}
	if !link.Up && !r.change(link.Name+" is down", func() error { return explain(netlink.LinkSetUp(device)) }) {
		return 0
	}
	return link.Index
}

func (r *run) sysctl(key sysctl.Key, want string) {
	if have, _ := key.Get(); have != want {
		r.change(string(key)+" is not "+want, func() error { return key.Set(want) })
	}
}

func explain(err error) error {
	switch {
	case errors.Is(err, unix.EEXIST):
		return fmt.Errorf("%w: another tunnel has this VNI and port; set cluster.vni on every node", err)
	case errors.Is(err, unix.EADDRINUSE):
		return fmt.Errorf("%w: a program or another kind of tunnel has the UDP port; set cluster.port on every node", err)
	case errors.Is(err, unix.EOPNOTSUPP):
		return fmt.Errorf("%w: the kernel lacks the module vxlan; install the running kernel's modules", err)
	}
	return err
}
