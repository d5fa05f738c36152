package neighbour

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// questions is how often a probe asks, since a frame may be lost.
const questions = 3

// Probe asks who has an address. Its frames leave by the link, so the link's own macvlan and ipvlan
// children do not hear them.
type Probe struct {
	// Link is the index of an Ethernet link, and MAC its address.
	Link int
	MAC  net.HardwareAddr
	Addr netip.Addr
	// Wait is how long a silence must last.
	Wait time.Duration
}

// Run returns the MAC of the first to answer, or "" if nobody does.
func (p Probe) Run(ctx context.Context) (mac string, err error) {
	const macLength = 6
	if len(p.MAC) != macLength {
		return "", errors.New("the link is not an Ethernet")
	}
	socket, err := listen(p.Link)
	if err != nil {
		return "", fmt.Errorf("open a packet socket: %w", err)
	}
	// To close a packet socket, the kernel waits for a grace period of RCU. The answer need not.
	defer func() { go socket.Close() }()

	for range questions {
		if _, err := socket.Write(question(p.MAC, p.Addr)); err != nil {
			return "", err
		}
		mac, err = p.await(socket, p.Wait/questions)
		err = cmp.Or(err, ctx.Err())
		if mac != "" || err != nil {
			break
		}
	}
	return mac, err
}

// await returns the MAC of the first answer within the wait, or "".
func (p Probe) await(socket *os.File, wait time.Duration) (mac string, err error) {
	conn, err := socket.SyscallConn()
	if err != nil {
		return "", err
	}
	if err := socket.SetReadDeadline(time.Now().Add(wait)); err != nil {
		return "", err
	}
	err = conn.Read(func(fd uintptr) (done bool) {
		mac = p.queuedAnswer(int(fd))
		return mac != ""
	})
	if errors.Is(err, os.ErrDeadlineExceeded) {
		// On a busy host, the time may have passed before this process has had a look.
		err = conn.Control(func(fd uintptr) { mac = p.queuedAnswer(int(fd)) })
	}
	return mac, err
}

// queuedAnswer reads the frames that have arrived, up to the first answer.
func (p Probe) queuedAnswer(fd int) (mac string) {
	const limit = 4096 // A flood of frames must not hold the probe up.
	frame := make([]byte, keptBytes)
	for range limit {
		size, err := unix.Read(fd, frame)
		if err != nil {
			break
		}
		if claims(frame[:size], p.Addr) {
			return net.HardwareAddr(frame[sourceMACAt:etherTypeAt]).String()
		}
	}
	return ""
}

// listen opens a socket that gets the link's incoming ARP packets and neighbour advertisements.
func listen(link int) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	filter := answerFilter()
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	err = unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &program)
	if err == nil {
		// Only a socket for all protocols sees a frame before a child of the link can take it.
		all := binary.NativeEndian.Uint16(be16(unix.ETH_P_ALL))
		err = unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: all, Ifindex: link})
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "packet socket"), nil
}

// keptBytes is as much of a frame as claims looks at.
const keptBytes = ndTargetAt + net.IPv6len

// answerFilter returns a classic BPF program that keeps ARP packets and neighbour advertisements,
// unless they are outgoing or belong to a VLAN on top of the link.
func answerFilter() []unix.SockFilter {
	const (
		loadByte    = unix.BPF_LD | unix.BPF_B | unix.BPF_ABS
		loadHalf    = unix.BPF_LD | unix.BPF_H | unix.BPF_ABS
		jumpIfEqual = unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K
		// These offsets stand for facts about a frame: SKF_AD_PKTTYPE and SKF_AD_VLAN_TAG_PRESENT.
		packetType = 0xfffff000 + 4
		hasVLANTag = 0xfffff000 + 48
	)
	// A jump says how many instructions to skip. The last but one keeps the frame, and the last drops it.
	return []unix.SockFilter{
		{Code: loadByte, K: packetType},
		{Code: jumpIfEqual, K: unix.PACKET_OUTGOING, Jt: 10},
		{Code: loadByte, K: hasVLANTag},
		{Code: jumpIfEqual, K: 0, Jf: 8},
		{Code: loadHalf, K: etherTypeAt},
		{Code: jumpIfEqual, K: unix.ETH_P_ARP, Jt: 5},
		{Code: jumpIfEqual, K: unix.ETH_P_IPV6, Jf: 5},
		{Code: loadByte, K: nextHeaderAt},
		{Code: jumpIfEqual, K: unix.IPPROTO_ICMPV6, Jf: 3},
		{Code: loadByte, K: icmpTypeAt},
		{Code: jumpIfEqual, K: typeAdvertisement, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: keptBytes},
		{Code: unix.BPF_RET | unix.BPF_K},
	}
}
