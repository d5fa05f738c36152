package integration

import (
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// dockerRules are the forward chains of Docker 28, as it writes them at start.
const dockerRules = `*filter
:FORWARD DROP
:DOCKER -
:DOCKER-USER -
:DOCKER-FORWARD -
-I FORWARD -j DOCKER-FORWARD
-I FORWARD -j DOCKER-USER
-A DOCKER-FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A DOCKER-FORWARD -o docker0 -j DOCKER
-A DOCKER-FORWARD -i docker0 -j ACCEPT
-A DOCKER ! -i docker0 -o docker0 -j DROP
COMMIT`

// firewalldRules are the forward chains of firewalld with the uplink in its public zone.
const firewalldRules = `table inet firewalld {
	chain filter_FWD_public {
		oifname "uplink0" iifname "uplink0" accept
		reject with icmpx admin-prohibited
	}
	chain filter_FWD_trusted { accept; }
	chain filter_FORWARD_ZONES {
		iifname vmap { "uplink0" : goto filter_FWD_public, "wg0" : goto filter_FWD_trusted }
		goto filter_FWD_public
	}
	chain filter_FORWARD {
		type filter hook forward priority filter + 10; policy accept;
		ct state established,related accept
		ct status dnat accept
		ct state invalid drop
		iifname "lo" accept
		ip6 daddr { ::/96, 2002::/24 } reject with icmpv6 addr-unreachable
		jump filter_FORWARD_ZONES
		reject with icmpx admin-prohibited
	}
}`

func feed(h *lab.Host, program, text string) { h.Sh(program + " <<'END'\n" + text + "\nEND") }

func TestDoctorOnOtherTables(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		// As in Nomad's own conflist, the entry asks nothing of firewalld.
		n := h.Network("apps", delegates(bridge("nomad-cni0", "172.26.80.0/20"), `{"type": "firewall", "backend": "iptables"}`, portmap))
		feed(h, "nft -f -", firewalldRules)
		examine(h).only("warning", "forward-dropped", "firewalld")
		c := n.Add(h.Container("web", 8080))
		c.Misses(lab.FarV4, lab.Port)
		h.LAN.Reaches(lab.HostV4, 8080, c.Name)
		f := examine(h).only("error", "forward-dropped", "chain filter_FWD_public of nftables table inet firewalld",
			"firewall-cmd --permanent --zone=trusted --add-source=172.26.80.0/20")
		equal(h, "flows", strings.Join(f.Details, ";"), "outbound connections")
		// What that command does.
		h.Sh("nft insert rule inet firewalld filter_FORWARD_ZONES ip saddr 172.26.80.0/20 goto filter_FWD_trusted")
		healthy(h)
		c.Reaches(lab.FarV4, lab.Port, "far")

		const own = "table inet mine { chain pass { type filter hook forward priority 0; policy drop; ct state established accept; "
		for rules, want := range map[string]string{
			`ip saddr { 10.0.0.0/8, 172.26.0.0/16 } accept; tcp dport { 22, 70-90 } accept; udp dport 80 accept`: "",
			`iifname "nomad*" accept; oifname != "uplink0" ip daddr 172.26.80.0/20 accept`:                       "",
			`ip saddr { 10.0.0.0/8, 172.27.0.0/16 } oifname "uplink0" accept; ct status dnat accept`:             "error",
			`iifname "nomad-cni0" accept; ip saddr 198.51.100.0/24 accept`:                                       "warning",
		} {
			feed(h, "nft -f -", own+rules+"; }; }")
			if want == "" {
				healthy(h)
			} else {
				examine(h).only(want, "forward-dropped", "inet mine")
			}
			h.Sh("nft delete table inet mine")
		}
		feed(h, "nft -f -", own+"}; }")
		h.LAN.Misses(lab.HostV4, 8080)
		cure(h, examine(h, "--port", "8080").only("error", "forward-dropped", "the policy of chain pass of nftables table inet mine", "host port 8080/tcp"))
		h.LAN.Reaches(lab.HostV4, 8080, c.Name)
		c.Reaches(lab.FarV4, lab.Port, "far")
	})
}

func TestDoctorOnAPrivateTCPPort(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		h.Connect()
		h.Sh("ip link add public0 up type veth peer name public1; ip link set public1 up; ip route replace default dev public0")
		c := h.Container("web")
		c.Mappings = lab.Ports(lab.HostV4, 8080)
		h.Network("apps").Add(c)
		h.Sysctl("net/ipv4/conf/uplink0/forwarding", "0")
		cure(h, examine(h).only("error", "sysctl-wrong", "uplink0/forwarding"))

		h.Sh(`nft 'table inet mine { chain pass { type filter hook forward priority 0; iifname "public0" drop; }; }'`)
		h.LAN.Reaches(lab.HostV4, 8080, c.Name)
		healthy(h)
		h.Sh("nft add rule inet mine pass iifname uplink0 udp dport 80 drop")
		examine(h).only("error", "forward-dropped", "8080/udp")

		c.StopServing()
		listenTCP(h, c, ":80")
		healthy(h)
		h.Sh("nft add rule inet mine pass iifname uplink0 drop")
		equal(h, "flows", strings.Join(examine(h).only("error", "forward-dropped").Details, ";"), "clients of host port "+lab.HostV4+":8080/tcp")
	})
}

func TestDoctorBesideDocker(t *testing.T) {
	onOneBackend(t, lab.IPTablesNFT, func(h *lab.Host) {
		h.Connect()
		c := h.Network("apps").Add(h.Container("web", 8080))
		feed(h, "iptables-restore --noflush", dockerRules)
		healthy(h)
		h.LAN.Reaches(lab.HostV4, 8080, c.Name)

		h.Sh("iptables -A DOCKER-USER -i uplink0 -j DROP")
		h.LAN.Misses(lab.HostV4, 8080)
		cure(h, examine(h).only("error", "forward-dropped", "a rule in iptables chain filter/DOCKER-USER (Docker)"))
		h.LAN.Reaches(lab.HostV4, 8080, c.Name)
		h.Sh("iptables -F DOCKER-USER; iptables -A CNI-ADMIN -p tcp --dport 80 -j REJECT")
		examine(h).only("error", "forward-dropped", "filter/CNI-ADMIN", "iptables -D CNI-ADMIN -p tcp")
		h.Sh("iptables -F CNI-ADMIN; iptables -t nat -N DOCKER; iptables -t nat -I PREROUTING -m addrtype --dst-type LOCAL -j DOCKER\n" +
			"iptables -t nat -A DOCKER ! -i docker0 -p tcp --dport 8080 -j DNAT --to-destination 172.17.0.2:80")
		examine(h).only("error", "rules-shadowed", "nat/DOCKER takes mapped ports first", "8080/tcp of container web")
		h.Sh("iptables -t nat -F DOCKER")

		// A Docker that brought the other variant with it.
		feed(h, "iptables-legacy-restore --noflush", dockerRules)
		h.LAN.Misses(lab.HostV4, 8080)
		d := examine(h)
		d.has("warning", "iptables-split", "iptables is the nft variant", "iptables-legacy filter/FORWARD")
		h.Sh(d.has("error", "forward-dropped", "the policy of iptables-legacy chain filter/FORWARD (Docker)").Fix)
		examine(h).only("warning", "iptables-split")
		h.LAN.Reaches(lab.HostV4, 8080, c.Name)
	})
}

func TestDoctorBesideUFW(t *testing.T) {
	onOneBackend(t, lab.IPTablesNFT, func(h *lab.Host) {
		h.Connect()
		ufw := h.UFW()
		h.Sh(ufw + " --force enable")
		c := h.Network("apps").Add(h.Container("web", 8080))
		healthy(h)
		h.LAN.Reaches(lab.HostV4, 8080, c.Name)

		// The stock firewall plugin admits no new connection.
		stock := wholeStockChain(h, "stock").Add(h.Container("stock", 8081))
		h.LAN.Misses(lab.HostV4, 8081)
		f := examine(h).only("error", "forward-dropped", "filter/FORWARD (ufw)", "10.3.0.0/24", "host port 8081/tcp")
		f.Fix = strings.ReplaceAll(f.Fix, "ufw ", ufw+" ")
		cure(h, f)
		h.LAN.Reaches(lab.HostV4, 8081, stock.Name)
	})
}

func TestDoctorOnStockRules(t *testing.T) {
	onOneBackend(t, lab.IPTablesLegacy, func(h *lab.Host) {
		n := wholeStockChain(h, "stock")
		old, c := n.Add(h.Container("old", 8080)), n.Add(h.Container("new", 8080))
		examine(h).only("error", "rules-shadowed", "container old has the same host ports")
		old.Die()
		h.Misses(localhost, 8080)
		d := examine(h)
		d.has("warning", "leftovers", "rules of old on stock", "lease of old on stock")
		cure(h, d.has("error", "rules-shadowed", "dead container old"))
		answers(h, 8080, c)

		h.Sh("iptables -t nat -I POSTROUTING -m comment --comment 'CNI portfwd requiring masquerade' -j CNI-HOSTPORT-MASQ")
		cure(h, examine(h).only("warning", "rules-duplicated", "nat/POSTROUTING"))
		h.Sh("iptables -t nat -F PREROUTING")
		cure(h, examine(h).only("error", "rules-missing", "nat/PREROUTING", "stock container new"))
		h.Sysctl("net/ipv4/ip_forward", "0")
		examine(h).only("error", "sysctl-wrong", "sysctl -w net/ipv4/ip_forward=1")
		h.Sysctl("net/ipv4/ip_forward", "1")

		// A stock rule that gets ahead of one of ours.
		web := h.Network("apps").Add(h.Container("web", 8080))
		h.Sh(`iptables -t nat -S CNI-HOSTPORT-DNAT | grep '\\"new\\"' | while read -r rule; do
			eval "iptables -t nat -D ${rule#-A}; iptables -t nat -I ${rule#-A}"; done`)
		answers(h, 8080, c)
		examine(h).has("error", "rules-shadowed", "port mappings of web", "nomad-bridge-cni repair")
		operate(h, "repair")
		answers(h, 8080, web)
	})
}

func TestDoctorOnStockNetworks(t *testing.T) {
	onOneBackend(t, lab.IPTablesLegacy, func(h *lab.Host) {
		h.Connect()
		const private = `{"type": "portmap", "capabilities": {"portMappings": true}, "conditionsV4": ["-i", "wg0"]}`
		stockNetwork(h, "stock", bridge("stock0", "10.3.0.0/24"), private).Add(h.Container("web", 8080))
		stockNetwork(h, "portless", bridge("portless0", "10.5.0.0/24"))
		healthy(h)
		examine(h, "--port", "9000").has("warning", "port-capability", "portless.conflist")

		// As older releases of Nomad have it, with room for one container.
		job := builtInNomad(h, "jobs0", "10.4.0.0/30", "/var/lib/cni/networks").Add(h.Container("job"))
		h.Sh("ip link set uplink0 mtu 1300; ip route add 10.4.0.0/16 via " + lab.RouterV4)
		d := examine(h)
		d.has("error", "pool-full", "1 of the 1 addresses in 10.4.0.0/30", "bridge_network_subnet")
		d.has("warning", "subnet-overlap", "10.4.0.0/30", "bridge_network_subnet")
		d.has("warning", "mtu-too-high", `mode = "bridge"`)

		h.Sh("iptables -t nat -F CNI-HOSTPORT-DNAT")
		examine(h).has("error", "rules-missing", "stock container web")
		flush(h)
		d = examine(h, "--port", "8080")
		d.has("error", "rules-missing", "stock container web", "nomad alloc stop")
		d.has("error", "rules-missing", "stock container job", job.IP())
	})
}
