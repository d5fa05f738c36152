package plan_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/policy"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	rules "nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/desired"
	"nomad-bridge-cni/internal/model/plan"
)

// effect describes all that an ADD does with a configuration: its options, the calls of
// its delegates, its result and warnings, and the rules and links that it asks for. It
// leaves out what is only stored.
func effect(t *testing.T, backend model.Backend, keys ...string) string {
	t.Helper()
	h := newHost(func(h *host) { h.backend, h.links[1].MTU = backend, 1300 })
	cfg := parse(t, keys...)
	if c := cluster.SettingsOf(cfg); c != nil {
		store, feature := ledger.Store{Durable: t.TempDir()}, cluster.Feature{}
		self := topology.Node{Subnets: c.SubnetsAt(0), Addrs: []netip.Prefix{netip.MustParsePrefix("192.0.2.1/24")}, MTU: 1450}
		membership := topology.Membership{Network: cfg.Name, Cluster: c.Cluster, Interface: "uplink0", Self: self}
		err := cluster.FilesIn(store).PutMesh(topology.Mesh{Membership: membership})
		if err == nil {
			cfg, err = feature.Localize(store, cfg)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	p, rec := add(t, h, cfg, 1)
	state := desired.Of(desired.Snapshot{Networks: []model.Network{p.Network}, Attachments: []*model.Attachment{rec.In(model.Attached)}}, desired.Facts{})
	var text strings.Builder
	fmt.Fprintf(&text, "%v %s %t %s %s %q %v %v", p.Config.Options, policy.FileOf(p.Config), rec.Network.RefusePorts, rec.Result, rec.Advertise, rec.Warnings, state.Links, state.Rules.PortSets)
	for _, step := range rec.Steps {
		fmt.Fprintln(&text, step.Type, step.IfName, string(step.Config))
	}
	for _, chains := range state.Rules.Chains {
		if text.WriteString(chains.AdminChain); chains.Backend == model.IPTables {
			fmt.Fprintln(&text, chains.MarkBit)
		}
	}
	want := rules.Target{Rules: state.Rules}
	return text.String() + fmt.Sprint(want.RulesOf(model.IPTables), want.RulesOf(model.NFTables))
}

var backends = []model.Backend{model.IPTables, model.NFTables}

func TestEveryKeyOfOurEntryHasAnEffect(t *testing.T) {
	const second = `{"type": "ptp", "ifName": "net1", "ipam": {"type": "host-local", "subnet": "10.2.0.0/24"}}`
	usual := delegates(gateway, firewall, portMap)
	// Each has the rest of the entry, and a value.
	samples := map[string][2]string{
		"delegates":    {`"name": "apps"`, "[" + macvlan + "]"},
		"bridge":       {`"name": "apps"`, `"br7"`},
		"subnets":      {`"name": "apps"`, `["10.7.0.0/24"]`},
		"routed":       {`"name": "apps"`, `true`},
		"cluster":      {`"name": "apps"`, `{"ranges": [{"subnet": "10.64.0.0/12", "nodePrefix": 24}]}`},
		"advertise":    {delegates(gateway, second), `"net1"`},
		"backend":      {usual, `"OTHER"`},
		"portConflict": {usual, `"refuse"`},
		"ingress":      {usual, `"open"`},
		"allowFrom":    {usual, `["192.0.2.0/24"]`},
		"masquerade":   {usual, `{"ipv4": false}`},
		"noMasquerade": {usual, `["192.0.2.0/24"]`},
		"mtuFrom":      {usual, `"veth1"`},
		"hostAccess":   {delegates(macvlan, portMap), `{}`},
		"policyFile":   {usual, `"/etc/policy.json"`},
		"builtin":      {usual, `true`},
		"lockTimeout":  {usual, `"1s"`},
		"timeout":      {usual, `"1s"`},
		"logFile":      {usual, `"/var/log/cni.log"`},
		"logLevel":     {usual, `"debug"`},
		"capabilities": {delegates(gateway, `{"type": "bandwidth", "capabilities": {"bandwidth": true}}`), `{"ips": true}`},
		"dns":          {usual, `{"nameservers": ["192.0.2.53"]}`},
		"args":         {usual, `{"cni": {"labels": []}}`},
		"disableCheck": {usual, `true`},
		"disableGC":    {usual, `true`},
	}
	for _, key := range schema.OwnKeys() {
		if _, ok := samples[key]; !ok {
			t.Errorf("the key %q has no sample here", key)
		}
	}
	for key, sample := range samples {
		for i, backend := range backends {
			member := fmt.Sprintf("%q: %s", key, strings.ReplaceAll(sample[1], "OTHER", string(backends[1-i])))
			if effect(t, backend, sample[0], ports("tcp", 8080)) == effect(t, backend, sample[0], ports("tcp", 8080), member) {
				t.Errorf("on %s, %s changes nothing and draws no warning", backend, member)
			}
		}
	}
}

// These are all the keys of the stock plugins whose entries we serve or rewrite, and those
// of host-local through which we ask for addresses.
func TestEveryKeyOfAServedDelegateHasAnEffect(t *testing.T) {
	const (
		routedSibling = `{"type": "ipvlan", "mode": "l3", ` + ipam + `}`
		mappings      = `"runtimeConfig": {"portMappings": [{"hostPort": 9090, "containerPort": 90}]}`
	)
	withKey := func(pluginType string) string { return `{KEY"type": "` + pluginType + `", ` + ipam + `}` }
	addressing := []string{
		`"runtimeConfig": {"ips": ["10.1.0.9"]}`, `"args": {"cni": {"ips": ["10.1.0.9"]}}`, `"runtimeConfig": {"ipRanges": [[{"subnet": "10.9.0.0/24"}]]}`,
		`"dns": {"domain": "example.org"}`, `"mtu": 1280`, `"unheardOf": 1`,
	}
	for entry, members := range map[string][]string{
		delegates(gateway, `{KEY"type": "portmap"}`): {
			`"snat": false`, `"masqAll": true`, `"backend": "OTHER"`, `"externalSetMarkChain": "MINE"`, mappings,
			`"conditionsV4": ["-s", "192.0.2.0/24"]`, `"conditionsV6": ["-s", "2001:db8::/32"]`,
		},
		// Only here do our own rules need a mark on both backends.
		delegates(routedSibling, `{KEY"type": "portmap"}`) + `, "hostAccess": {}`: {`"markMasqBit": 5`, `"masqAll": true`, `"snat": false`},
		delegates(gateway, `{KEY"type": "firewall"}`):                             {`"iptablesAdminChainName": "MINE"`, `"ingressPolicy": "isolated"`},
		delegates(withKey("bridge")): slices.Concat(addressing, []string{
			`"bridge": "br7"`, `"isGateway": true`, `"isDefaultGateway": true`, `"forceAddress": true`, `"ipMasq": true`, `"ipMasqBackend": "OTHER"`,
			`"hairpinMode": false`, `"promiscMode": true`, `"vlan": 7`, `"vlanTrunk": [{"id": 7}]`, `"preserveDefaultVlan": false`, `"macspoofchk": true`,
			`"enabledad": true`, `"disableContainerInterface": true`, `"portIsolation": true`, `"runtimeConfig": {"mac": "02:00:00:00:00:07"}`,
		}),
		delegates(withKey("ptp")):     slices.Concat(addressing, []string{`"ipMasq": true`, `"ipMasqBackend": "OTHER"`}),
		delegates(withKey("macvlan")): slices.Concat(addressing, []string{`"master": "veth1"`, `"mode": "vepa"`, `"linkInContainer": true`, `"bcqueuelen": 7`}),
		delegates(withKey("ipvlan")):  slices.Concat(addressing, []string{`"master": "veth1"`, `"mode": "l3"`, `"linkInContainer": true`}),
	} {
		for i, backend := range backends {
			without := effect(t, backend, strings.Replace(entry, "KEY", "", 1), ports("tcp", 8080))
			for _, member := range members {
				member = strings.ReplaceAll(member, "OTHER", string(backends[1-i]))
				if keys := strings.Replace(entry, "KEY", member+", ", 1); effect(t, backend, keys, ports("tcp", 8080)) == without {
					t.Errorf("on %s, %s changes nothing and draws no warning in %s", backend, member, keys)
				}
			}
		}
	}
}

func TestIdleKeysDrawAWarning(t *testing.T) {
	const vendor = `{"type": "vendor", ` + ipam + `}`
	for _, c := range [][2]string{
		{delegates(macvlan) + `, "mtuFrom": "veth1"`, `"mtuFrom" has no effect`},
		{delegates(vendor) + `, "ingress": "open"`, `"ingress" has no effect`},
		{shorthand + `, "masquerade": false, "noMasquerade": ["10.0.0.0/8"]`, `"noMasquerade" has no effect`},
		{shorthand + `, "dns": {"servers": ["192.0.2.53"]}`, `"servers" of "dns"`},
		{shorthand + `, "dns": {"nameservers": ["ns.example.org"]}`, `not an IP address`},
		{shorthand + `, "runtimeConfig": {"bandwidth": {}}`, `runtimeConfig.bandwidth is ignored`},
		{shorthand + `, "runtimeConfig": {"ips": ["10.1.0.9"]}`, `was to have 10.1.0.9`},
		{shorthand + `, "capabilities": {"ips": true}, "runtimeConfig": {"ips": ["10.1.0.2"]}`, `under podman`},
		{delegates(gateway, `{"type": "tuning", "capabilities": {"mac": true}}`) + `, "capabilities": {}`, `declares the capability "mac"`},
		{delegates(gateway, `{"type": "macvlan", "ifName": "net1", "ipam": {"type": "", "subnet": "10.2.0.0/24"}}`), `delegates[1].ipam.type is empty`},
		{delegates(gateway, `{"type": "vendor", "capabilities": {"portMappings": true}}`) + ", " + ports("tcp", 8080), ""},
		{shorthand + `, "dns": {}, "ipam": {"type": ""}`, ""},
	} {
		_, rec := add(t, newHost(), parse(t, c[0]), 1)
		if got := strings.Join(rec.Warnings, "\n"); !strings.Contains(got, c[1]) || len(rec.Warnings) != min(1, len(c[1])) {
			t.Errorf("%s: got %q, want %q", c[0], got, c[1])
		}
	}
}

func TestChoicesReachDelegatesInLowerCase(t *testing.T) {
	for _, c := range [][2]string{
		{`{"type": "macvlan", "MODE": "Bridge", ` + ipam + `}`, `"mode":"bridge"`},
		{`{"type": "ipvlan", "mode": "L3S", ` + ipam + `}`, `"mode":"l3s"`},
		{`{"type": "ptp", "ipMasq": true, "ipMasqBackend": "IPTables", ` + ipam + `}`, `"ipMasqBackend":"iptables"`},
		{`{"type": "bridge", "ipMasq": true, "ipMasqBackend": "IPTables", ` + ipam + `}`, `"ipMasqBackend":"iptables"`},
		{gateway + `, {"type": "portmap", "backend": "NFTables", "conditionsV4": ["ip", "saddr", "192.0.2.1"]}`, `"backend":"nftables"`},
		{gateway + `, {"type": "portmap", "backend": "", "conditionsV4": ["-s", "192.0.2.1"]}`, `{"conditionsV4"`},
		{gateway + `, {"type": "firewall", "backend": "IPTables", "ingressPolicy": "Same-Bridge"}`, `"backend":"iptables","ingressPolicy":"same-bridge"`},
	} {
		steps := plan.New(parse(t, delegates(c[0])), call, newHost()).Steps(nil)
		if got := string(steps[len(steps)-1].Config); !strings.Contains(got, c[1]) {
			t.Errorf("got %s, want %s in it", got, c[1])
		}
	}
}

func TestWhoGetsFixedAddresses(t *testing.T) {
	const static = `"type": "macvlan", "ipam": {"type": "static"}`
	for list, want := range map[string]string{
		delegates(`{"capabilities": {"mac": true}, ` + static + `}`):                               "macvlan@eth0",
		delegates(`{"capabilities": {"ips": false}, ` + static + `}`):                              "",
		delegates(`{"type": "overlay"}`, `{"type": "vendor"}`):                                     "overlay@eth0",
		delegates(`{"type": "vendor"}`, gateway):                                                   "bridge@eth0",
		delegates(`{`+static+`}`, `{"ifName": "net1", "capabilities": {"ips": true}, `+static+`}`): "macvlan@net1",
	} {
		var got []string
		for _, step := range plan.New(parse(t, list, `"runtimeConfig": {"ips": ["10.1.0.9/24"]}`), call, newHost()).Steps(nil) {
			if strings.Contains(string(step.Config), "10.1.0.9") {
				got = append(got, step.Type+"@"+step.IfName)
			}
		}
		same(t, list, strings.Join(got, " "), want)
	}
}

func TestWrittenMappingsMeetTheRuntimes(t *testing.T) {
	const written = `"type": "portmap", "runtimeConfig": {"portMappings": [{"hostPort": 1, "containerPort": 1}, {"hostIP": "127.0.0.1", "hostPort": 2, "containerPort": 2}]}`
	const declaring = `{"capabilities": {"portMappings": true}, ` + written + `}`
	for _, c := range [][3]string{
		{declaring, `"runtimeConfig": {}`, "[127.0.0.1:2/tcp 1/tcp]"},
		{declaring, ports("tcp", 8080), "[8080/tcp]"},
		{"{" + written + "}", ports("tcp", 8080, 1), "[127.0.0.1:2/tcp 8080/tcp 1/tcp]"},
	} {
		_, rec := add(t, newHost(), parse(t, delegates(gateway, c[0]), c[1]), 1)
		same(t, c[0]+c[1], fmt.Sprint(rec.Ports.Mappings), c[2])
	}
}

func TestWhatIsMasqueraded(t *testing.T) {
	const dual = `"subnets": ["10.1.0.0/24", "fd00:1::/64"], `
	for keys, want := range map[string]string{
		dual + `"masquerade": {}`:              "true [] true []",
		dual + `"masquerade": false`:           "false [] false []",
		dual + `"masquerade": {"ipv6": false}`: "true [] false []",
		dual + `"noMasquerade": ["10.2.0.9/16", "10.3.0.0/16", "10.2.0.1", "fd00::/16"]`: "true [10.2.0.0/15] true [fd00::/16]",
		dual + `"noMasquerade": ["0.0.0.0/1", "128.0.0.0/1"]`:                            "false [] true []",
		delegates(`{"type": "ptp", `+ipam+`}`) + `, "masquerade": {"ipv4": true}`:        "true []",
	} {
		_, rec := add(t, newHost(), parse(t, keys), 1)
		var got []string
		for _, s := range rec.Network.Subnets {
			got = append(got, fmt.Sprint(s.Masquerade, s.NoMasquerade))
		}
		same(t, keys, strings.Join(got, " "), want)
	}
}
