package integration

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

// cell is what a client gets. Its value is its text in docs/reachability.md.
type cell string

const (
	// kept and hidden both answer; they differ in the source that the server sees.
	kept   cell = "yes"
	hidden cell = "yes, hidden"
	closed cell = "no"
)

var clients = []string{"host", "localhost", "itself", "neighbour", "LAN", "beyond"}

// row is one network kind and one advertised address, with a cell for each of
// clients. Backends and IP families do not differ, except that IPv6 has no
// localhost. There is no localhost for the container's address, so that is "".
type row [6]cell

type kind struct {
	name string
	keys []string
	// routed is set if the LAN needs a route to the containers, and is given one.
	routed         bool
	direct, mapped row
}

const routedIPAM = `"ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
	"ranges": [[{"subnet": "172.26.80.0/20"}], [{"subnet": "fd00:80::/64"}]]}`

const theLAN = `["192.0.2.0/24", "2001:db8:1::/64"]`

func sibling(plugin, mode, ipam string) string {
	return delegates(fmt.Sprintf(`{"type": %q, "mode": %q, %s}`, plugin, mode, ipam), portmap)
}

var (
	open       = row{kept, "", kept, kept, kept, kept}
	mappedOnly = row{kept, "", kept, kept, closed, closed}
	viaGateway = row{kept, hidden, hidden, hidden, kept, kept}
	allHidden  = row{hidden, hidden, hidden, hidden, hidden, hidden}
)

var kinds = []kind{
	{"bridge", []string{dualStack}, true, mappedOnly, viaGateway},
	{"bridge, ingress open", []string{dualStack, `"ingress": "open"`}, true, open, viaGateway},
	{"bridge, noMasquerade the LAN", []string{dualStack, `"noMasquerade": ` + theLAN}, true, row{kept, "", kept, kept, kept, closed}, viaGateway},
	{"bridge, masquerade false", []string{dualStack, `"masquerade": false`}, true, open, viaGateway},
	{"bridge, masquerade false, ingress published", []string{dualStack, `"masquerade": false, "ingress": "published"`}, true, mappedOnly, viaGateway},
	{"bridge, allowFrom the LAN", []string{dualStack, `"allowFrom": ` + theLAN}, true, mappedOnly, row{kept, hidden, hidden, hidden, kept, closed}},
	{"ptp", []string{delegates(`{"type": "ptp", "ipMasq": true, `+routedIPAM+`}`, `{"type": "firewall"}`, portmap)}, true, mappedOnly, viaGateway},
	{"macvlan, hostAccess", []string{`"hostAccess": {}`, sibling("macvlan", "bridge", lanIPAM)}, false, open, allHidden},
	{
		"macvlan, hostAccess, allowFrom beyond",
		[]string{`"hostAccess": {}, "allowFrom": ["198.51.100.0/24", "2001:db8:2::/64"]`, sibling("macvlan", "bridge", lanIPAM)}, false,
		open, row{hidden, hidden, closed, closed, closed, hidden},
	},
	{
		"macvlan", []string{sibling("macvlan", "bridge", lanIPAM)}, false,
		row{closed, "", kept, kept, kept, kept}, row{closed, closed, closed, closed, closed, closed},
	},
}

var ipvlanKinds = []kind{
	{"ipvlan l2, hostAccess", []string{`"hostAccess": {}`, sibling("ipvlan", "l2", lanIPAM)}, false, open, allHidden},
	{"ipvlan l3, hostAccess", []string{`"hostAccess": {}`, sibling("ipvlan", "l3", routedIPAM)}, true, open, row{hidden, hidden, hidden, hidden, kept, kept}},
	{"ipvlan l3s, hostAccess", []string{`"hostAccess": {}`, sibling("ipvlan", "l3s", routedIPAM)}, true, open, row{hidden, hidden, hidden, hidden, kept, kept}},
}

func TestReachability(t *testing.T) {
	for _, k := range kinds {
		delegating := k
		t.Run(k.name, func(t *testing.T) { lab.Both(t, delegating.test) })
		// The builtin driver makes bridge ports. On the other kinds it replaces only
		// portmap, which on nftables never runs anyway.
		firewalls := []lab.Firewall{lab.IPTablesNFT}
		if strings.HasPrefix(k.name, "bridge") {
			firewalls = append(firewalls, lab.NFTables)
		}
		k.keys = append(slices.Clone(k.keys), builtin)
		t.Run(k.name+", builtin", func(t *testing.T) { lab.On(t, firewalls, k.test) })
	}
}

func TestVMReachability(t *testing.T) {
	for _, k := range ipvlanKinds {
		t.Run(k.name, func(t *testing.T) {
			lab.Both(t, func(h *lab.Host) {
				h.NeedLink("ipvlan")
				k.test(h)
			})
		})
	}
}

// test runs on a strict host, as Docker and many distributions leave it.
func (k kind) test(h *lab.Host) {
	h.Connect()
	h.Sh("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP; echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter")
	if k.routed {
		h.LAN.Sh("ip route add 172.26.80.0/20 via " + lab.HostV4 + "; ip route add fd00:80::/64 via " + lab.HostV6)
	}
	n := h.Network("apps", k.keys...)
	neighbour, c := h.Container("neighbour"), h.Container("web", 8080)
	together(h, 2, func(i int) error { return n.TryAdd([]*lab.Container{neighbour, c}[i]) })
	if h.T.Failed() {
		return
	}

	if strings.HasPrefix(k.name, "ipvlan l2") {
		const cure = "sysctl -w net/ipv4/conf/uplink0/rp_filter=2"
		contains(h, recordOf(h, c), cure)
		h.Sh(cure)
	} else if k.direct[0] != closed {
		lacks(h, recordOf(h, c), "warnings")
	}

	type probe struct {
		client *lab.Netns
		host   string
		port   int
		want   cell
	}
	var probes []probe
	for i, client := range []*lab.Netns{h.Netns, h.Netns, c.Netns, neighbour.Netns, h.LAN, h.Far} {
		if clients[i] == "localhost" {
			probes = append(probes, probe{client, localhost, 8080, k.mapped[i]}, probe{client, "::1", 8080, closed})
			continue
		}
		probes = append(probes,
			probe{client, c.IP(), lab.Port, k.direct[i]}, probe{client, c.IP6(), lab.Port, k.direct[i]},
			probe{client, lab.HostV4, 8080, k.mapped[i]}, probe{client, lab.HostV6, 8080, k.mapped[i]},
			probe{client, lab.HostV4, 8081, closed})
	}
	together(h, len(probes), func(i int) error {
		p := probes[i]
		if p.want == closed {
			return p.client.Miss(p.host, p.port)
		}
		for _, protocol := range []lab.Protocol{lab.UDP, lab.TCP} {
			answer, err := p.client.Ask(protocol, p.host, p.port)
			if got := map[bool]cell{true: kept, false: hidden}[answer.Client == answer.Source]; err != nil || answer.Server != "web" || got != p.want {
				return errors.Join(fmt.Errorf("%s from %s to %s port %d: %+v, want %q", protocol, p.client.Name, p.host, p.port, answer, p.want), err)
			}
		}
		return nil
	})

	if k.direct[0] != closed {
		h.Serve(lab.Port)
		c.Reaches(lab.HostV4, lab.Port, "host")
		c.Reaches(lab.HostV6, lab.Port, "host")
	} else {
		contains(h, recordOf(h, c), `add \"hostAccess\": {}`)
	}
	c.Reaches(lab.FarV4, lab.Port, "far")
	c.Reaches(lab.FarV6, lab.Port, "far")
}

// The table in the manual is the one that the tests above check.
func TestReachabilityIsDocumented(t *testing.T) {
	lines := []string{"| Network | Address | " + strings.Join(clients, " | ") + " |", "|" + strings.Repeat("---|", 2+len(clients))}
	line := func(network, address string, r row) string {
		return fmt.Sprintf("| %s | %s | %s | %s | %s | %s | %s | %s |", network, address, r[0], r[1], r[2], r[3], r[4], r[5])
	}
	for _, k := range slices.Concat(kinds, ipvlanKinds) {
		lines = append(lines, line(k.name, "container", k.direct), line("", "host port", k.mapped))
	}
	table := strings.Join(lines, "\n")
	page, err := os.ReadFile(filepath.Join(lab.Root(), "docs", "reachability.md"))
	if err != nil || !strings.Contains(string(page), table) {
		t.Errorf("docs/reachability.md (%v) lacks this table:\n%s", err, table)
	}
}
