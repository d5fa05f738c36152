package bench

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/site"
)

// routeByHand gives a machine the routes and the tunnel that a cluster network would. Each
// machine's subnet has its number.
func routeByHand(n *site.Node, peers ...*site.Node) {
	n.Sh(fmt.Sprintf(`echo 1 >/proc/sys/net/ipv4/ip_forward
		ip link add vx0 address 02:00:00:00:00:%02x mtu 1450 up type vxlan id 1 dstport 4789 local %s nolearning`, n.Number, n.V4()))
	for _, peer := range peers {
		if peer.LAN == n.LAN {
			n.Sh(fmt.Sprintf("ip route add 10.200.%d.0/24 via %s", peer.Number, peer.V4()))
			continue
		}
		n.Sh(fmt.Sprintf(`ip neigh add 10.200.%[1]d.1 lladdr 02:00:00:00:00:%02[1]x dev vx0; bridge fdb add 02:00:00:00:00:%02[1]x dev vx0 dst %[2]s
			ip route add 10.200.%[1]d.0/24 via 10.200.%[1]d.1 dev vx0 onlink`, peer.Number, peer.V4()))
	}
}

// endpoint is a container with its address.
type endpoint struct {
	*lab.Netns
	addr string
}

// onBareBridge makes a container with no rule but the masquerading that it needs for the outside.
func (b *clusterBench) onBareBridge(n *site.Node) endpoint {
	c := b.container(n)
	n.Sh(fmt.Sprintf(`ip link add br0 mtu 1450 up type bridge; ip addr add 10.200.%[1]d.1/24 dev br0
		ip link add port0 mtu 1450 up master br0 type veth peer name eth0 mtu 1450 netns %[2]s
		ip -n %[2]s link set eth0 up; ip -n %[2]s addr add 10.200.%[1]d.2/24 dev eth0; ip -n %[2]s route add default via 10.200.%[1]d.1
		nft 'add table ip nat; add chain ip nat out { type nat hook postrouting priority 100; };
			add rule ip nat out ip saddr 10.200.%[1]d.0/24 ip daddr != 10.200.0.0/16 masquerade'`, n.Number, c.ID))
	return endpoint{c.Netns, fmt.Sprintf("10.200.%d.2", n.Number)}
}

// onLocalNetwork makes a container as one would without the key "cluster".
func (b *clusterBench) onLocalNetwork(n *site.Node) endpoint {
	keys := fmt.Sprintf(`"subnets": ["10.200.%d.0/24"], "noMasquerade": ["10.200.0.0/16"], "mtuFrom": "vx0"`, n.Number)
	c := n.Add(b.Network(fmt.Sprint("local", n.Number), keys, builtinNFTables.keys()), b.container(n))
	return endpoint{c.Netns, c.IP()}
}

// trio returns a machine, one on its LAN, and one beyond the router.
func (b *clusterBench) trio() []*site.Node {
	return []*site.Node{b.node(site.East), b.node(site.East), b.node(site.West)}
}

// byHand returns a container on each of a trio that no agent has set up.
func (b *clusterBench) byHand(attach func(*site.Node) endpoint) (ends []endpoint) {
	nodes := b.trio()
	routeByHand(nodes[0], nodes[1:]...)
	routeByHand(nodes[1], nodes[0])
	routeByHand(nodes[2], nodes[0])
	for _, n := range nodes {
		ends = append(ends, attach(n))
	}
	return ends
}

// measureTraffic takes turns between a cluster network and two kinds of machine that are routed by hand.
func (b *clusterBench) measureTraffic() {
	network, nodes := b.mesh(4646, builtinNFTables.keys()), b.trio()
	site.Join(meshName, nodes...)
	var ours []endpoint
	for _, n := range nodes {
		c := n.Add(network, b.container(n))
		ours = append(ours, endpoint{c.Netns, c.IP()})
	}
	sides := [...][]endpoint{ours, b.byHand(b.onLocalNetwork), b.byHand(b.onBareBridge)}

	b.row("Between two nodes' containers", "Cluster network", "By hand, local network", "Ratio", "By hand, bare bridge", "Ratio")
	compare := func(what string, samples [len(sides)][]float64) {
		cells := []string{what, rounded(median(samples[0]))}
		for _, base := range samples[1:] {
			cells = append(cells, rounded(median(base)), fmt.Sprintf("%.2f", median(samples[0])/median(base)))
		}
		b.row(cells...)
	}
	for i, path := range []string{"plain route", "VXLAN"} {
		var pairs []socketPair
		for _, ends := range sides {
			pairs = append(pairs, b.connectPair(ends[0].Netns, ends[1+i].Netns, ends[1+i].addr))
		}
		var rates, trips [len(sides)][]float64
		for range b.times(100) {
			for side, pair := range pairs {
				rate, rateErr := pair.throughput(b.plan.window)
				trip, tripErr := pair.roundTrip(b.plan.window)
				b.Must(errors.Join(rateErr, tripErr))
				rates[side], trips[side] = append(rates[side], rate), append(trips[side], trip)
			}
		}
		compare("Throughput, "+path+" (Gbit/s)", rates)
		compare("Round trip, "+path+" (µs)", trips)
	}
}

// socketPair is both ends of a TCP connection. They block.
type socketPair struct{ client, server int }

func (b *clusterBench) connectPair(from, to *lab.Netns, addr string) (p socketPair) {
	const port = 5001
	open := func(n *lab.Netns) (fd int) {
		b.Must(n.Do(func() (err error) {
			fd, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
			return err
		}))
		patience := &unix.Timeval{Sec: 10}
		b.Must(errors.Join(unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1),
			unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, patience), unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, patience)))
		return fd
	}
	listener := open(to)
	p.client = open(from)
	b.Must(errors.Join(unix.Bind(listener, &unix.SockaddrInet4{Port: port}), unix.Listen(listener, 1)))
	_, err := uninterrupted(func() (int, error) {
		return 0, unix.Connect(p.client, &unix.SockaddrInet4{Addr: netip.MustParseAddr(addr).As4(), Port: port})
	})
	if !errors.Is(err, unix.EISCONN) {
		b.Must(err)
	}
	p.server, err = uninterrupted(func() (int, error) { fd, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC); return fd, err })
	b.Must(errors.Join(err, unix.Close(listener)))
	return p
}

// uninterrupted repeats a call that one of the runtime's signals has ended.
func uninterrupted(call func() (int, error)) (n int, err error) {
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		n, err = call()
	}
	return n, err
}

// serve has another thread take messages of a size, and answer each with a byte if echo is
// set. A message that starts with 1 is the last, and is always answered.
func (p socketPair) serve(size int, echo bool) <-chan error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		buffer := make([]byte, size)
		for {
			err := whole(unix.Read, p.server, buffer)
			last := buffer[0] == 1
			if err == nil && (echo || last) {
				err = whole(unix.Write, p.server, buffer[:1])
			}
			if err != nil || last {
				done <- err
				return
			}
		}
	}()
	return done
}

func whole(transfer func(int, []byte) (int, error), fd int, data []byte) error {
	for len(data) > 0 {
		n, err := uninterrupted(func() (int, error) { return transfer(fd, data) })
		if n <= 0 {
			return errors.Join(io.ErrUnexpectedEOF, err)
		}
		data = data[n:]
	}
	return nil
}

// exchange sends messages for about a window, and returns the seconds that one has taken.
func (p socketPair) exchange(size int, echo bool, window time.Duration) (seconds float64, err error) {
	done, message, count := p.serve(size, echo), make([]byte, size), 0.0
	start := time.Now()
	for ; message[0] == 0 && err == nil; count++ {
		if time.Since(start) >= window {
			message[0] = 1
		}
		if err = whole(unix.Write, p.client, message); err == nil && (echo || message[0] == 1) {
			err = whole(unix.Read, p.client, message[:1])
		}
	}
	return time.Since(start).Seconds() / count, errors.Join(err, <-done)
}

func (p socketPair) throughput(window time.Duration) (gigabits float64, err error) {
	const size = 128 << 10
	seconds, err := p.exchange(size, false, window)
	return size * 8 / 1e9 / seconds, err
}

func (p socketPair) roundTrip(window time.Duration) (microseconds float64, err error) {
	seconds, err := p.exchange(1, true, window)
	return seconds * 1e6, err
}
