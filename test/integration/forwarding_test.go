package integration

import (
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

// guestNetwork gives the host a second routed network that is none of ours, and a
// machine on it that the LAN has a route to.
func guestNetwork(h *lab.Host) *lab.Netns {
	guest := h.NewNetns("guest")
	guest.Serve(lab.Port)
	h.Sh(`ip link add guest0 type veth peer name eth0 netns guest; ip addr add 203.0.113.1/24 dev guest0; ip link set guest0 up
		ip -n guest addr add 203.0.113.2/24 dev eth0; ip -n guest link set eth0 up; ip -n guest route add default via 203.0.113.1
		ip -n lan route add 203.0.113.0/24 via ` + lab.HostV4)
	return guest
}

func forwardingStaysDropped(h *lab.Host) {
	guest := guestNetwork(h)
	apps := h.Network("apps", dualStack)
	macvlan := h.Network("macvlan", `"hostAccess": {}`, delegates(`{"type": "macvlan", `+lanIPAM4+`}`, portmap))
	c, sibling := apps.Add(h.Container("web", 8080)), macvlan.Add(h.Container("sibling", 8081))
	answers(h, 8080, c)
	answers(h, 8081, sibling)
	h.LAN.Reaches(lab.HostV6, 8080, "web")
	c.Reaches(lab.FarV4, lab.Port, "far")
	c.Reaches(lab.FarV6, lab.Port, "far")
	h.LAN.Misses("203.0.113.2", lab.Port)
	guest.Misses(lab.LANV4, lab.Port)
	guest.Misses(sibling.IP(), lab.Port)

	h.Sh("iptables -A CNI-ADMIN -s " + lab.FarV4 + " -j DROP; iptables -A CNI-ADMIN -d " + lab.FarV4 + " -j DROP")
	apps.Check(c)
	h.Far.Misses(lab.HostV4, 8080)
	h.Far.Misses(lab.HostV4, 8081)
	c.Misses(lab.FarV4, lab.Port)
	answers(h, 8080, c)
}

func TestDockersForwardDrop(t *testing.T) {
	lab.Each(t, func(h *lab.Host) {
		h.Connect()
		h.Sh(`for c in iptables ip6tables; do $c -P FORWARD DROP; $c -N DOCKER-USER; $c -A DOCKER-USER -j RETURN; $c -A FORWARD -j DOCKER-USER
			$c -A FORWARD -i docker0 -j ACCEPT; done`)
		forwardingStaysDropped(h)
	})
}

func TestRealUFW(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		ufw := h.UFW()
		h.Sh(ufw + " --force enable")
		contains(h, h.Sh("iptables -S FORWARD"), "-P FORWARD DROP", "ufw-before-forward")
		forwardingStaysDropped(h)
		h.Sh(ufw + " reload")
		h.LAN.Reaches(lab.HostV4, 8080, "web")
	})
}

func hairpin(h *lab.Host, setting string) {
	n := h.Network("apps", dualStack)
	if setting != "" {
		h.Sysctl("net/bridge/bridge-nf-call-iptables", setting)
		h.Sysctl("net/bridge/bridge-nf-call-ip6tables", setting)
	}
	a, b := n.Add(h.Container("a"+setting, 8080)), n.Add(h.Container("b"+setting, 8081))
	for _, host := range []string{lab.HostV4, "172.26.80.1", lab.HostV6, "fd00:80::1"} {
		a.Reaches(host, 8080, a.Name)
		a.Reaches(host, 8081, b.Name)
	}
	a.Reaches(b.IP(), lab.Port, b.Name)
	answers(h, 8080, a)
	n.Del(a, b)
}

func TestVMAloneHairpinWithBridgeNetfilterOnAndOff(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		if os.Getenv("LAB_VM") != "" {
			h.Sh("modprobe br_netfilter")
		}
		_, err := os.Stat("/proc/sys/net/bridge")
		h.Need("br_netfilter", err)
		h.Connect()
		h.Sh("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP")
		hairpin(h, "0")
		hairpin(h, "1")

		// An entry that turns hairpin off is obeyed, at the documented cost.
		c := h.Network("off", delegates(bridge("br0", "10.1.0.0/24", `"hairpinMode": false`), portmap)).Add(h.Container("off", 8080))
		c.Misses(lab.HostV4, 8080)
	})
}

func TestVMAloneHairpinWithoutBridgeNetfilter(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		if os.Getenv("LAB_VM") != "" {
			h.Sh("modprobe -r br_netfilter")
		}
		if _, err := os.Stat("/proc/sys/net/bridge"); err == nil {
			h.Need("a way to run without br_netfilter", errors.New("it is loaded"))
		}
		h.Connect()
		hairpin(h, "")
	})
}

// overlay joins the host to a peer through tun devices of MTU 1300, on which the
// host's ICMP is filtered.
func overlay(h *lab.Host) (peer *lab.Netns) {
	peer = h.NewNetns("peer")
	near, far := h.Tun("nebula1"), peer.Tun("nebula1")
	go lab.Relay(near, far)
	go lab.Relay(far, near)
	h.Sh(`ip addr add 100.64.0.1/24 dev nebula1; ip link set nebula1 mtu 1300 up
		iptables -A OUTPUT -p icmp -j DROP; iptables -A FORWARD -p icmp -j DROP`)
	// The peer offers a large MSS, as a machine behind the overlay would.
	peer.Sh("ip addr add 100.64.0.2/24 dev nebula1; ip link set nebula1 mtu 1500 up")
	return peer
}

// download sends 4 MiB from server to a client that connects to host:port.
func download(server, client *lab.Netns, host string, port int) error {
	const size = 4 << 20
	var listener net.Listener
	err := server.Do(func() (err error) {
		listener, err = net.ListenTCP("tcp4", &net.TCPAddr{Port: 90})
		return err
	})
	if err != nil {
		return err
	}
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = conn.Write(make([]byte, size))
			_ = conn.Close()
		}
	}()
	conn, err := client.Dial(lab.TCP, host, port, 3*time.Second)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(15 * time.Second))
	_, err = io.CopyN(io.Discard, conn, size)
	return err
}

func TestLargeTransferOverAnOverlay(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		peer := overlay(h)
		for _, tc := range []struct{ name, keys, mtu, route string }{
			{"clamped", `"bridge": "br1", "subnets": ["10.1.0.0/24"]`, "mtu 1500", ""},
			{"from", `"bridge": "br2", "subnets": ["10.2.0.0/24"], "mtuFrom": "nebula1"`, "mtu 1300", ""},
			{"uplink", `"bridge": "br3", "subnets": ["10.3.0.0/24"]`, "mtu 1300", "ip route replace default dev nebula1"},
		} {
			h.Sh(tc.route)
			n, c := h.Network(tc.name, tc.keys), h.Container(tc.name)
			c.Mappings = append(lab.Ports("100.64.0.1", 8080), lab.Mapping{HostPort: 8090, ContainerPort: 90, Protocol: "tcp", HostIP: "100.64.0.1"})
			n.Add(c)
			contains(h, c.Sh("ip link show eth0"), tc.mtu)
			contains(h, h.Sh("ip link show "+c.Result.Interfaces[0].Name), tc.mtu)
			peer.Reaches("100.64.0.1", 8080, c.Name)
			h.LAN.Misses(lab.HostV4, 8080)
			h.Must(download(c.Netns, peer, "100.64.0.1", 8090))
			h.Must(download(peer, c.Netns, "100.64.0.2", 90))
			n.Del(c)
		}
	})
}

func TestSteadyUDPSenderFollowsThePort(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.Far.Serve(8080)
		n := h.Network("apps", dualStack)
		bystander := n.Add(h.Container("bystander"))
		dial := func(from *lab.Netns, host string) net.Conn {
			conn, err := from.Dial(lab.UDP, host, 8080, time.Second)
			h.Must(err)
			return conn
		}
		unrelated := []net.Conn{dial(bystander.Netns, lab.FarV4), dial(h.Netns, lab.FarV4)}
		for _, conn := range unrelated {
			_, err := lab.Exchange(conn, 3*time.Second)
			h.Must(err)
		}
		flows := h.Sh("conntrack -L -p udp -d " + lab.FarV4 + " -o id | grep -o 'id=.*' | sort")

		senders := []net.Conn{dial(h.LAN, lab.HostV4), dial(h.LAN, lab.HostV6), dial(h.Netns, localhost)}
		expect := func(server string) {
			h.T.Helper()
			for _, conn := range senders {
				answer, err := lab.Exchange(conn, map[bool]time.Duration{true: 200 * time.Millisecond, false: 3 * time.Second}[server == ""])
				if answer.Server != server {
					h.T.Errorf("to %s: answered by %q (%v), want %q", conn.RemoteAddr(), answer.Server, err, server)
				}
			}
		}
		expect("")
		first := n.Add(h.Container("first", 8080))
		expect("first")
		second := n.Add(h.Container("second", 8080))
		expect("second")
		n.Del(second)
		expect("first")
		n.Del(first)
		expect("")
		equal(h, "unrelated flows", h.Sh("conntrack -L -p udp -d "+lab.FarV4+" -o id | grep -o 'id=.*' | sort"), flows)

		// Flows that begin in the middle of an ADD, after its walk of the table.
		for _, events := range []string{"2", "0"} {
			h.Sysctl("net/netfilter/nf_conntrack_events", events)
			remove := h.Shadow("bridge", `sleep 0.3; touch /run/lab/midway; while [ -e /run/lab/midway ]; do sleep 0.05; done; real`)
			done := make(chan error)
			go func() { done <- n.TryAdd(first) }()
			h.Eventually(func() error { _, err := os.Stat("/run/lab/midway"); return err })
			senders = []net.Conn{dial(h.LAN, lab.HostV4)}
			expect("")
			h.Must(errors.Join(os.Remove("/run/lab/midway"), <-done))
			expect("first")
			remove()
			n.Del(first)
		}

		// And those that begin while the rules are flushed.
		n.Add(first)
		h.Sh("iptables -A INPUT -m conntrack --ctstate NEW; iptables -t nat -F; nft flush table inet nomad_cni || :")
		senders = []net.Conn{dial(h.LAN, lab.HostV4)}
		expect("")
		n.Check(bystander)
		expect("first")
	})
}
