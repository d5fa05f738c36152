// Command floor is the benchmark's yardstick: the least that attaching a container can
// cost a Go process. It asks the kernel for a veth pair, an address, a route and the
// elements of a port map, and keeps no record, lease or lock. It checks nothing, and
// leaves conntrack alone.
//
// The benchmark makes the bridge and the map, and picks the address.
package main

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"

	"github.com/google/nftables"
	mdnetlink "github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// call is the standard input.
type call struct {
	Add                 bool
	Netns, Bridge, Veth string
	Address, Gateway    net.IP
	Bits                int
	Mappings            []struct {
		HostPort, ContainerPort uint16
		Protocol                string
	}
}

var portMap = &nftables.Set{Name: "ports", IsMap: true, Table: &nftables.Table{Name: "floor", Family: nftables.TableFamilyIPv4}}

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run() error {
	host, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	if len(os.Args) == 2 { // this is a DEL's helper
		return host.LinkDel(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: os.Args[1]}})
	}
	var c call
	if err := json.NewDecoder(os.Stdin).Decode(&c); err != nil {
		return err
	}
	if c.Add {
		return c.add(host)
	}
	return c.del()
}

// elements pads each field to four bytes, as nftables does in a concatenation.
func (c call) elements() (all []nftables.SetElement) {
	port := func(to []byte, number uint16) []byte { return append(binary.BigEndian.AppendUint16(to, number), 0, 0) }
	for _, m := range c.Mappings {
		protocol := byte(unix.IPPROTO_TCP)
		if m.Protocol == "udp" {
			protocol = unix.IPPROTO_UDP
		}
		all = append(all, nftables.SetElement{Key: port([]byte{protocol, 0, 0, 0}, m.HostPort), Val: port(c.Address.To4()[:4:4], m.ContainerPort)})
	}
	return all
}

func (c call) add(host *netlink.Handle) error {
	target, err := netns.GetFromPath(c.Netns)
	if err != nil {
		return err
	}
	bridge, err := host.LinkByName(c.Bridge)
	if err != nil {
		return err
	}
	pair := netlink.NewVeth(netlink.NewLinkAttrs())
	pair.Name, pair.Flags, pair.MasterIndex = c.Veth, net.FlagUp, bridge.Attrs().Index
	pair.PeerName, pair.PeerNamespace = "eth0", netlink.NsFd(target)
	if err := host.LinkAdd(pair); err != nil {
		return err
	}
	inside, err := netlink.NewHandleAt(target, unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	eth0, err := inside.LinkByName(pair.PeerName)
	if err != nil {
		return err
	}
	return errors.Join(
		inside.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: 1}}),
		inside.LinkSetUp(eth0),
		inside.AddrAdd(eth0, &netlink.Addr{IPNet: &net.IPNet{IP: c.Address, Mask: net.CIDRMask(c.Bits, 32)}}),
		inside.RouteAdd(&netlink.Route{LinkIndex: eth0.Attrs().Index, Gw: c.Gateway}),
		c.changePorts(&nftables.Conn{}, (*nftables.Conn).SetAddElements),
		json.NewEncoder(os.Stdout).Encode(c.Address))
}

func (c call) changePorts(rules *nftables.Conn, change func(*nftables.Conn, *nftables.Set, []nftables.SetElement) error) error {
	if len(c.Mappings) == 0 {
		return nil
	}
	return errors.Join(change(rules, portMap, c.elements()), rules.Flush())
}

// del ends as soon as the kernel reports that the link is gone. Whoever has asked for
// that still has to wait for RCU, and so has the last to close the nftables socket. Both
// are a helper, which nobody waits for.
func (c call) del() error {
	socket := -1
	rules, err := nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(conn *mdnetlink.Conn) error {
		raw, err := conn.SyscallConn()
		if err != nil {
			return err
		}
		return raw.Control(func(fd uintptr) { socket = int(fd) })
	}))
	events := make(chan netlink.LinkUpdate, 16)
	if err = errors.Join(err, netlink.LinkSubscribe(events, nil)); err != nil {
		return err
	}
	const closed = ^uintptr(0)
	_, err = syscall.ForkExec("/proc/self/exe", []string{"floor", c.Veth}, &syscall.ProcAttr{Files: []uintptr{closed, closed, closed, uintptr(socket)}})
	if err = errors.Join(err, c.changePorts(rules, (*nftables.Conn).SetDeleteElements)); err != nil {
		return err
	}
	for event := range events {
		if event.Header.Type == unix.RTM_DELLINK && event.Family == unix.AF_UNSPEC && event.Attrs().Name == c.Veth {
			return nil
		}
	}
	return errors.New("lost the kernel's reports on links")
}
