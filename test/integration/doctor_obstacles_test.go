package integration

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// secondUplink gives the host another link, with a router and a client behind that
// router. The host is 10.50.0.10 there, and the client 10.60.0.2.
func secondUplink(h *lab.Host, name string) (client *lab.Netns) {
	router, client := h.NewNetns(name+"-router"), h.NewNetns(name+"-client")
	h.Sh(`ip link add ` + name + ` up type veth peer name eth0 netns ` + router.Name + `; ip addr add 10.50.0.10/24 dev ` + name)
	router.Sh(`ip addr add 10.50.0.1/24 dev eth0; ip link set eth0 up; echo 1 >/proc/sys/net/ipv4/ip_forward
		ip link add wan0 up type veth peer name eth0 netns ` + client.Name + `; ip addr add 10.60.0.1/24 dev wan0`)
	client.Sh("ip addr add 10.60.0.2/24 dev eth0; ip link set eth0 up; ip route add default via 10.60.0.1")
	return client
}

func TestDoctorOnPolicyRouting(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		client := secondUplink(h, "vpn0")
		c := h.Network("apps", dualStack).Add(h.Container("web", 8080))
		undo := func() { h.Sh("ip rule flush; ip rule add pref 32766 lookup main; ip route flush table 52") }

		// A VPN that leaves the main table its say in all but the default route, as wg-quick's.
		h.Sh("ip route add default via 10.50.0.1 table 52; ip rule add pref 5270 lookup 52; ip rule add pref 5260 lookup main suppress_prefixlength 0")
		answers(h, 8080, c)
		examine(h).only("warning", "route-wrong", "clients beyond the router of uplink0 out of vpn0, by table 52 (rule 5270)")

		// One that takes the containers' subnet too.
		h.Sh("ip rule del pref 5260; ip route add throw 192.0.2.0/24 table 52")
		h.LAN.Misses(lab.HostV4, 8080)
		d := examine(h, "--probe")
		d.probes("web", "host-address", lab.HostV4, "astray route-wrong")
		d.probes("web", "gateway", "172.26.80.1", "astray route-wrong")
		d.probes("web", "host-address", lab.HostV6, "answered")
		h.Sh(d.only("error", "route-wrong", "packets for 172.26.80.0/20 out of vpn0, by table 52 (rule 5270), and not out of nomad-cni0").Fix)
		answers(h, 8080, c)
		undo()

		// Only the containers go through it, and with them their replies to the LAN.
		h.Sh("ip route add default via 10.50.0.1 table 52; ip rule add pref 100 from 172.26.80.0/20 iif nomad-cni0 lookup 52")
		h.LAN.Misses(lab.HostV4, 8080)
		d = examine(h)
		h.Sh(d.has("error", "route-wrong", "replies of 172.26.80.0/20 to clients in 192.0.2.0/24 on uplink0 out of vpn0").Fix)
		h.LAN.Reaches(lab.HostV4, 8080, c.Name)
		h.Far.Misses(lab.HostV4, 8080)
		cure(h, d.has("error", "route-wrong", "clients beyond the router of uplink0"))
		h.Far.Reaches(lab.HostV4, 8080, c.Name)
		undo()
		h.Sh("iptables -t mangle -F PREROUTING")
		operate(h, "repair")

		// A second uplink, by which the host answers from its own address there.
		h.Sh("ip route add default via 10.50.0.1 table 52; ip rule add pref 100 from 10.50.0.10 lookup 52")
		h.Sysctl("net/ipv4/conf/vpn0/rp_filter", "1")
		client.Misses("10.50.0.10", 8080)
		cure(h, examine(h).only("warning", "route-wrong", "clients beyond the router of vpn0 out of uplink0, by table main"))
		client.Reaches("10.50.0.10", 8080, c.Name)

		// The same marks, in a native table.
		h.Sh("iptables -t mangle -F PREROUTING")
		operate(h, "repair")
		h.Sh(`nft 'table inet wan { chain pre { type filter hook prerouting priority mangle;
			iifname vpn0 ct state new ct mark set 0x2000000; meta mark set ct mark; }; }'`)
		client.Reaches("10.50.0.10", 8080, c.Name)
		healthy(h)

		// A transparent proxy's mark, and a rule for one port.
		h.Sh("nft add rule inet wan pre iifname uplink0 tcp dport 8080 meta mark set 0x7; ip rule add pref 50 fwmark 7 lookup 52")
		examine(h).only("error", "route-wrong", "packets for 172.26.80.0/20 out of vpn0", "mark 0x7 from chain pre of nftables table inet wan")
		h.Sh("ip rule del pref 50; ip -6 rule add pref 50 iif uplink0 ipproto udp dport 80 prohibit")
		cure(h, examine(h).only("error", "route-wrong", "packets for fd00:80::/64 nowhere"))
		h.LAN.Reaches(lab.HostV6, 8080, c.Name)
	})
}

func TestDoctorOnMTUs(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		tuned := func(mtu string) *lab.Network {
			return h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), `{"type": "tuning", "mtu": `+mtu+`}`, portmap))
		}
		n := tuned("9000")
		c := n.Add(h.Container("web", 8080))
		d := examine(h, "--probe")
		d.only("error", "mtu-mismatch", "9000 in the container and 1500 at the host's end", "apps.conflist:1:", "from the tuning entry")
		d.probes("web", "gateway", "10.1.0.1", "answered")
		d.probes("web", "gateway-full-size", "10.1.0.1", "silent mtu-mismatch")
		n.Del(c)

		n = tuned("1400")
		n.Add(c)
		examine(h).only("warning", "mtu-mismatch", "1400 in the container")
		n.Del(c)
		tuned("1500").Add(c)
		healthy(h)

		stock := wholeStockChain(h, "stock").Add(h.Container("stock", 8081))
		stock.Sh("ip link set eth0 mtu 4000")
		examine(h).only("error", "mtu-mismatch", "stock container stock", "on no later one")
	})
}

func TestDoctorOnASavedRuleset(t *testing.T) {
	onOneBackend(t, lab.IPTablesNFT, func(h *lab.Host) {
		h.Connect()
		h.PrivateEtc()
		n := h.Network("apps")
		old := n.Add(h.Container("old", 8080))
		older := n.Add(h.Container("older", 8081))
		h.Sh("rm -f /etc/nftables.conf; nft list ruleset >/etc/nftables.conf")
		examine(h).only("warning", "ruleset-unreadable", "nftables.conf", "once nft loads it")

		// A reboot.
		old.Die()
		older.Die()
		h.Sh("rm -r " + lab.StateDir + " " + leases + "; nft flush ruleset; ip link del nomad-cni0; nft -f /etc/nftables.conf")
		h.Must(os.Remove("/etc/nftables.conf"))
		c := n.Add(h.Container("new", 9000))
		equal(h, "the address", c.IP(), old.IP())
		h.LAN.Misses(lab.HostV4, 8080)
		h.LAN.Reaches(lab.HostV4, 9000, c.Name)
		h.Reaches(localhost, 9000, c.Name)
		d := examine(h)
		for _, f := range d.Findings {
			equal(h, fmt.Sprint("the code of ", f), f.Code, "ruleset-unreadable")
		}
		d.has("error", "ruleset-unreadable", "table ip nat", "old ports lead to whoever has the address now")
		for _, f := range d.Findings {
			h.Sh("export CNI_PATH=" + strings.Join(h.Path, ":") + "\n" + f.Fix)
		}
		healthy(h)
		h.LAN.Misses(lab.HostV4, 8080)
		answers(h, 9000, c)
	})
}

func TestDoctorOnIsolationAndMarks(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		c := h.Network("apps").Add(h.Container("web", 8080))
		stock := wholeStockChain(h, "stock")
		stock.Del(stock.Add(h.Container("gone", 8081))) // it leaves portmap's chains
		other := stock.Add(h.Container("other"))
		other.Reaches(lab.HostV4, 8080, c.Name)

		h.Sh("iptables -t raw -A PREROUTING -i uplink0 -p tcp --dport 8080 -j DROP")
		unblock := func(f doctorFinding) {
			f.Fix = strings.TrimPrefix(f.Fix, "if that is not meant: ")
			cure(h, f)
		}
		unblock(examine(h).only("error", "port-blocked", "iptables chain raw/PREROUTING", "8080/tcp of container web"))
		h.Sh(`nft 'table inet mine { chain early { type filter hook prerouting priority 0; ip daddr 172.26.80.0/20 iifname uplink0 drop; }; }'`)
		h.LAN.Misses(lab.HostV4, 8080)
		examine(h).only("error", "port-blocked", "chain early of nftables table inet mine")
		h.Sh("nft delete table inet mine")

		// The stock firewall plugin's "ingressPolicy": "same-bridge", and podman's "isolate".
		h.Sh(`iptables -N STAGE-1; iptables -N STAGE-2; iptables -I FORWARD -j STAGE-1
			iptables -A STAGE-1 -i stock0 ! -o stock0 -j STAGE-2; iptables -A STAGE-2 -o nomad-cni0 -j DROP`)
		other.Misses(lab.HostV4, 8080)
		unblock(examine(h).only("warning", "port-blocked", "filter/STAGE-2 isolates stock0 from nomad-cni0"))
		other.Reaches(lab.HostV4, 8080, c.Name)
		// A bridge that may reach nothing is reported only to someone who asks about the port.
		h.Sh("ip link add sealed0 up type bridge; ip addr add 10.8.0.1/24 dev sealed0; iptables -A STAGE-1 -i sealed0 ! -d 10.8.0.0/24 -j DROP")
		healthy(h)
		examine(h, "--port", "8080").only("warning", "port-blocked", "isolates sealed0")

		h.Sh("iptables -t mangle -A PREROUTING -i uplink0 -j MARK --set-mark 0x8000/0x8000; iptables -A STAGE-1 -m mark --mark 0x8000/0x8000 -j DROP")
		h.LAN.Misses(lab.HostV4, 8080)
		examine(h).only("error", "forward-dropped", "filter/STAGE-1", "which iptables chain mangle/PREROUTING marks with 0x8000")
		h.Sh("iptables -F STAGE-1; iptables -t mangle -D PREROUTING -i uplink0 -j MARK --set-mark 0x8000/0x8000")

		h.Sh("iptables -t mangle -A FORWARD -i uplink0 -j MARK --set-mark 0x6d6f6c65")
		answer, err := h.LAN.Ask(lab.TCP, lab.HostV4, 8080)
		h.Must(err)
		equal(h, "the client", answer.Client.String(), "172.26.80.1")
		examine(h).only("warning", "mark-conflict", "mangle/FORWARD sets the mark 0x2000", "markMasqBit")
		h.Sh("iptables -t mangle -D FORWARD -i uplink0 -j MARK --set-mark 0x6d6f6c65")

		// Only the iptables backend marks a port's nearest clients.
		for rule, phrase := range map[string]string{
			"hook postrouting priority mangle; meta mark set 0x1":            "chain late of nftables table inet mine clears the mark 0x2000",
			"hook postrouting priority mangle; meta mark & 0x2000 != 0 drop": "drops packets with the mark 0x2000",
		} {
			h.Sh("nft 'table inet mine { chain late { type filter " + rule + "; }; }'")
			if h.Firewall == lab.NFTables {
				answers(h, 8080, c)
				healthy(h)
			} else {
				d := examine(h, "--probe")
				d.only("error", "mark-conflict", phrase)
				d.probes("web", "localhost", localhost, "silent mark-conflict")
			}
			h.Sh("nft delete table inet mine")
		}
	})
}
