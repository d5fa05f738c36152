package config_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// refusal is a faulty entry, the field that the error starts with, and its advice.
type refusal struct{ members, field, advice string }

func delegates(entries string) string { return `"delegates": [` + entries + `]` }

func bridge(members string) string { return delegates(`{"type": "bridge", ` + members + `}`) }

func hostLocal(members string) string {
	return bridge(`"ipam": {"type": "host-local", ` + members + `}`)
}

func afterBridge(members string) string { return delegates(`{"type": "bridge"}, {` + members + `}`) }

func clusterRange(members string) string { return `"cluster": {"ranges": [{` + members + `}]}` }

func cluster(members string) string {
	return `"cluster": {"ranges": [{"subnet": "10.64.0.0/12", "nodePrefix": 24}], ` + members + `}`
}

func repeat(item string, n int) string { return strings.Repeat(item+",", n-1) + item }

func refusals() []refusal {
	const first, ipam, subnet = "delegates[0].", "delegates[0].ipam.", `"subnet": "10.0.0.0/24"`
	macvlan := func(members string) string { return delegates(`{"type": "macvlan", `+members+`}`) + `, "hostAccess": ` }
	lan := macvlan(`"ipam": {"type": "host-local", ` + subnet + `}`)
	return []refusal{
		{`"name": ""`, "name", "letters, digits"},
		{`"name": "../apps"`, "name", "letters, digits"},
		{`"name": "` + strings.Repeat("n", 201) + `"`, "name", "up to 200"},
		{`"cluster": []`, "cluster", "want an object"},
		{`"cluster": {}`, "cluster.ranges", `"nodePrefix": 24`},
		{clusterRange(`"subnet": "10.64.0.0/12"`), "cluster.ranges[0].nodePrefix", "from 13 to 30"},
		{clusterRange(`"subnet": "10.64.0.0/12", "nodePrefix": 12`), "cluster.ranges[0].nodePrefix", "13 to 30"},
		{clusterRange(`"subnet": "10.64.0.0/12", "nodePrefix": "24"`), "cluster.ranges[0].nodePrefix", "want a"},
		{clusterRange(`"subnet": "10.64.0.0", "nodePrefix": 24`), "cluster.ranges[0].subnet", "/"},
		{clusterRange(`"nodePrefix": 24`), "cluster.ranges[0].subnet", "/"},
		{clusterRange(`"subnet": "224.0.0.0/8", "nodePrefix": 24`), "cluster.ranges[0].subnet", ""},
		{clusterRange(`"subnet": "10.64.0.0/12", "nodePrefix": 24, "prefix": 1`), "cluster.ranges[0].prefix", "nodePrefix"},
		{clusterRange(`"subnet": "10.64.0.0/12", "nodePrefix": 24}, {"subnet": "10.128.0.0/12", "nodePrefix": 24`), "cluster.ranges", "one of each"},
		{cluster(`"tunnel": "vxlan"`), "cluster.tunnel", `"always"`},
		{cluster(`"address": "203.0.113.5/32"`), "cluster.address", "no port or prefix length"},
		{cluster(`"address": "http://127.0.0.1:4646"`), "cluster.address", "cluster.nomad.address"},
		{cluster(`"address": "127.0.0.1"`), "cluster.address", "the other nodes reach"},
		{cluster(`"vni": 16777216`), "cluster.vni", "1 to 16777215"},
		{cluster(`"port": 0`), "cluster.port", "1 to 65535"},
		{cluster(`"interface": "eth 0"`), "cluster.interface", "up to 15"},
		{cluster(`"interfaze": "eth0"`), "cluster.interfaze", `"interface"`},
		{cluster(`"nomad": {"token": "hunter2"}`), "cluster.nomad.token", "tokenFile"},
		{cluster(`"nomad": {"tokenFile": "token"}`), "cluster.nomad.tokenFile", "absolute"},
		{cluster(`"policyVariable": "network/policy"`), "cluster.policyVariable", "policyFile"},
		{cluster(`"policyVariable": "../x"`) + `, "policyFile": "/p.json"`, "cluster.policyVariable", "network/policy"},
		{cluster(`"vni": 1`) + `, "subnets": ["10.64.1.0/24"]`, "subnets", "remove the key"},
		{cluster(`"vni": 1`) + `, "mtuFrom": "wg0"`, "mtuFrom", "cluster.interface"},
		{cluster(`"vni": 1`) + ", " + lan + "null", "cluster", `"delegates"`},
		{cluster(`"vni": 1`) + ", " + bridge(`"isGateway": true, "ipam": {"type": "host-local", `+subnet+`}`), "cluster.ranges", "bridge_network_subnet"},
		{`"cluster": {"ranges": [{"subnet": "10.0.0.0/8", "nodePrefix": 24}, {"subnet": "fd64::/48", "nodePrefix": 64}]}, ` +
			bridge(`"isGateway": true, "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.0.7.0/24"}], [{"subnet": "fd64::/64"}]]}`), "cluster.ranges", "fd64:0:0:7::/64"},
		{`"name": 7`, "name", "want a string"},
		{`"advertise": "eth 0"`, "advertise", "up to 15"},
		{`"mtuFrom": "sixteen-letters0"`, "mtuFrom", "up to 15"},
		{`"bridge": "-j"`, "bridge", "up to 15"},
		{`"backend": "nft"`, "backend", `"nftables"`},
		{`"portConflict": "oldest"`, "portConflict", `"refuse"`},
		{`"ingress": "closed"`, "ingress", `"published"`},
		{`"logLevel": "loud"`, "logLevel", `"debug"`},
		{`"logFile": "cni.log"`, "logFile", "absolute"},
		{`"timeout": 30`, "timeout", `"30s"`},
		{`"lockTimeout": "0s"`, "lockTimeout", "positive"},
		{`"capabilities": ["portMappings"]`, "capabilities", "want an object"},
		{`"masquerade": "ipv4"`, "masquerade", `{"ipv4": true`},
		{`"masquerade": {"v6": false}`, "masquerade.v6", `"ipv6"`},
		{`"masquerade": {"ipv6": "no"}`, "masquerade.ipv6", "true or false"},
		{`"masquerade": true, ` + delegates(`{"type": "macvlan"}`), "masquerade", "bridge and ptp"},
		{`"noMasquerade": "10.0.0.0/8"`, "noMasquerade", "want a list"},
		{`"noMasquerade": ["the LAN"]`, "noMasquerade", "192.0.2.0/24"},
		{`"noMasquerade": [` + repeat(`"10.0.0.1"`, 257) + `]`, "noMasquerade", "fewer"},
		{`"dns": {"nameservers": "192.0.2.53"}`, "dns.nameservers", "want a list"},
		{afterBridge(`"type": "portmap", "runtimeConfig": {"portMappings": [{"containerPort": 80}]}`), "delegates[1].runtimeConfig.portMappings[0].hostPort", "1 to 65535"},
		{bridge(`"runtimeConfig": {"ips": ["db"]}, "ipam": {"type": "host-local", ` + subnet + `}`), first + "runtimeConfig.ips", "172.26.80.5"},
		{`"allowFrom": []`, "allowFrom", "leave the key out"},
		{`"allowFrom": "10.0.0.0/8"`, "allowFrom", "want a list"},
		{`"allowFrom": ["10.0.0.0/33"]`, "allowFrom", "192.0.2.0/24"},
		{`"allowFrom": ["fe80::1%eth0"]`, "allowFrom", "not a CIDR"},
		{`"allowFrom": [` + repeat(`"10.0.0.1"`, config.MaxPrefixes+1) + `]`, "allowFrom", "1 to 256"},

		{`"subnet": "10.0.0.0/24"`, "subnet", `did you mean "subnets"`},
		{`"lock_timeout": "1s"`, "lock_timeout", `did you mean "lockTimeout"`},
		{`"plugins": []`, "plugins", `did you mean "delegates"`},
		{`"delegtes": [], "hostAccess": {}`, "delegtes", `did you mean "delegates"`},
		{`"Bridge": "a", "bridge": "b"`, "bridge", "keep one"},
		{`"ipMasq": true`, "ipMasq", `under "delegates"`},
		{`"ipam": {"type": "dhcp"}`, "ipam", `under "delegates"`},

		{`"subnets": []`, "subnets", "one of each"},
		{`"subnets": ["10.0.0.0"]`, "subnets", "CIDR form"},
		{`"subnets": ["::ffff:10.0.0.0/120"]`, "subnets", "CIDR form"},
		{`"subnets": ["10.0.0.1/24"]`, "subnets", "write 10.0.0.0/24"},
		{`"subnets": ["10.0.0.0/31"]`, "subnets", "/30 or larger"},
		{`"subnets": ["fd00::/127"]`, "subnets", "/126 or larger"},
		{`"subnets": ["127.0.0.0/8"]`, "subnets", "reserved"},
		{`"subnets": ["0.0.0.0/0"]`, "subnets", "reserved"},
		{`"subnets": ["ff02::/64"]`, "subnets", "reserved"},
		{`"subnets": ["10.0.0.0/24", "10.1.0.0/24"]`, "subnets", "at most one"},
		{`"subnets": ["10.0.0.0/24"], ` + bridge(`"mtu": 0`), "subnets", "in the bridge entry"},

		{delegates(""), "delegates", "1 to 64"},
		{delegates(repeat(`{"type": "bridge"}`, config.MaxDelegates+1)), "delegates", "1 to 64"},
		{delegates(`"bridge"`), "delegates", "each item is an object"},
		{delegates(`{"type": "loopback"}`), "delegates", "such as bridge"},
		{delegates(`null`), first + "type", "name a plugin"},
		{delegates(`{"type": "nomad-bridge-cni"}`), first + "type", "its own delegate"},
		{delegates(`{"type": "/bin/sh"}`), first + "type", "CNI_PATH"},
		{delegates(`{"type": "ptp"}`), first + "ipam", "host-local or static"},
		{delegates(`{"type": "macvlan", "mode": "l2"}`), first + "mode", `"vepa"`},
		{delegates(`{"type": "ipvlan", "mode": "bridge"}`), first + "mode", `"l3s"`},
		{delegates(`{"type": "portmap"}, {"type": "bridge"}`), "delegates[0]", "move it after"},
		{delegates(`{"type": "bridge"}, {"type": "portmap"}, {"type": "portmap"}`), "delegates[2]", "keep one"},
		{delegates(`{"type": "macvlan"}`) + `, "ingress": "published"`, "ingress", "isGateway"},
		{bridge(`"ifName": "a/b"`), first + "ifName", "up to 15"},
		{bridge(`"isGateway": "yes"`), first + "isGateway", "true or false"},
		{bridge(`"mtu": 1500.5`), first + "mtu", "whole number"},
		{bridge(`"mtu": 67`), first + "mtu", "68 to 65535"},
		{bridge(`"mtu": 65536`), first + "mtu", "68 to 65535"},
		{bridge(`"mtu": 1279, "ipam": {"type": "host-local", "subnet": "fd00::/64"}`), first + "mtu", "1280 to"},
		{bridge(`"hairpinMode": true, "promiscMode": true`), first + "hairpinMode", "keep one"},
		{bridge(`"vlan": 4095`), first + "vlan", "1 to 4094"},
		{bridge(`"bridge": "twelve-chars", "vlan": 100, "isGateway": true, "ipam": {"type": "dhcp"}`), first + "bridge", "shorten"},
		{afterBridge(`"type": "portmap", "markMasqBit": 32`), "delegates[1].markMasqBit", "0 to 31"},
		{afterBridge(`"type": "firewall", "iptablesAdminChainName": "FORWARD"`), "delegates[1].iptablesAdminChainName", "CNI-ADMIN"},
		{afterBridge(`"type": "firewall", "iptablesAdminChainName": "A -j DROP"`), "delegates[1].iptablesAdminChainName", "CNI-ADMIN"},

		{bridge(`"ipam": {` + subnet + `}`), ipam + "type", "host-local"},
		{bridge(`"ipam": {"type": "nomad-bridge-cni"}`), ipam + "type", "its own delegate"},
		{bridge(`"ipam": {"type": "static", "addresses": [{"address": "10.0.0.5"}]}`), ipam + "addresses[0].address", "prefix length"},
		{hostLocal(`"ranges": []`), ipam + "ranges", "add them"},
		{hostLocal(`"ranges": [{` + subnet + `}]`), ipam + "ranges", "each item is a list"},
		{hostLocal(`"ranges": [[{` + subnet + `}], [{"subnet": "x"}]]`), ipam + "ranges[1][0].subnet", "CIDR form"},
		{hostLocal(`"ranges": [[{` + subnet + `}, {"subnet": "10.0.0.0/16"}]]`), ipam + "ranges", "keep them apart"},
		{hostLocal(`"ranges": [[` + repeat(`{`+subnet+`}`, config.MaxPrefixes+1) + `]]`), ipam + "ranges", "limit of 256"},
		{hostLocal(subnet + `, "rangeStart": "10.0.1.1"`), ipam + "rangeStart", "in 10.0.0.0/24"},
		{hostLocal(subnet + `, "rangeStart": "10.0.0.9", "rangeEnd": "10.0.0.8"`), ipam + "rangeEnd", "swap"},
		{hostLocal(subnet + `, "gateway": "router"`), ipam + "gateway", "in 10.0.0.0/24"},
		{hostLocal(subnet + `, "gateway": "fd00::1"`), ipam + "gateway", "in 10.0.0.0/24"},
		{hostLocal(`"subnet": "fd00::/64", "gateway": "fe80::1%eth0"`), ipam + "gateway", "in fd00::/64"},

		{`"hostAccess": {}`, "hostAccess", "remove the key"},
		{lan + `true`, "hostAccess", "want an object"},
		{lan + `{"addr": "10.0.0.9"}`, "hostAccess.addr", `did you mean "address"`},
		{lan + `{"address": "127.0.0.1"}`, "hostAccess.address", "a free one"},
		{lan + `{"address": "10.0.0.1"}`, "hostAccess.address", "gateway"},
		{macvlan(`"ipam": {"type": "static"}`) + `{}`, "hostAccess", `{"address"`},
		{macvlan(`"mode": "private"`) + `{"address": "10.0.0.9"}`, first + "mode", "change the mode"},
	}
}

func wantRefusal(t *testing.T, err error, code cnierr.Code, start, advice string) {
	t.Helper()
	if err == nil || cnierr.CodeOf(err) != code || !strings.HasPrefix(err.Error(), start) || !strings.Contains(err.Error(), advice) {
		t.Errorf("got code %d, %v\nwant code %d, %s ... %s", cnierr.CodeOf(err), err, code, start, advice)
	}
}

func TestRefusalsNameTheFieldAndTheFix(t *testing.T) {
	for i, c := range refusals() {
		t.Run(fmt.Sprint(i, " ", c.field), func(t *testing.T) {
			_, err := schema.Parse(entry(c.members))
			wantRefusal(t, err, cnierr.Config, c.field+": ", c.advice)
			fault := config.FaultOf(err)
			causeIsAdvice := strings.HasPrefix(fault.Cause, "want ") || strings.HasPrefix(fault.Cause, "give ")
			if fault.Field != c.field || strings.Contains(fault.Cause, "; ") || (fault.Fix == "") != causeIsAdvice {
				t.Errorf("got the parts %+v", *fault)
			}
		})
	}
}

// nested returns a value of exactly that depth, among strings that look like nesting.
func nested(random *rand.Rand, depth int) string {
	scalars := []string{`1`, `"[[{"`, `"]}"`, `"\"["`, `"\\"`, `"\\\"]"`}
	other := scalars[random.IntN(len(scalars))]
	if depth == 0 {
		return other
	}
	if depth > 1 && random.IntN(2) == 0 {
		other = "[" + other + "]"
	}
	shapes := []string{`[%s, %s]`, `[%[2]s, %[1]s]`, `{"{": %s, "]": %s}`}
	return fmt.Sprintf(shapes[random.IntN(len(shapes))], other, nested(random, depth-1))
}

func TestNestingLimit(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, c := range []struct {
		members, field string
		level          int
	}{
		{`"args": %s`, "args", 1},
		{`"runtimeConfig": {"x": %s}`, "runtimeConfig", 2},
		{bridge(`"x": %s`), "delegates[0].x", 3},
	} {
		for range 50 {
			parse(t, fmt.Sprintf(c.members, nested(random, config.MaxDepth-c.level)))
			n, err := schema.Parse(entry(fmt.Sprintf(c.members, nested(random, config.MaxDepth-c.level+1))))
			wantRefusal(t, err, cnierr.Config, c.field+": exceeds the limit of 100 levels", "flatten")
			if n != nil {
				t.Fatal("a DEL would be given the configuration to record")
			}
		}
	}
}

func TestRefusalsOfWholeDocuments(t *testing.T) {
	for _, c := range []struct {
		input         string
		code          cnierr.Code
		start, advice string
	}{
		{"", cnierr.Decode, "malformed JSON at line 1, column 1", "correct"},
		{"{\n  \"é\": 1,\n  \"ü\": ]\n}", cnierr.Decode, "malformed JSON at line 3, column 8", "correct"},
		{"[]", cnierr.Decode, "the configuration must be a JSON object", "braces"},
		{"null", cnierr.Decode, "the configuration must be a JSON object", "braces"},
		{strings.Repeat("[", 100000), cnierr.Decode, "malformed JSON", "depth"},
		{strings.Repeat(" ", config.MaxInput) + "{}", cnierr.Config, "the configuration exceeds", "4 MiB"},
		{`{"name": "apps"}`, cnierr.Version, "cniVersion: ", "1.1.0"},
		{`{"name": "apps", "cniVersion": "0.2.0"}`, cnierr.Version, "cniVersion: ", "0.3.0"},
	} {
		_, err := schema.Parse([]byte(c.input))
		wantRefusal(t, err, c.code, c.start, c.advice)
	}
}
