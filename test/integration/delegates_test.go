package integration

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// consulStandIn has the stock tuning plugin, which passes its prevResult through,
// play a third-party plugin. Each call's input is kept in /run/lab.
func consulStandIn(h *lab.Host) {
	h.Shadow("consul-cni", `printf %s "$INPUT" >/run/lab/$CNI_COMMAND.json; printf %s "$CNI_ARGS" >/run/lab/$CNI_COMMAND.args
		REAL=$(dirname "$REAL")/tuning; real`)
}

func TestWrappedBridgeShapes(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		consulStandIn(h)
		for _, name := range []string{"nomad-bridge-copy", "dual-stack", "spec-0.3.1-bandwidth", "third-party-last"} {
			n := h.Wrap(shape(h, name))
			clean := h.Baseline(n)
			c := n.Add(h.Container(name, 8080))
			answers(h, 8080, c)
			h.Reaches(c.IP(), lab.Port, name)
			c.Reaches(lab.FarV4, lab.Port, "far")
			switch name {
			case "dual-stack":
				h.LAN.Reaches(lab.HostV6, 8080, name)
				contains(h, c.Sh("ip link show eth0"), "mtu 1380")
			case "spec-0.3.1-bandwidth":
				contains(h, h.Sh("tc qdisc"), "rate 20Mbit")
			case "third-party-last":
				contains(h, h.Sh("bridge -d link"), "hairpin off")
			}
			n.Del(c)
			h.Unchanged(clean)
		}
	})
}

func TestWrappedMacvlanShape(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Wrap(shape(h, "macvlan-small-range"))
		clean := h.Baseline(n)
		c := n.Add(h.Container("web", 8080))
		h.LAN.Reaches(c.IP(), lab.Port, "web")
		contains(h, recordOf(h, c), `add {\"type\": \"portmap\"}`)
		n.Del(c)
		h.Unchanged(clean)
		bare(h, c)
	})
}

func TestVMWrappedIPvlanShape(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.NeedLink("ipvlan")
		h.Connect()
		h.Write("/run/example/resolv.conf", "nameserver 192.0.2.53\n", 0o644)
		h.LAN.Sh("ip route add 10.208.0.16/28 via " + lab.HostV4)
		n := h.Wrap(shape(h, "ipvlan-l3s"))
		clean := h.Baseline(n)
		c := n.Add(h.Container("web", 8080))
		equal(h, "addresses", len(c.Result.IPs), 2)
		h.LAN.Reaches(c.IP(), lab.Port, "web")
		contains(h, recordOf(h, c), "hostAccess")
		n.Del(c)
		h.Unchanged(clean)
	})
}

// startDHCP runs a server on the LAN and the stock client daemon on the host.
func startDHCP(h *lab.Host) (stopDaemon func()) {
	h.Sh("ethtool -K uplink0 tx off; ip netns exec lan ethtool -K eth0 tx off") // raw sockets see no offloaded checksums
	h.Start(h.LAN.Command("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--port=0", "--interface=eth0", "--no-ping",
		"--dhcp-range=192.0.2.100,192.0.2.120,1h", "--dhcp-option=3,"+lab.RouterV4, "--dhcp-leasefile=/run/lab/dhcp.leases"))
	stop := h.Start(h.Command(filepath.Join(lab.StockDir(), "dhcp"), "daemon"))
	h.Eventually(func() error {
		_, err := h.LAN.Try("test -S /run/cni/dhcp.sock; ss -uln | grep :67")
		return err
	})
	return stop
}

func TestDHCP(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		stopDaemon := startDHCP(h)
		n := h.Wrap(shape(h, "macvlan-dhcp"))
		c := n.Add(h.Container("web", 8080))
		contains(h, h.Sh("cat /run/lab/dhcp.leases"), c.IP())
		h.Far.Reaches(c.IP(), lab.Port, "web")
		contains(h, recordOf(h, c), `add \"hostAccess\": {}`)
		n.Del(c)
		h.Eventually(func() error { _, err := h.Try("test ! -s /run/lab/dhcp.leases"); return err })

		n = h.Wrap(shape(h, "macvlan-dhcp"), `"hostAccess": {}`)
		clean := h.Baseline(n)
		answers(h, 8080, n.Add(c))
		h.Reaches(c.IP(), lab.Port, "web")
		stopDaemon()
		n.Del(c)
		h.Unchanged(clean)
		bare(h, c)
	})
}

func TestPTPWithStaticAddressAndDNS(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("routed", delegates(`{"type": "ptp", "ipMasq": true, "ipam": {"type": "static",
			"addresses": [{"address": "10.1.0.5/24", "gateway": "10.1.0.1"}], "routes": [{"dst": "0.0.0.0/0"}],
			"dns": {"nameservers": ["192.0.2.53"]}}}`, portmap))
		clean := h.Baseline(n)
		c := n.Add(h.Container("web", 8080))
		equal(h, "address", c.IP(), "10.1.0.5")
		equal(h, "DNS", strings.Join(c.Result.DNS.Nameservers, ","), "192.0.2.53")
		answers(h, 8080, c)
		c.Reaches(lab.FarV4, lab.Port, "far")
		h.Refused(n.TryAdd(h.Container("second")), codeAddressTaken, "10.1.0.5", "container web")
		answers(h, 8080, c)
		n.Del(c)
		h.Unchanged(clean)
	})
}

func TestVMVLANs(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.NeedLink("vlan")
		h.Connect()
		h.LAN.Sh("ip link add link eth0 name tagged type vlan id 7; ip addr add 10.7.0.254/24 dev tagged; ip link set tagged up")
		tagged := h.Network("tagged", delegates(`{"type": "vlan", "master": "uplink0", "vlanId": 7, "ipam": {"type": "host-local", "subnet": "10.7.0.0/24"}}`))
		c := tagged.Add(h.Container("tagged"))
		h.LAN.Reaches(c.IP(), lab.Port, "tagged")
		tagged.Del(c)
		bare(h, c)

		filtered := h.Network("filtered", delegates(bridge("br0", "10.1.0.0/24", `"vlan": 9, "preserveDefaultVlan": false`), portmap))
		c = filtered.Add(h.Container("web", 8080))
		answers(h, 8080, c)
		before := h.Sh("bridge vlan | grep -v br0")
		h.Sh("ip link del br0")
		filtered.Check(c)
		equal(h, "the ports' VLANs", h.Sh("bridge vlan | grep -v br0"), before)
		h.Eventually(func() error { return h.LAN.Reach(lab.HostV4, 8080, "web") })
	})
}

func TestDelegateGetsWhatARuntimeWouldSend(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		consulStandIn(h)
		n := h.Network("mesh", `"args": {"cni": {"labels": []}}`)
		list := `[{"type": "loopback"}, ` + bridge("br0", "10.1.0.0/24") + `, ` + portmap + `,
			{"type": "consul-cni", "big": 9007199254740993, "capabilities": {"portMappings": true, "dns": false}}]`
		c := h.Container("web", 8080)
		const consul = `CONSUL_IPTABLES_CONFIG={"ProxyUserID":"101","ExcludeInboundPorts":["80"]}`
		c.Capabilities = map[string]string{"dns": `{"servers": []}`}
		for _, command := range []string{"ADD", "CHECK", "DEL"} {
			n.Call(command, c).Set("delegates", list).Setenv("CNI_ARGS", "IgnoreUnknown=true;NOMAD_JOB_ID=a=b;"+consul).Must()
			input := h.Sh("cat /run/lab/" + command + ".json")
			contains(h, input, `"name":"mesh"`, `"cniVersion":"1.0.0"`, `"big":9007199254740993`, `"args":{"cni":{"labels":[]}}`,
				`"runtimeConfig":{"portMappings":[{"HostPort":8080`, `"address":"10.1.0.2/24"`)
			lacks(h, input, "capabilities", "servers")
			equal(h, "CNI_ARGS", h.Sh("cat /run/lab/"+command+".args"), "IgnoreUnknown=true;"+consul)
		}
	})
}

func TestChainWithoutAnAddressIsAnError(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		n := h.Network("apps")
		clean := h.Baseline(n)
		c := h.Container("web", 8080)
		for _, output := range []string{"null", "{}", `{"interfaces": [{"name": "lo", "sandbox": "x"}], "ips": [{"interface": 0, "address": "127.0.0.1/8"}]}`} {
			h.Shadow("bridge", `real >/dev/null; echo '`+output+`'`)
			h.Refused(n.TryAdd(c), codeNoAddress, "eth0")
			h.Unchanged(clean)
		}
	})
}

func TestAfterALoopbackPlugin(t *testing.T) {
	onOneBackend(t, lab.NFTables, func(h *lab.Host) {
		c := h.Conflist(`{"cniVersion": "1.0.0", "name": "apps", "plugins": [{"type": "loopback"}, {"type": "nomad-bridge-cni"}]}`).Add(h.Container("web"))
		out, err := json.Marshal(c.Result)
		h.Must(err)
		lacks(h, string(out), "127.0.0.1", `"lo"`)
		h.Reaches(c.IP(), lab.Port, "web")
	})
}

func TestEntriesThatOnlyStockPluginsCanHonour(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := h.Network("apps", delegates(bridge("br0", "10.1.0.0/24"), `{"type": "firewall", "ingressPolicy": "same-bridge"}`,
			`{"type": "portmap", "capabilities": {"portMappings": true}, "conditionsV4": ["!", "-s", "`+lab.FarV4+`"]}`))
		h.Baseline(n)
		c := n.Add(h.Container("web", 8080))
		for range 2 {
			answers(h, 8080, c)
			h.Far.Misses(lab.HostV4, 8080)
			contains(h, h.Rules(), "CNI-ISOLATION-STAGE-2 -o br0")
			flush(h)
			n.Check(c)
		}
		c.Die()
		n.Call("DEL", c).Set("runtimeConfig", "{}").Must()
		lacks(h, h.Rules(), c.IP(), "CNI-DN-")
		if _, err := os.Stat(recordPath(c)); !errors.Is(err, os.ErrNotExist) {
			h.T.Errorf("the record is left: %v", err)
		}
	})
}
