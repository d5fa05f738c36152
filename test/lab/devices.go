package lab

import (
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Tun creates a tun device, as an overlay network does. Each read of the file
// yields one packet that the namespace sent, and each write delivers one.
func (n *Netns) Tun(name string) (file *os.File) {
	n.h.T.Helper()
	n.h.Must(n.Do(func() error {
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		file = os.NewFile(uintptr(fd), name)
		request, err := unix.NewIfreq(name)
		if err != nil {
			return err
		}
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
		return unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	}))
	return file
}

// Relay carries packets from one tun device to another until the first is closed.
func Relay(to, from *os.File) {
	packet := make([]byte, 1<<16)
	for {
		n, err := from.Read(packet)
		if err != nil {
			return
		}
		_, _ = to.Write(packet[:n]) // a device that is down loses it
	}
}

// AdvertiseRouter sends router advertisements for a /64 on a link, ten a second,
// for two minutes or until the test ends.
func (n *Netns) AdvertiseRouter(link, prefix string) {
	n.h.T.Helper()
	const routerAdvertisement, prefixOption, onLinkAndAutonomous, hopLimit = 134, 3, 0xc0, 255
	hour := []byte{0, 0, 0x0e, 0x10}
	packet := slices.Concat([]byte{routerAdvertisement, 0, 0, 0, 64, 0, 0x07, 0x08}, make([]byte, 8),
		[]byte{prefixOption, 4, 64, onLinkAndAutonomous}, hour, hour, make([]byte, 4), netip.MustParsePrefix(prefix).Addr().AsSlice())
	allNodes := &unix.SockaddrInet6{Addr: netip.IPv6LinkLocalAllNodes().As16()}
	var fd int
	n.h.Must(n.Do(func() error {
		device, err := net.InterfaceByName(link)
		if err != nil {
			return err
		}
		allNodes.ZoneId = uint32(device.Index)
		if fd, err = unix.Socket(unix.AF_INET6, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.IPPROTO_ICMPV6); err != nil {
			return err
		}
		return unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_HOPS, hopLimit)
	}))
	go func() {
		for range 1200 {
			_ = unix.Sendto(fd, packet, 0, allNodes) // it fails until the link has its own address
			time.Sleep(100 * time.Millisecond)
		}
	}()
}

// UFW sets up the distribution's ufw, from its unpacked package, with its default
// rules, and returns the command. Its files exist only in the sandbox.
func (h *Host) UFW() (command string) {
	h.T.Helper()
	const root = "/run/lab/ufw"
	h.Sh(`cp -r ` + filepath.Join(Root(), "build", "ufw") + ` ` + root + `; cd ` + root + `
		mkdir -p run usr/lib; [ ! -d lib/ufw ] || cp -r lib/ufw usr/lib/; [ -d lib/ufw ] || { mkdir -p lib; cp -r usr/lib/ufw lib/; }
		cp usr/share/ufw/iptables/*.rules usr/share/ufw/ufw.conf etc/ufw/
		sed -i 's/^IPT_SYSCTL=.*/IPT_SYSCTL=/; s/^IPT_MODULES=.*/IPT_MODULES=/' etc/default/ufw
		sed -i 's/^LOGLEVEL=.*/LOGLEVEL=off/' etc/ufw/ufw.conf`)
	return "PYTHONPATH=" + root + "/usr/lib/python3/dist-packages python3 " + root + "/usr/sbin/ufw --rootdir=" + root + " --datadir=" + root
}
