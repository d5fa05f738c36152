package hostnet

import (
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Device is one of the host's links.
type Device struct {
	Link
	MTU int
	// Master is the index of the bridge that the link is a port of.
	Master int
}

// Ours reports whether this plugin created the bridge. The MAC tells, because
// unlike any other mark it is set in the request that creates the link.
func (d *Device) Ours() bool { return d.MAC == StableMAC(d.Name) }

func deviceOf(raw netlink.Link, err error) (*Device, error) {
	link, err := linkOf(raw, err)
	if link == nil {
		return nil, err
	}
	a := raw.Attrs()
	return &Device{*link, a.MTU, a.MasterIndex}, nil
}

// DeviceNamed returns the host's link of that name, or nil.
func DeviceNamed(name string) (*Device, error) { return deviceOf(here.linkNamed(name)) }

// DeviceAt returns the host's link at that index, or nil.
func DeviceAt(index int) (*Device, error) { return deviceOf(here.linkAt(index)) }

// Addrs returns the link's addresses, other than link-local IPv6.
func (d *Device) Addrs() ([]netip.Prefix, error) {
	addrs, err := here.addresses(d.Index)
	return usable(addrs), err
}

// BridgesWithin returns the bridges whose own subnet is subnet or a part of it.
func BridgesWithin(subnet netip.Prefix) (bridges []*Device, err error) {
	addrs, err := here.addresses(0)
	for _, a := range addrs {
		if subnet.Contains(a.Addr()) && a.Bits() >= subnet.Bits() {
			if link, _ := DeviceAt(a.link); link != nil && link.Kind == "bridge" {
				bridges = append(bridges, link)
			}
		}
	}
	return bridges, err
}

// IsLocal reports whether addr is one of the host's own.
func IsLocal(addr netip.Addr) bool {
	routes, err := netlink.RouteGet(addr.AsSlice())
	return err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}

// ForgetNeighbours drops what the host remembers of the addresses' previous owners.
func ForgetNeighbours(linkName string, addrs []netip.Prefix) {
	link, _ := here.linkNamed(linkName)
	if link == nil {
		return
	}
	for _, addr := range addrs {
		// It fails only when there is nothing to forget.
		_ = netlink.NeighDel(&netlink.Neigh{LinkIndex: link.Attrs().Index, IP: addr.Addr().AsSlice()})
	}
}

func device(index int) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}
}

// IPNet converts an address with its subnet's length.
func IPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

func hostNet(addr netip.Addr) *net.IPNet { return IPNet(netip.PrefixFrom(addr, addr.BitLen())) }
