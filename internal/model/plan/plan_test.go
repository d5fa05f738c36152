package plan_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/model/plan"
	"nomad-bridge-cni/pkg/portmap"
)

func same[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s:\ngot  %+v\nwant %+v", what, got, want)
	}
}

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

var subnet = netip.MustParsePrefix("10.1.0.0/24")

func TestBridgeNetwork(t *testing.T) {
	p, rec := add(t, newHost(), parse(t, shorthand, ports("tcp", 8080)), 1)
	want := model.Network{
		Name: "apps", Backend: model.NFTables, Firewalld: model.Firewalld{Zone: "trusted"},
		Chains: []model.SharedChains{{Backend: model.NFTables, Family: model.IPv4, MarkBit: 13, AdminChain: "CNI-ADMIN"}},
		Subnets: []model.Subnet{{
			Backend: model.NFTables, Prefix: subnet, Link: "br0", Routed: true, Outbound: true, Masquerade: true, SNAT: portmap.SNATHairpin,
			OpenByDefault: true, Private: true, Ingress: model.IngressOpen,
		}},
		Guarded: []model.LinkPattern{"br0"},
		Links:   model.Links{Forward4: true, Bridges: []model.Bridge{{Name: "br0", MAC: ourMAC, MTU: 1450, Gateways: prefixes("10.1.0.1/24"), Localnet: true}}},
		Pools: []model.Pool{{Dir: "/var/lib/cni/networks/apps", Link: "br0", Routed: true, Ranges: model.Ranges{{
			Subnet: subnet, First: netip.MustParseAddr("10.1.0.1"), Last: netip.MustParseAddr("10.1.0.254"), Gateway: netip.MustParseAddr("10.1.0.1"),
		}}}},
	}
	same(t, "the plan's network", p.Network, want)
	same(t, "the record's copy", rec.Network, want)
	same(t, "interfaces", rec.Interfaces, []model.Interface{{
		LinkID: model.LinkID{Name: "eth0", Index: 2}, Addrs: prefixes("10.1.0.2/24"), IgnoreRouters: true,
		IPAM: "host-local", LeaseDir: "/var/lib/cni/networks/apps",
		Veths: []model.Veth{{Name: "veth1", Index: vethIndex, Bridge: "br0", Hairpin: true}},
	}})
	same(t, "ports", rec.Ports, model.Ports{
		Mappings: []portmap.Mapping{{Protocol: portmap.TCP, HostPort: 8080, ContainerPort: 80}},
		Targets:  prefixes("10.1.0.2/24"), SNAT: portmap.SNATHairpin, Backend: model.NFTables,
	})
	same(t, "warnings", rec.Warnings, nil)
}

func TestBridgeFollowsTheHost(t *testing.T) {
	const storedMAC = "02:00:00:00:00:55"
	stored := func(h *host) {
		h.stored = &model.Network{Links: model.Links{Bridges: []model.Bridge{{Name: "br0", MAC: storedMAC}}}}
	}
	uplinkMTU := func(mtu int) func(*host) { return func(h *host) { h.links[0].MTU = mtu } }
	for name, c := range map[string]struct {
		host *host
		keys string
		mac  string
		mtu  int
		// foreign means that the gateway is left to the delegate.
		foreign bool
	}{
		"our own bridge":            {newHost(withBridge(ourMAC, 9000)), shorthand, ourMAC, 1450, false},
		"no default route":          {newHost(func(h *host) { h.noRoute = true }), shorthand, ourMAC, 1500, false},
		"an uplink above the limit": {newHost(uplinkMTU(65536)), shorthand, ourMAC, 65535, false},
		"one too small for IPv6":    {newHost(uplinkMTU(1200)), `"bridge": "br0", "subnets": ["fd00:1::/64"]`, ourMAC, 1280, false},
		"a configured mtu":          {newHost(), delegates(`{"type": "bridge", "bridge": "br0", "isGateway": true, "mtu": 9000, ` + ipam + `}`), ourMAC, 9000, false},
		"a foreign bridge":          {newHost(withBridge(theirMAC, 9000)), shorthand, theirMAC, 9000, true},
		"the same with mtuFrom":     {newHost(withBridge(theirMAC, 9000)), shorthand + `, "mtuFrom": "uplink0"`, theirMAC, 1450, true},
		"whose MAC has moved":       {newHost(withBridge(theirMAC, 9000), stored), shorthand, storedMAC, 9000, true},
		"a bridge to be made again": {newHost(stored), shorthand, storedMAC, 1450, false},
	} {
		p, rec := add(t, c.host, parse(t, c.keys), 1)
		b := p.Network.Links.Bridges[0]
		if b.MAC != c.mac || b.MTU != c.mtu || (len(b.Gateways) == 0) != c.foreign {
			t.Errorf("%s: got %+v", name, b)
		}
		if gateways := rec.Network.Links.Bridges[0].Gateways; len(gateways) != 1 || gateways[0].Addr() != p.Links[0].IPAM.Ranges[0].Gateway {
			t.Errorf("%s: the record has the gateways %v", name, gateways)
		}
	}
}

func TestAccessComesFromTheConfiguration(t *testing.T) {
	const open, published = model.IngressOpen, model.IngressPublished
	for keys, want := range map[string]struct {
		access model.Access
		// opens is the subnet's default, and ingress what comes of both.
		opens   bool
		ingress model.Ingress
	}{
		shorthand:                    {model.Access{}, true, open},
		delegates(gateway):           {},
		delegates(gateway, firewall): {model.Access{}, true, open},
		delegates(gateway, `{"type": "firewall", "backend": "firewalld"}`): {},
		delegates(gateway) + `, "ingress": "open"`:                         {model.Access{Ingress: open}, false, open},
		delegates(gateway, firewall) + `, "ingress": "published"`:          {model.Access{Ingress: published}, true, published},
		delegates(macvlan) + `, "allowFrom": ["192.0.2.7/24"]`:             {access: model.Access{AllowFrom: prefixes("192.0.2.0/24")}},
	} {
		p, rec := add(t, newHost(), parse(t, keys), 1)
		for _, n := range []model.Network{p.Network, rec.Network} {
			var first model.Subnet
			if len(n.Subnets) > 0 {
				first = n.Subnets[0].WithAccess(n.Access)
			}
			same(t, keys, []any{n.Access, first.OpenByDefault, first.Ingress}, []any{want.access, want.opens, want.ingress})
		}
	}
}

func TestPTPNetwork(t *testing.T) {
	list := delegates(`{"type": "ptp", "ipMasq": true, `+ipam+`}`, portMap)
	p, rec := add(t, newHost(), parse(t, list), 1)
	same(t, "links", p.Network.Links, model.Links{Forward4: true})
	same(t, "subnets", rec.Network.Subnets, []model.Subnet{{
		Backend: model.NFTables, Prefix: subnet, Routed: true, Outbound: true, Masquerade: true, Private: true, SNAT: portmap.SNATHairpin,
	}})
	same(t, "veths without ports", rec.Interfaces[0].Veths, []model.Veth{{Name: "veth1", Index: vethIndex}})

	_, rec = add(t, newHost(), parse(t, list, ports("tcp", 8080)), 1)
	same(t, "veths with a port", rec.Interfaces[0].Veths, []model.Veth{{Name: "veth1", Index: vethIndex, Localnet: true}})
}

func TestMacvlanWithHostAccess(t *testing.T) {
	const access = `"hostAccess": {"address": "10.1.0.250"}`
	p, rec := add(t, newHost(), parse(t, access, delegates(macvlan, portMap), ports("tcp", 8080)), 1)
	name := rec.Interfaces[0].HostLink
	if !config.IsLinkName(name) {
		t.Fatalf("the host's link is named %q", name)
	}
	same(t, "links", p.Network.Links, model.Links{Forward4: true, HostLinks: []model.HostLink{{
		Name: name, Kind: "macvlan", Parent: "uplink0", Addrs: []netip.Addr{netip.MustParseAddr("10.1.0.250")},
	}}})
	same(t, "subnets", rec.Network.Subnets, []model.Subnet{{Backend: model.NFTables, Prefix: subnet, Link: name, SNAT: portmap.SNATHairpin, Indirect: true}})
	same(t, "the ports' own SNAT", rec.Ports.SNAT, portmap.SNATNone)
	same(t, "warnings", rec.Warnings, nil)

	for keys, renamed := range map[string]bool{
		access + ", " + delegates(`{"type": "macvlan", "master": "uplink0", "mtu": 1400, `+ipam+`}`): false,
		access + ", " + delegates(`{"type": "macvlan", "master": "veth1", `+ipam+`}`):                true,
		access + ", " + delegates(`{"type": "ipvlan", `+ipam+`}`):                                    true,
		`"hostAccess": {}, ` + delegates(macvlan):                                                    true,
	} {
		if got := plan.New(parse(t, keys), call, newHost()).Links[0].HostLink.Name; (got != name) != renamed {
			t.Errorf("%s: the link %s is named %s", keys, name, got)
		}
	}
}

func TestIPvlanTakesTheLinkOfAnEarlierPluginOnly(t *testing.T) {
	const ipvlan, unknown = `{"type": "ipvlan", ` + ipam + `}`, `{"type": "unknown"}`
	loopbacks := func(n int) []string { return slices.Repeat([]string{`{"type": "loopback"}`}, n) }
	for _, c := range []struct {
		list       []string
		needsRoute bool
	}{
		{[]string{unknown, ipvlan}, false},
		{[]string{ipvlan, unknown}, true},
		{slices.Concat(loopbacks(2), []string{unknown}, loopbacks(7), []string{ipvlan}), false},
		{slices.Concat(loopbacks(2), []string{ipvlan}, loopbacks(7), []string{unknown}), true},
	} {
		p := plan.New(parse(t, delegates(c.list...)), call, newHost(func(h *host) { h.noRoute = true }))
		if (p.Fault != nil) != c.needsRoute {
			t.Errorf("%s: without a default route, the fault is %v", c.list, p.Fault)
		}
	}
}

func TestContainerOnALANIsASubnetByItself(t *testing.T) {
	own := model.Subnet{Backend: model.NFTables, Prefix: netip.MustParsePrefix("10.1.0.2/32"), Peers: subnet, SNAT: portmap.SNATHairpin, Indirect: true}
	_, rec := add(t, newHost(), parse(t, delegates(macvlan, portMap), ports("tcp", 8080)), 1)
	same(t, "its own subnets", rec.Subnets, []model.Subnet{own})
	same(t, "the network's", rec.Network.Subnets, nil)

	_, rec = add(t, newHost(), parse(t, delegates(macvlan, portMap)), 1)
	same(t, "without ports", rec.Subnets, nil)
}

func TestSecondInterfaceChangesWhoIsMasqueraded(t *testing.T) {
	second := `{"type": "bridge", "bridge": "br1", "ifName": "eth1", "isGateway": true, "ipam": {"type": "host-local", "subnet": "10.2.0.0/24"}}`
	_, rec := add(t, newHost(), parse(t, delegates(gateway, second, portMap), `"advertise": "eth1"`, ports("tcp", 8080)), 1)
	first, other := rec.Network.Subnets[0], rec.Network.Subnets[1]
	if first.Indirect || !slices.Equal(first.Bypass, prefixes("10.2.0.0/24")) || !other.Indirect || other.Bypass != nil {
		t.Errorf("got %+v", rec.Network.Subnets)
	}
	same(t, "targets", rec.Ports.Targets, prefixes("10.2.0.2/24"))
}

func TestFaults(t *testing.T) {
	for _, c := range []struct {
		host               func(*host)
		keys, field, cause string
	}{
		{func(h *host) { h.noIPTables = true }, `"backend": "iptables"`, "backend", "not installed"},
		{nil, `"bridge": "uplink0"`, "delegates[1].bridge", "is a device link"},
		{nil, `"mtuFrom": "bond0"`, "mtuFrom", "no link"},
		{nil, `"advertise": "eth1"`, "advertise", "no delegate creates eth1"},
		{nil, `"runtimeConfig": {"ips": ["10.9.0.2"]}`, "IP", "in none of"},
		{nil, `"runtimeConfig": {"ips": ["ten"]}`, "runtimeConfig.ips", "not an IP address"},
		{nil, delegates(gateway, macvlan), "delegates[1]", "would both create eth0"},
		{func(h *host) { h.noRoute = true }, delegates(macvlan), "delegates[0].master", "no default route"},
		{nil, delegates(`{"type": "macvlan", "master": "bond0"}`), "delegates[0].master", "no link"},
		{nil, delegates(`{"type": "macvlan", "mtu": 1451}`), "delegates[0].mtu", "above the 1450 of uplink0"},
	} {
		p := plan.New(parse(t, c.keys), call, newHost(c.host))
		if p.Fault == nil {
			t.Errorf("%s: no fault", c.keys)
		} else if f := config.FaultOf(p.Fault); f.Field != c.field || !strings.Contains(f.Cause, c.cause) || f.Fix == "" {
			t.Errorf("%s: got %v, want %s: %s, and a fix", c.keys, p.Fault, c.field, c.cause)
		}
		if len(p.Steps(nil)) == 0 {
			t.Errorf("%s: the fault leaves a DEL without steps", c.keys)
		}
	}
}

func TestUnansweredQuestionIsAFault(t *testing.T) {
	h := newHost(func(h *host) { h.err = errors.New("netlink is busy") })
	for _, keys := range []string{shorthand, delegates(macvlan), delegates(`{"type": "ptp", ` + ipam + `}`), delegates(`{"type": "ptp", `+ipam+`}`) + `, "mtuFrom": "uplink0"`} {
		if fault := plan.New(parse(t, keys), call, h).Fault; !errors.Is(fault, h.err) {
			t.Errorf("%s: got %v", keys, fault)
		}
	}
}

func TestResultWithoutAnAddress(t *testing.T) {
	const bare = `{"type": "bridge"}`
	for keys, fails := range map[string]bool{
		shorthand:       true,
		delegates(bare): false,
		delegates(bare) + `, "advertise": "eth0"`:                                                true,
		delegates(bare, `{"type": "tuning", "sysctl": {"net.ipv6.conf.IFNAME.accept_ra": "1"}}`): true,
	} {
		p := plan.New(parse(t, keys), call, newHost())
		rec := p.Intent(model.NoSandbox, nil)
		c, res := delegate(p, 1)
		res.IPs = nil
		err := p.Complete(rec, c, res)
		if (err != nil) != fails || (fails && cnierr.CodeOf(err) != cnierr.NoAddress) || (!fails && len(rec.Warnings) != 1) {
			t.Errorf("%s: got %v, and the warnings %q", keys, err, rec.Warnings)
		}
	}
}

func TestWarnsOfPortsThatCannotAnswer(t *testing.T) {
	on := func(hostIP string) string {
		return `"runtimeConfig": {"portMappings": [{"hostIP": "` + hostIP + `", "hostPort": 8080, "containerPort": 80}]}`
	}
	for _, c := range [][3]string{
		{shorthand, on("192.0.2.10"), ""},
		{shorthand, on("192.0.2.11"), "until the host has the address"},
		{shorthand, on("2001:db8::1"), "no address of that family"},
		{`"subnets": ["fd00:1::/64"]`, on("::1"), "does not route ::1"},
		{delegates(gateway, `{"type": "portmap", "snat": false}`), on("127.0.0.1"), "without masquerading"},
		{delegates(gateway), on("0.0.0.0"), "are not mapped"},
		{delegates(macvlan, portMap), on("0.0.0.0"), `add "hostAccess"`},
		{delegates(`{"type": "bridge", `+ipam+`}`, portMap), on("0.0.0.0"), `set "isGateway"`},
	} {
		_, rec := add(t, newHost(), parse(t, c[0], c[1]), 1)
		if got := strings.Join(rec.Warnings, "\n"); !strings.Contains(got, c[2]) || len(rec.Warnings) != min(1, len(c[2])) {
			t.Errorf("%s, %s: got %q, want %q", c[0], c[1], got, c[2])
		}
	}
}

func TestRepeatChangesOnlyPortsAndAccess(t *testing.T) {
	opaque := delegates(gateway, `{"type": "portmap", "conditionsV4": ["-s", "192.0.2.0/24"]}`)
	edited := delegates(`{"type": "bridge", "bridge": "br1", "isGateway": true, "mtu": 1300, `+ipam+`}`, portMap)
	for name, c := range map[string]struct {
		first, again string
		hostPorts    []int
		want         string
	}{
		"the same ports":               {shorthand, shorthand, []int{8080}, "[8080/tcp]"},
		"other ports":                  {shorthand, shorthand, []int{8081, 8082}, "[8081/tcp 8082/tcp]"},
		"no ports":                     {shorthand, shorthand, nil, "[]"},
		"an edited conflist":           {shorthand, edited, []int{8081}, "[8081/tcp]"},
		"another backend":              {shorthand, shorthand + `, "backend": "iptables"`, []int{8081}, "[8080/tcp]"},
		"no portmap entry":             {shorthand, delegates(gateway), []int{8081}, "[8080/tcp]"},
		"rules that only stock writes": {shorthand, opaque, []int{8081}, "[8080/tcp]"},
		"rules that only stock wrote":  {opaque, shorthand, []int{8081}, "[8080/tcp]"},
	} {
		_, rec := add(t, newHost(), parse(t, c.first, ports("tcp", 8080)), 1)
		want := *rec
		again := parse(t, c.again, ports("tcp", c.hostPorts...), `"ingress": "published", "portConflict": "refuse"`)
		plan.New(again, call, newHost()).Repeat(rec)

		same(t, name, fmt.Sprint(rec.Ports.Mappings), c.want)
		want.Ports.Mappings, want.Network.Access, want.Network.RefusePorts = rec.Ports.Mappings, model.Access{Ingress: model.IngressPublished}, true
		if len(rec.Ports.Mappings) == 0 {
			want.Ports = model.Ports{Backend: model.NFTables} // it says where the old rules are
		}
		same(t, name, *rec, want)
	}
}

func pick[T any](random *rand.Rand, values ...T) T { return values[random.IntN(len(values))] }

// randomBridge returns the keys of a network on one bridge that is its gateway.
func randomBridge(random *rand.Rand) []string {
	subnets := pick(random, []string{"10.1.0.0/24"}, []string{"fd00:1::/64"}, []string{"10.1.0.0/20", "fd00:1::/64"}, []string{"fd00:1::/64", "10.1.0.0/24"})
	list := `"bridge": "br0", "subnets": ` + string(config.Marshal(subnets))
	if random.IntN(4) > 0 {
		var ranges []string
		for _, subnet := range subnets {
			own := ""
			if random.IntN(3) == 0 {
				own = fmt.Sprintf(`, "gateway": "%s"`, strings.Replace(strings.Split(subnet, "/")[0], ".0.0", ".0.", 1)+"254")
			}
			ranges = append(ranges, fmt.Sprintf(`[{"subnet": %q%s}]`, subnet, own))
		}
		bridge := fmt.Sprintf(`{"type": "bridge", "bridge": "br0", "isGateway": true, "ipMasq": %t, %s"ipam": {"type": "host-local", "ranges": [%s]}}`,
			random.IntN(2) == 0, pick(random, "", `"mtu": 1400, `, `"promiscMode": true, `, `"ipMasqBackend": "iptables", `, `"capabilities": {"ips": true}, `),
			strings.Join(ranges, ", "))
		list = delegates(slices.Concat([]string{bridge},
			pick(random, nil, []string{firewall}, []string{`{"type": "firewall", "backend": "firewalld", "iptablesAdminChainName": "ADMIN"}`}),
			pick(random, nil, []string{portMap}, []string{`{"type": "portmap", "snat": false}`}, []string{`{"type": "portmap", "masqAll": true, "markMasqBit": 5}`}),
		)...)
	}
	keys := []string{list, ports(pick(random, "tcp", "udp"), []int{8080, 8081}[:random.IntN(3)]...)}
	for _, key := range []string{
		`"ingress": "published"`, `"allowFrom": ["192.0.2.0/24"]`, `"portConflict": "refuse"`, `"backend": "iptables"`, `"mtuFrom": "uplink0"`,
		`"args": {"cni": {"labels": [], "ips": ["` + netip.MustParsePrefix(subnets[0]).Addr().Next().Next().String() + `"]}}`,
	} {
		if random.IntN(3) == 0 {
			keys = append(keys, key)
		}
	}
	return keys
}

func TestPlansForRandomBridgeNetworks(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 200 {
		keys, nth := randomBridge(random), 1+random.IntN(200)
		h := newHost(pick(random, nil, onIPTables), pick(random, nil, withBridge(ourMAC, 1500)))
		cfg := parse(t, keys...)
		p, rec := add(t, h, cfg, nth)
		same(t, "the configuration after planning", cfg, parse(t, keys...))

		second, secondRec := add(t, h, cfg, nth)
		secondRec.Tag = rec.Tag // which is random by design
		same(t, "a second plan", second.Network, p.Network)
		same(t, "its record", secondRec, rec)
		same(t, "the plan's network after Complete", p.Network, plan.New(cfg, call, h).Network)

		// Then a network's first container asks nothing new of the shared state.
		if rec.Network.Revision() != p.Network.Revision() {
			t.Errorf("the record's copy is\n%+v\nand the plan's network\n%+v", rec.Network, p.Network)
		}
		if t.Failed() {
			t.Fatalf("with %s", keys)
		}
	}
}
