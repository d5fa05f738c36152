package integration

import (
	"errors"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
)

func sctpSocket(n *lab.Netns) (fd int, err error) {
	err = n.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, unix.IPPROTO_SCTP)
		return err
	})
	return fd, err
}

func TestVMSCTP(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		c := h.Container("web")
		server, err := sctpSocket(c.Netns)
		h.Need("SCTP", err)
		h.Connect()
		c.Mappings = []lab.Mapping{{HostPort: 8080, ContainerPort: lab.Port, Protocol: "sctp"}}
		h.Network("apps").Add(c)
		h.Must(errors.Join(unix.Bind(server, &unix.SockaddrInet4{Port: lab.Port, Addr: netip.MustParseAddr(c.IP()).As4()}), unix.Listen(server, 1)))

		client, err := sctpSocket(h.Far)
		h.Must(err)
		h.Must(unix.SetsockoptTimeval(client, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &unix.Timeval{Sec: 10}))
		h.Must(unix.Connect(client, &unix.SockaddrInet4{Port: 8080, Addr: netip.MustParseAddr(lab.HostV4).As4()}))
		_, peer, err := unix.Accept(server)
		h.Must(err)
		equal(h, "client", netip.AddrFrom4(peer.(*unix.SockaddrInet4).Addr).String(), lab.FarV4)
		h.Far.Misses(lab.HostV4, 8080) // TCP and UDP are not mapped

		service, err := sctpSocket(h.Netns)
		h.Must(err)
		h.Must(errors.Join(unix.Bind(service, &unix.SockaddrInet4{Port: 2905}), unix.Listen(service, 1)))
		rival := h.Container("rival")
		rival.Mappings = []lab.Mapping{{HostPort: 2905, ContainerPort: lab.Port, Protocol: "sctp"}}
		h.Refused(h.Network("apps", `"portConflict": "refuse"`).TryAdd(rival), codePortTaken, "2905/sctp")
	})
}
