package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/test/lab"
)

// migrated returns a stock network as `migrate` wraps it, with further keys.
func migrated(h *lab.Host, name string, entries []string, keys ...string) *lab.Network {
	h.T.Helper()
	const own = `"type": "nomad-bridge-cni"`
	wrapped := operate(h, "migrate", stockNetwork(h, name, entries...).File)
	return h.Conflist(strings.Replace(wrapped, own, strings.Join(append(keys, own), ", "), 1))
}

// overlayPlugin installs a plugin that hands over to bridge with settings of its own, as those
// of overlay networks do, and returns its entry.
func overlayPlugin(h *lab.Host) string {
	h.Shadow("overlay", `printf %s '`+bridge("cni0", "10.9.0.0/24", `"cniVersion": "1.0.0", "name": "overlay", "hairpinMode": true`)+`' | `+lab.StockDir()+`/bridge`)
	return `{"type": "overlay"}`
}

func TestWrittenRuntimeConfigCountsAsSent(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		n := migrated(h, "apps", []string{
			`{"type": "bridge", "isGateway": true, "ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}]},
				"runtimeConfig": {"ipRanges": [[{"subnet": "10.1.0.0/24"}]], "ips": ["10.1.0.9"]}}`,
			`{"type": "portmap", "runtimeConfig": {"portMappings": [{"hostPort": 8080, "containerPort": 80}, {"hostPort": 8080, "containerPort": 80, "protocol": "UDP"}]}}`,
		}, `"allowFrom": ["192.0.2.0/24"]`)
		clean := h.Baseline(n)
		c := n.Add(h.Container("web"))
		equal(h, "the address", c.IP(), "10.1.0.9")
		answers(h, 8080, c)
		h.Far.Misses(lab.HostV4, 8080)
		contains(h, operate(h, "list"), "8080")
		healthy(h)

		rival := h.Container("rival", 8080)
		h.Refused(n.TryAdd(rival), codeAddressTaken, "container web")
		h.Refused(h.Network("other", `"portConflict": "refuse"`).TryAdd(rival), codePortTaken, "container web")
		flush(h)
		n.Check(c)
		answers(h, 8080, c)

		c.Die()
		heir := n.Add(h.Container("heir"))
		answers(h, 8080, heir)
		n.Del(heir)
		h.Unchanged(clean)

		lan := h.Network("lan", `"hostAccess": {}`, delegates(`{"type": "macvlan", "ipam": {"type": "host-local"},
			"runtimeConfig": {"ipRanges": [[{"subnet": "192.0.2.0/24", "rangeStart": "192.0.2.100", "rangeEnd": "192.0.2.120"}]]}}`))
		h.Reaches(lan.Add(heir).IP(), lab.Port, "heir")
	})
}

func TestListsThatWorkOnStockWorkWrapped(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		// For two fixed addresses podman uses the capability, whatever the conflist declares.
		one := migrated(h, "one", []string{bridge("br1", "10.1.0.0/24"), portmap}, `"portConflict": "refuse"`,
			`"dns": {"nameservers": ["192.0.2.53"], "search": ["example.org"]}`)
		equal(h, "the capabilities", fmt.Sprint(one.List.Plugins[0].Network.Capabilities), "map[ips:true portMappings:true]")
		c := h.Container("web", 8080)
		c.Capabilities = map[string]string{"ips": `["10.1.0.9"]`}
		equal(h, "the address", one.Add(c).IP(), "10.1.0.9")
		equal(h, "dns", fmt.Sprint(c.Result.DNS), "{[192.0.2.53]  [example.org] []}")
		equal(h, "dns of a repeated ADD", fmt.Sprint(one.Add(c).Result.DNS.Search), "[example.org]")

		// It sends a container's mappings to each of its networks.
		two, again := migrated(h, "two", []string{bridge("br2", "10.2.0.0/24"), portmap}, `"portConflict": "refuse"`), *c
		again.IfName, again.Capabilities = "eth1", nil
		two.Add(&again)
		answers(h, 8080, c)
		healthy(h)
		h.Refused(two.TryAdd(h.Container("rival", 8080)), codePortTaken, "container web")
		two.Del(&again)
		answers(h, 8080, c)

		const noSLAAC = `{"type": "tuning", "sysctl": {"net.ipv6.conf.IFNAME.accept_ra": "0"}}`
		for name, list := range map[string][]string{
			"no-ipam":  {`{"type": "bridge", "bridge": "br3", "isGateway": true, "ipMasq": true, "ipam": {"type": ""}}`, portmap, `{"type": "firewall", "backend": ""}`, noSLAAC},
			"capitals": {`{"type": "macvlan", "mode": "BRIDGE", ` + lanIPAM4 + `}`, `{"type": "firewall", "backend": "IPTables", "ingressPolicy": "OPEN"}`},
		} {
			n, c := migrated(h, name, list), h.Container(name)
			n.Check(n.Add(c))
			n.Del(c)
			bare(h, c)
		}

		// Like Firecracker's tc-redirect-tap, this lists its link twice.
		h.Shadow("vm-tap", `[ $CNI_COMMAND = ADD ] || exit 0
			nsenter --net=$CNI_NETNS ip link add tap0 up type bridge
			printf '{"cniVersion": "1.0.0", "interfaces": [{"name": "veth0", "sandbox": "%s"}, {"name": "tap0", "sandbox": "%s"}, {"name": "tap0", "sandbox": "vm"}],
				"ips": [{"address": "10.4.0.2/24", "interface": 0}, {"address": "10.4.0.2/24", "interface": 2}]}' $CNI_NETNS $CNI_NETNS`)
		vms, vm := migrated(h, "vms", []string{`{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.4.0.0/24"}}`, `{"type": "vm-tap"}`}), h.Container("vm")
		vm.IfName = "veth0"
		vms.Check(vms.Add(vm))
		guest := slices.IndexFunc(vm.Result.Interfaces, func(i *current.Interface) bool { return i.Sandbox == "vm" })
		equal(h, "the guest has its address", slices.ContainsFunc(vm.Result.IPs, func(ip *current.IPConfig) bool { return *ip.Interface == guest }), true)
	})
}

func TestLocalhostPortsBehindAnUnknownPlugin(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Connect()
		h.Serve(lab.Port)
		const localnet = "/proc/sys/net/ipv4/conf/cni0/route_localnet"
		n := h.Network("overlay", delegates(overlayPlugin(h), portmap))
		c, neighbour := n.Add(h.Container("web", 8080)), n.Add(h.Container("neighbour"))
		answers(h, 8080, c)
		c.Reaches(lab.HostV4, 8080, "web")
		neighbour.Reaches(lab.HostV4, 8080, "web")
		h.Sh("echo 0 >" + localnet)
		operate(h, "repair")
		h.Reaches(localhost, 8080, "web")

		neighbour.Mappings = lab.Ports(localhost, 8081)
		n.Add(neighbour)
		h.Reaches(localhost, 8081, "neighbour")
		outsider := n.Add(h.Container("outsider"))
		routeLoopbackVia(outsider.Netns, "10.9.0.1")
		routeLoopbackVia(h.LAN, lab.HostV4)
		clients, ports := []*lab.Netns{outsider.Netns, h.LAN}, []int{lab.Port, 8080, 8081}
		together(h, 6, func(i int) error { return clients[i/3].Miss(localhost, ports[i%3]) })

		n.Del(c, neighbour)
		outsider.Misses(localhost, lab.Port)
		n.Del(outsider)
		equal(h, "route_localnet", h.Sh("cat "+localnet), "0\n")
		lacks(h, h.Rules(), "cni0")
	})
}
