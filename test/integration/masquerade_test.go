package integration

import (
	"errors"
	"net"
	"testing"
	"time"

	"nomad-bridge-cni/test/lab"
)

// seenAs fails the test unless the server at host sees c's connections come from source.
func seenAs(h *lab.Host, c *lab.Container, host, source string) {
	h.T.Helper()
	answer, err := c.Ask(lab.TCP, host, lab.Port)
	h.Must(err)
	equal(h, c.ID+" as "+host+" sees it", answer.Client.String(), source)
}

// strayArrives reports whether a TCP reset from c that belongs to no tracked connection,
// as the reply to a request that came another way does not, reaches host in namespace to.
func strayArrives(h *lab.Host, c *lab.Container, to *lab.Netns, host string) bool {
	h.T.Helper()
	var sniffer net.PacketConn
	h.Must(to.Do(func() (err error) {
		sniffer, err = net.ListenIP("ip4:tcp", nil)
		return err
	}))
	defer sniffer.Close()
	h.Must(c.Do(func() error {
		conn, err := net.DialIP("ip4:tcp", nil, &net.IPAddr{IP: net.ParseIP(host)})
		if err != nil {
			return err
		}
		_, err = conn.Write([]byte{0x30, 0x39, 0, lab.Port, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 0x04, 0, 0, 0, 0, 0, 0})
		return errors.Join(err, conn.Close())
	}))
	h.Must(sniffer.SetDeadline(time.Now().Add(500 * time.Millisecond)))
	_, source, err := sniffer.ReadFrom(make([]byte, 64))
	return err == nil && source.String() == c.IP()
}

func TestMasqueradeByFamilyAndDestination(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.LAN.Sh("ip route add 172.26.0.0/16 via " + lab.HostV4 + "; ip route add fd00::/16 via " + lab.HostV6)
		old := h.Network("apps", dualStack).Add(h.Container("old"))
		c := h.Network("apps", dualStack, `"masquerade": {"IPv6": false}`, `"noMasquerade": ["192.0.2.0/24", "10.0.0.0/8"]`).Add(h.Container("web", 8080))
		// Its clients need masquerading, and its subnet is both an exception and a later one.
		hidden := h.Network("hidden", `"ingress": "published"`, `"noMasquerade": ["172.26.0.0/16"]`,
			delegates(bridge("br1", "10.1.0.0/24"), `{"type": "portmap", "masqAll": true}`)).Add(h.Container("hidden", 8081))
		routed := h.Network("routed", `"bridge": "br2", "subnets": ["172.26.96.0/20"], "masquerade": false`).Add(h.Container("routed"))
		check := func() {
			h.T.Helper()
			seenAs(h, c, lab.LANV4, c.IP())
			seenAs(h, c, lab.FarV4, lab.HostV4)
			seenAs(h, c, lab.FarV6, c.IP6())
			seenAs(h, old, lab.LANV4, lab.HostV4)
			seenAs(h, old, lab.FarV6, lab.HostV6)
			seenAs(h, routed, lab.FarV4, routed.IP())
			answers(h, 8080, c)
			answer, err := c.Ask(lab.TCP, lab.HostV4, 8081)
			h.Must(err)
			equal(h, "masqAll's client", answer.Client.String(), "10.1.0.1")
		}
		check()
		flush(h)
		operate(h, "repair")
		check()
		healthy(h)

		// Routing may be asymmetric wherever there is no NAT.
		equal(h, "a stray packet without NAT", strayArrives(h, routed, h.Far, lab.FarV4), true)
		equal(h, "a stray packet to an exception", strayArrives(h, c, h.LAN, lab.LANV4), true)
		equal(h, "a stray packet past NAT", strayArrives(h, c, h.Far, lab.FarV4), false)
		equal(h, "a stray packet past NAT in a part of the subnet", strayArrives(h, old, h.LAN, lab.LANV4), false)
		equal(h, "a stray packet past ingress", strayArrives(h, c, hidden.Netns, hidden.IP()), false)

		foreign := delegates(bridge("br3", "10.3.0.0/24", `"ipMasqBackend": "nftables"`))
		h.Refused(h.Network("foreign", foreign, `"backend": "iptables", "masquerade": false`).TryAdd(h.Container("refused")), codeConfig, "ipMasqBackend", "masquerade")
	})
}

func TestDropInTakesNoMasquerade(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.LAN.Sh("ip route add 172.26.0.0/16 via " + lab.HostV4)
		installDropIn(h, `"noMasquerade": ["192.0.2.0/24"]`)
		n := h.Conflist(nomadBridge)
		c := n.Add(h.Container("web", 8080))
		for _, settings := range []string{`"noMasquerade": ["192.0.2.0/24"]`, `"noMasquerade": ["the LAN"]`} {
			dropInSettings(h, settings)
			n.Check(c)
			seenAs(h, c, lab.LANV4, c.IP())
			seenAs(h, c, lab.FarV4, lab.HostV4)
		}
		h.Refused(n.TryAdd(h.Container("next")), codeConfig, "drop-in.json", "noMasquerade")
	})
}
