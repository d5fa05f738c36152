package rtnl

import (
	"cmp"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/nlsock"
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

// upHeader is linkHeader for a request that also raises the link.
func upHeader(index int) *nl.IfInfomsg {
	header := linkHeader(index)
	header.Flags = unix.IFF_UP
	header.Change = unix.IFF_UP
	return header
}

// linkAttrs returns the attributes of the kernel's description of a link.
func linkAttrs(reply []byte) nlsock.Attrs { return nlsock.AttrsOf(reply, unix.SizeofIfInfomsg) }

// hostLinkAttrs returns those of the host's link that the parts name, or none if it cannot be read.
func hostLinkAttrs(parts ...nlsock.Part) nlsock.Attrs {
	replies, _ := Request(unix.RTM_GETLINK, 0, append(parts, withoutStats())...)
	if len(replies) == 0 {
		return nil
	}
	return linkAttrs(replies[0])
}

// LinkAt returns nil if there is no such link or namespace.
func (ns Namespace) LinkAt(index int) (*model.Link, error) { return ns.link(linkHeader(index)) }

// LinkNamed returns nil if there is no such link or namespace.
func (ns Namespace) LinkNamed(name string) (*model.Link, error) {
	return ns.link(linkHeader(0), nameAttr(name))
}

func (ns Namespace) link(parts ...nlsock.Part) (*model.Link, error) {
	return first(ns.links(0, parts...))
}

func first(links []model.Link, err error) (*model.Link, error) {
	if len(links) == 0 {
		return nil, err
	}
	return &links[0], nil
}

// Links returns none if there is no such namespace.
func (ns Namespace) Links() ([]model.Link, error) { return ns.links(unix.NLM_F_DUMP, linkHeader(0)) }

// LinksOfKind returns the links of a kind, such as "veth". If the kernel does not know the
// kind, it returns every link, lo included.
func (ns Namespace) LinksOfKind(kind string) ([]model.Link, error) {
	filter := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	filter.AddRtAttr(nl.IFLA_INFO_KIND, nl.ZeroTerminated(kind))
	return ns.links(unix.NLM_F_DUMP, linkHeader(0), filter)
}

// Ports returns the links that are ports of the bridge at index.
func (ns Namespace) Ports(index int) ([]model.Link, error) {
	return ns.links(unix.NLM_F_DUMP, linkHeader(0), numberAttr(unix.IFLA_MASTER, index))
}

func (ns Namespace) links(flags int, parts ...nlsock.Part) ([]model.Link, error) {
	parts = append(ns.target(unix.IFLA_TARGET_NETNSID, parts...), withoutStats())
	replies, err := ns.request(unix.RTM_GETLINK, flags, parts...)
	if flags == unix.NLM_F_DUMP {
		replies = slices.DeleteFunc(replies, isDyingVeth)
	}
	return parseLinks(replies, err)
}

// isDyingVeth reports whether a veth's other end is in a namespace that has lost its ID,
// and is about to lose its links. In a list it would pass for a pair with both ends here.
func isDyingVeth(reply []byte) bool {
	peerLostID := linkAttrs(reply).Int(unix.IFLA_LINK_NETNSID, 0) == int(model.NoNSID)
	return peerLostID && parseLink(reply).Kind == "veth"
}

// LinkNamed returns nil if the socket's namespace has no such link.
func (s *Socket) LinkNamed(name string) (*model.Link, error) {
	replies, err := s.conn.Request(unix.RTM_GETLINK, 0, linkHeader(0), nameAttr(name), withoutStats())
	return first(parseLinks(replies, err))
}

// Links returns those of the socket's namespace.
func (s *Socket) Links() ([]model.Link, error) {
	return parseLinks(s.conn.Request(unix.RTM_GETLINK, unix.NLM_F_DUMP, linkHeader(0), withoutStats()))
}

// withoutStats spares the kernel summing counters over every processor.
func withoutStats() *nl.RtAttr {
	const skipStats = 1 << 3 // RTEXT_FILTER_SKIP_STATS
	return numberAttr(unix.IFLA_EXT_MASK, skipStats)
}

func parseLinks(replies [][]byte, err error) ([]model.Link, error) {
	if err != nil && !vanished(err) {
		return nil, fmt.Errorf("look up links: %w", err)
	}
	links := make([]model.Link, len(replies))
	for i, reply := range replies {
		links[i] = parseLink(reply)
	}
	return links, nil
}

// parseLink calls a link without a kind a "device". A MAC of zeros counts as none.
func parseLink(reply []byte) model.Link {
	header := nl.DeserializeIfInfomsg(reply)
	attrs := linkAttrs(reply)
	link := model.Link{
		LinkID:   model.LinkID{Name: attrs.Text(unix.IFLA_IFNAME), Index: int(header.Index)},
		Kind:     cmp.Or(attrs.Nested(unix.IFLA_LINKINFO).Text(unix.IFLA_INFO_KIND), "device"),
		Alias:    attrs.Text(unix.IFLA_IFALIAS),
		Up:       header.Flags&unix.IFF_UP != 0,
		Running:  attrs.Uint8(unix.IFLA_OPERSTATE) == netlink.OperUp,
		MTU:      attrs.Int(unix.IFLA_MTU, 0),
		Master:   attrs.Int(unix.IFLA_MASTER, 0),
		Parent:   attrs.Int(unix.IFLA_LINK, 0),
		ParentNS: model.NSID(attrs.Int(unix.IFLA_LINK_NETNSID, int(model.NoNSID))),
	}
	if mac := attrs.Get(unix.IFLA_ADDRESS); len(mac) > 0 && slices.Max(mac) > 0 {
		link.MAC = net.HardwareAddr(mac).String()
	}
	return link
}

// DeleteLink deletes the link if it still exists.
func (ns Namespace) DeleteLink(index int) error {
	_, err := ns.request(unix.RTM_DELLINK, unix.NLM_F_ACK, ns.target(unix.IFLA_TARGET_NETNSID, linkHeader(index))...)
	if vanished(err) {
		return nil
	}
	return err
}
