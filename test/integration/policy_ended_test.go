package integration

import (
	"bufio"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

// udpEnd is a socket that both sends and listens.
type udpEnd struct{ *net.UDPConn }

func openUDP(h *lab.Host, c *lab.Container, port int) (end udpEnd) {
	h.Must(c.Do(func() (err error) {
		end.UDPConn, err = net.ListenUDP("udp4", &net.UDPAddr{IP: net.ParseIP(c.IP()), Port: port})
		return err
	}))
	return end
}

// reaches reports whether one datagram arrives. It waits longer for one that should.
func (from udpEnd) reaches(to udpEnd, should bool) bool {
	patience := 200 * time.Millisecond
	if should {
		patience = 5 * time.Second
	}
	_, _ = from.WriteTo([]byte{1}, to.LocalAddr())
	_ = to.SetReadDeadline(time.Now().Add(patience))
	_, err := to.Read(make([]byte, 1))
	return err == nil
}

// The server may connect to its client, so a deleted entry would come back with its next datagram.
func TestForbiddenUDPFlowEndsWhoeverSpeaksNext(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		const dbClosed = `{"version": 1, "rules": [{"select": {"namespace": "prod", "job": "db"}, "ingress": []}]}`
		h.WritePolicy(`{"version": 1}`)
		n := h.Network("net", lab.PolicyKey)
		server, client := openUDP(h, n.Add(h.Container("db").As("prod/db")), 443), openUDP(h, n.Add(h.Container("web").As("dev/web")), 4000)
		talk := func(when string, want bool) {
			equal(h, when+", the server is heard", server.reaches(client, want), want)
			equal(h, when+", the client is heard", client.reaches(server, want), want)
		}
		equal(h, "the first datagram arrives", client.reaches(server, true), true)
		talk("while allowed", true)

		h.WritePolicy(dbClosed)
		operate(h, "policy", "apply")
		talk("once forbidden", false)

		h.WritePolicy(`{"version": 1}`)
		operate(h, "policy", "apply")
		talk("once allowed again", true)
	})
}

func TestForbiddenConnectionToTheHostEndsWhoeverSpeaksNext(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		h.WritePolicy(`{"version": 1}`)
		web := h.Network("net", lab.PolicyKey, delegates(bridge("net0", "10.7.0.0/24"))).Add(h.Container("web").As("prod/web"))
		listener, err := net.ListenTCP("tcp4", &net.TCPAddr{Port: 7000})
		h.Must(err)
		defer listener.Close()
		open := func() (client, server net.Conn) {
			client, err := web.Dial(lab.TCP, "10.7.0.1", 7000, 5*time.Second)
			h.Must(err)
			server, err = listener.Accept()
			h.Must(err)
			return client, server
		}
		silentClient, speakingHost := open()
		speakingClient, silentHost := open()

		h.WritePolicy(`{"version": 1, "rules": [{"select": {"namespace": "prod"}, "egress": []}]}`)
		operate(h, "policy", "apply")
		equal(h, "the container is heard", passes(speakingClient, silentHost, false), false)
		equal(h, "the host is heard", passes(speakingHost, silentClient, false), false)
		h.Must(speakingHost.SetReadDeadline(time.Now().Add(5 * time.Second)))
		_, err = speakingHost.Read(make([]byte, 1))
		contains(h, fmt.Sprint(err), "connection reset")
	})
}

func TestDataConnectionLastsAsLongAsItsMaster(t *testing.T) {
	lab.On(t, []lab.Firewall{lab.NFTables}, func(h *lab.Host) {
		policy := func(ports, more string) {
			h.WritePolicy(`{"version": 1, ` + more + ` "rules": [{"select": {"namespace": "prod", "job": "ftp"}, "ingress": [{"ports": [` + ports + `]}]}]}`)
		}
		policy(`"21/tcp"`, "")
		n := h.Network("net", lab.PolicyKey)
		ftp, app := n.Add(h.Container("ftp").As("prod/ftp")), n.Add(h.Container("app").As("prod/app"))
		_, err := h.Try(`nft 'add table inet own; add ct helper inet own ftp { type "ftp" protocol tcp; };
			add chain inet own helpers { type filter hook prerouting priority 0; }; add rule inet own helpers tcp dport 21 ct helper set "ftp"'`)
		h.Need("the FTP helper", err)

		// open returns both ends of a connection to the server.
		open := func(port int) (client, server net.Conn) {
			var listener *net.TCPListener
			h.Must(ftp.Do(func() (err error) {
				listener, err = net.ListenTCP("tcp4", &net.TCPAddr{Port: port})
				return err
			}))
			defer listener.Close()
			client, err := app.Dial(lab.TCP, ftp.IP(), port, 5*time.Second)
			h.Must(err)
			server, err = listener.Accept()
			h.Must(err)
			return client, server
		}
		say := func(from, to net.Conn, line string) error {
			_, _ = fmt.Fprint(from, line, "\r\n")
			_ = to.SetReadDeadline(time.Now().Add(time.Second))
			_, err := bufio.NewReader(to).ReadString('\n')
			return err
		}
		client, server := open(21)
		h.Must(say(server, client, "220 ready"))
		h.Must(say(client, server, "PASV"))
		addr := strings.ReplaceAll(netip.MustParseAddr(ftp.IP()).String(), ".", ",")
		h.Must(say(server, client, "227 passive ("+addr+",78,33)"))
		receiver, sender := open(78<<8 | 33)

		policy(`"21/tcp"`, `"isolateNamespaces": true,`)
		operate(h, "policy", "apply")
		h.Must(say(sender, receiver, "data"))

		policy(`"22/tcp"`, "")
		operate(h, "policy", "apply")
		equal(h, "the transfer outlasts its forbidden master", say(sender, receiver, "data") == nil, false)
	})
}

func TestForbiddenTCPSenderIsReset(t *testing.T) {
	lab.Parallel(t)
	for name, keys := range map[string]string{"bridge": flushSubnets, "ptp": flushPTP} {
		t.Run(name, func(t *testing.T) {
			onOneBackend(t, lab.NFTables, func(h *lab.Host) {
				h.Connect()
				h.WritePolicy(`{"version": 1}`)
				n := h.Network("net", lab.PolicyKey, keys)
				jailed, neighbour := n.Add(h.Container("jailed").As("jail/job")), n.Add(h.Container("neighbour").As("prod/web"))
				var clients []net.Conn
				for server, addrs := range map[*lab.Netns][]string{
					neighbour.Netns: {"10.61.0.3", "fd00:61::3"}, h.Netns: {lab.HostV4, lab.HostV6}, h.LAN: {lab.LANV4, lab.LANV6},
				} {
					var listener net.Listener
					h.Must(server.Do(func() (err error) {
						listener, err = net.ListenTCP("tcp", &net.TCPAddr{Port: 7000})
						return err
					}))
					defer listener.Close()
					for _, addr := range addrs {
						client, err := jailed.Dial(lab.TCP, addr, 7000, 5*time.Second)
						h.Must(err)
						clients = append(clients, client)
					}
				}

				h.WritePolicy(jailPolicy)
				operate(h, "policy", "apply")
				for _, client := range clients {
					_, _ = client.Write([]byte{1})
					h.Must(client.SetReadDeadline(time.Now().Add(5 * time.Second)))
					_, err := client.Read(make([]byte, 1))
					contains(h, fmt.Sprint(err), "connection reset")
				}
			})
		})
	}
}
