package rtnl

import (
	"fmt"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/model"
)

// LoopbackIndex is the index of lo in every namespace.
const LoopbackIndex = 1

// Device names a link by its index, for the netlink library's requests.
func Device(index int) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}
}

func linkHeader(index int) *nl.IfInfomsg {
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(index)
	return header
}

// LinkAt returns nil if there is no such link or namespace.
func (ns Namespace) LinkAt(index int) (*model.Link, error) { return ns.link(linkHeader(index)) }

// LinkNamed returns nil if there is no such link or namespace.
func (ns Namespace) LinkNamed(name string) (*model.Link, error) {
	return ns.link(linkHeader(0), nl.NewRtAttr(unix.IFLA_IFNAME, nl.ZeroTerminated(name)))
}

func (ns Namespace) link(parts ...nl.NetlinkRequestData) (*model.Link, error) {
	links, err := ns.links(0, parts...)
	if len(links) == 0 {
		return nil, err
	}
	return &links[0], nil
}

// Links returns none if there is no such namespace.
func (ns Namespace) Links() ([]model.Link, error) { return ns.links(unix.NLM_F_DUMP, linkHeader(0)) }

// LinksOfKind returns every link, lo included, if the kernel does not know the kind.
func (ns Namespace) LinksOfKind(kind string) ([]model.Link, error) {
	filter := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	filter.AddRtAttr(nl.IFLA_INFO_KIND, nl.ZeroTerminated(kind))
	return ns.links(unix.NLM_F_DUMP, linkHeader(0), filter)
}

// Ports returns the links that are ports of the bridge at index.
func (ns Namespace) Ports(index int) ([]model.Link, error) {
	return ns.links(unix.NLM_F_DUMP, linkHeader(0), nl.NewRtAttr(unix.IFLA_MASTER, nl.Uint32Attr(uint32(index))))
}

func (ns Namespace) links(flags int, parts ...nl.NetlinkRequestData) ([]model.Link, error) {
	replies, err := ns.request(unix.RTM_GETLINK, flags, ns.target(unix.IFLA_TARGET_NETNSID, parts...)...)
	if err != nil && !vanished(err) {
		return nil, fmt.Errorf("look up links: %w", err)
	}
	links := make([]model.Link, len(replies))
	for i, reply := range replies {
		link, err := netlink.LinkDeserialize(nil, reply)
		if err != nil {
			return nil, err
		}
		a := link.Attrs()
		links[i] = model.Link{
			LinkID: model.LinkID{Name: a.Name, Index: a.Index, MAC: a.HardwareAddr.String()},
			Kind:   link.Type(), Up: a.RawFlags&unix.IFF_UP != 0, Running: a.OperState == netlink.OperUp, MTU: a.MTU,
			Master: a.MasterIndex, Parent: a.ParentIndex, ParentNS: model.NSID(a.NetNsID),
		}
	}
	return links, nil
}

// DeleteLink deletes the link if it still exists.
func (ns Namespace) DeleteLink(index int) error {
	_, err := ns.request(unix.RTM_DELLINK, unix.NLM_F_ACK, ns.target(unix.IFLA_TARGET_NETNSID, linkHeader(index))...)
	if vanished(err) {
		return nil
	}
	return err
}

// VLANs returns the VLANs that a port of one of the host's bridges is in.
func VLANs(index int) ([]model.VLAN, error) {
	ports, err := consistent(netlink.BridgeVlanList)
	var vlans []model.VLAN
	for _, info := range ports[int32(index)] {
		vlans = append(vlans, model.VLAN{ID: info.Vid, PVID: info.PortVID(), Untagged: info.EngressUntag()})
	}
	return vlans, err
}
