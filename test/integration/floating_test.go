package integration

import (
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

const (
	floatingV4 = "203.0.113.7"
	floatingV6 = "2001:db8:9::7"
)

// floatingSite is a host that shares two floating addresses with a machine named "twin".
// A container named "web" has lab.Port mapped on them, and the twin serves the same port.
type floatingSite struct {
	*lab.Host
	network *lab.Network
	web     *lab.Container
	// inside are UDP flows to the floating addresses from the host and from a container.
	// outside are those from the LAN, whose packets always come to this host. The twin does
	// not answer them.
	inside, outside []net.Conn
}

// newFloatingSite leaves the addresses with the twin. web's ports are mapped on each of hostIPs.
func newFloatingSite(h *lab.Host, hostIPs []string, keys ...string) *floatingSite {
	h.Connect()
	twin := h.NewNetns("twin")
	twin.Sysctl("net/ipv6/conf/default/accept_dad", "0")
	h.Sh(`ip link add twin0 type veth peer name eth0 netns twin
		echo 0 >/proc/sys/net/ipv6/conf/twin0/accept_dad
		ip addr add 203.0.113.1/24 dev twin0
		ip addr add 2001:db8:9::1/64 dev twin0 nodad
		ip link set twin0 up`)
	twin.Sh(`ip addr add ` + floatingV4 + `/24 dev eth0
		ip addr add ` + floatingV6 + `/64 dev eth0 nodad
		ip link set eth0 up
		ip route add default via 203.0.113.1
		ip route add default via 2001:db8:9::1
		ip route add blackhole ` + lab.LANV4 + `
		ip route add blackhole ` + lab.LANV6)
	twin.Serve(lab.Port)
	h.LAN.Sh("ip route add " + floatingV4 + " via " + lab.HostV4 + "; ip route add " + floatingV6 + " via " + lab.HostV6)
	h.Eventually(func() error { return h.Reach(floatingV6, lab.Port, "twin") })

	s := &floatingSite{Host: h, network: h.Network("apps", append(keys, dualStack)...), web: h.Container("web")}
	for _, hostIP := range hostIPs {
		s.web.Mappings = append(s.web.Mappings, lab.Ports(hostIP, lab.Port)...)
	}
	s.network.Add(s.web)
	neighbour := s.network.Add(h.Container("neighbour", 8080))
	awaitHelpers(h)
	for _, addr := range []string{floatingV4, floatingV6} {
		s.inside = append(s.inside, dialUDP(h, h.Netns, addr, lab.Port), dialUDP(h, neighbour.Netns, addr, lab.Port))
		s.outside = append(s.outside, dialUDP(h, h.LAN, addr, lab.Port))
	}
	h.Must(answeredBy("twin", s.inside...))
	h.LAN.Reaches(lab.HostV6, 8080, "neighbour") // or the first packet would wait for neighbour discovery
	for _, conn := range s.outside {
		_, err := conn.Write([]byte("?"))
		h.Must(err)
	}
	return s
}

func (s *floatingSite) gainAddrs() {
	s.Sh("ip addr add " + floatingV4 + "/32 dev uplink0; ip addr add " + floatingV6 + "/128 dev uplink0 nodad noprefixroute")
	// The kernel makes an IPv6 address local a moment after it has taken it.
	s.Eventually(func() error {
		_, err := s.Try("ip route get " + floatingV6 + " | grep -q ^local")
		return err
	})
}

func (s *floatingSite) loseAddrs() {
	s.Sh("ip addr del " + floatingV4 + "/32 dev uplink0; ip addr del " + floatingV6 + "/128 dev uplink0")
}

func dialUDP(h *lab.Host, from *lab.Netns, addr string, port int) net.Conn {
	h.T.Helper()
	conn, err := from.Dial(lab.UDP, addr, port, time.Second)
	h.Must(err)
	return conn
}

// answeredBy sends one datagram on each flow, and returns an error unless server answers them all.
func answeredBy(server string, conns ...net.Conn) error {
	for _, conn := range conns {
		answer, err := lab.Exchange(conn, 3*time.Second)
		if err != nil {
			return err
		}
		if answer.Server != server {
			return fmt.Errorf("%s to %s: %s answers, want %s", conn.LocalAddr(), conn.RemoteAddr(), answer.Server, server)
		}
	}
	return nil
}

// markFlows marks the tracked UDP flows that conntrack's options select. A flow that is
// deleted and starts again has no mark, so kept tells whether all have lived on.
func markFlows(h *lab.Host, options string) (kept func() bool) {
	h.T.Helper()
	h.Sh("conntrack -U -p udp --mark 77 " + options)
	marked := func() int { return strings.Count(h.Sh("conntrack -L -p udp --mark 77 "+options), "mark=77") }
	before := marked()
	if before == 0 {
		h.T.Fatalf("no flow matches %s", options)
	}
	return func() bool { return marked() == before }
}

func TestUDPSendersFollowAFloatingAddress(t *testing.T) {
	for name, variant := range map[string]struct{ hostIPs, keys []string }{
		"every address": {hostIPs: []string{""}},
		"hostIP":        {hostIPs: []string{floatingV4, floatingV6}},
		"builtin":       {hostIPs: []string{floatingV4, floatingV6}, keys: []string{builtin}},
	} {
		t.Run(name, func(t *testing.T) {
			lab.Both(t, func(h *lab.Host) {
				s := newFloatingSite(h, variant.hostIPs, variant.keys...)
				h.Must(answeredBy("lan", dialUDP(h, h.Netns, lab.LANV4, lab.Port)))
				otherMachineKept := markFlows(h, "-d "+lab.LANV4)

				for _, mend := range []func(){
					func() { s.network.Check(s.web) },
					func() { operate(h, "repair") },
					func() { operate(h, "init") },
				} {
					s.gainAddrs()
					mend()
					h.Must(answeredBy("web", s.inside...))
					h.Must(answeredBy("web", s.outside...))

					servedKept := markFlows(h, "-d "+floatingV4)
					mend()
					equal(h, "flows that lead to the container are kept", servedKept(), true)

					s.loseAddrs()
					mend()
					h.Must(answeredBy("twin", s.inside...))
				}
				equal(h, "the flow to the same port of another machine is kept", otherMachineKept(), true)
			})
		})
	}
}

// A packet that is dropped leaves no flow, so there is nothing for anyone to delete.
func TestUnforwardedSenderIsHeardOnceTheAddressArrives(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Sh("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP")
		s := newFloatingSite(h, []string{floatingV4, floatingV6})
		s.gainAddrs()
		h.Must(answeredBy("web", s.outside...))
	})
}

func TestAgentFollowsAFloatingAddress(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		s := newFloatingSite(h, []string{""})
		h.StartAgent("--interval", "1h")
		for range 2 {
			s.gainAddrs()
			for _, conn := range append(s.inside, s.outside...) {
				h.Eventually(func() error { return glanceAt("web", conn) })
			}
			s.loseAddrs()
			for _, conn := range s.inside {
				h.Eventually(func() error { return glanceAt("twin", conn) })
			}
		}
	})
}

// glanceAt is answeredBy for a flow that may not lead anywhere yet, and so does not wait long.
func glanceAt(server string, conn net.Conn) error {
	answer, err := lab.Exchange(conn, 200*time.Millisecond)
	if err == nil && answer.Server != server {
		return fmt.Errorf("%s to %s: %s answers, want %s", conn.LocalAddr(), conn.RemoteAddr(), answer.Server, server)
	}
	return err
}
