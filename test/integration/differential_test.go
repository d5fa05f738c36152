package integration

import (
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"nomad-bridge-cni/test/lab"
)

var (
	differentialSeeds = flag.Uint64("configurations", 6, "generated configurations for each backend in TestBuiltinEqualsStock")
	// refusedSeeds are configurations whose ADDs fail halfway, on an operator's bridge.
	refusedSeeds = map[lab.Firewall][]uint64{lab.NFTables: {45}, lab.IPTablesNFT: {90}}
)

// generated is a bridge network, and what the runtime asks for its second container.
type generated struct {
	version, entries string
	// prepare is a script that makes the bridge the operator's, or "".
	prepare      string
	args         [][2]string
	capabilities map[string]string
}

const generatedResolvConf = "/run/lab/resolv.conf"

// generate draws a configuration of the keys that the builtin driver implements. Some
// are ones that the stock plugins refuse.
func generate(seed uint64) generated {
	dice := rand.New(rand.NewPCG(seed, 13))
	pick := func(options ...string) string { return options[dice.IntN(len(options))] }
	members := func(all ...string) string {
		return strings.Join(strings.FieldsFunc(strings.Join(all, "\x00"), func(r rune) bool { return r == 0 }), ", ")
	}
	g := generated{version: pick("0.3.1", "0.4.0", "1.0.0", "1.1.0"), capabilities: map[string]string{}}

	v4 := pick(`[{"subnet": "10.1.0.0/24"}]`, `[{"subnet": "10.1.0.0/29", "gateway": "10.1.0.3"}]`,
		`[{"subnet": "10.1.0.0/24", "rangeStart": "10.1.0.4", "rangeEnd": "10.1.0.6", "gateway": "10.1.0.254"}]`,
		`[{"subnet": "10.1.0.0/24", "rangeStart": "10.1.0.9", "rangeEnd": "10.1.0.9"}, {"subnet": "10.1.0.0/24", "rangeEnd": "10.1.0.5"}]`,
		`[{"subnet": "10.1.0.0/29", "rangeStart": "10.1.0.5"}, {"subnet": "10.1.1.0/30"}]`)
	v6 := pick(`[{"subnet": "fd00:1::/64"}]`, `[{"subnet": "fd00:1::/125", "gateway": "fd00:1::7", "rangeStart": "fd00:1::4"}]`,
		`[{"subnet": "fd00:1::/64", "rangeEnd": "fd00:1::5"}], [{"subnet": "fd00:2::/64"}]`)
	ranges := pick(`"subnet": "10.1.0.0/24", "rangeStart": "10.1.0.3"`, `"ranges": [`+v4+`]`, `"ranges": [`+v4+`]`, `"ranges": [`+v6+`]`,
		`"ranges": [`+v4+`, `+v6+`]`, `"ranges": [`+v6+`, `+v4+`]`, `"subnet": "10.1.0.0/28", "ranges": [`+v6+`]`)
	var routes, fixed []string
	if strings.Contains(ranges, "10.1.") {
		fixed, routes = append(fixed, "10.1.0.5"), append(routes, pick("", `{"dst": "0.0.0.0/0"}`, `{"dst": "0.0.0.0/0", "gw": "10.1.0.6"}`),
			pick("", `{"dst": "10.9.0.0/16", "priority": 7, "mtu": 1300, "advmss": 1200}`, `{"dst": "10.9.0.0/16", "table": 90}`,
				`{"dst": "10.9.0.0/16", "gw": "10.1.0.2", "scope": 0}, {"dst": "10.9.0.0/16", "gw": "10.1.0.6"}`))
	}
	if strings.Contains(ranges, "fd00:") {
		fixed, routes = append(fixed, "fd00:1::5"), append(routes, pick("", `{"dst": "::/0"}`, `{"dst": "fd00:9::/48", "gw": "fd00:1::6", "priority": 9}`))
	} else {
		routes = append(routes, pick("", "", `{"dst": "fd00:9::/48"}`))
	}
	ipam := members(`"type": "host-local"`, ranges, `"routes": [`+members(routes...)+`]`,
		pick("", `"dataDir": "/run/cni"`), pick("", `"resolvConf": "`+generatedResolvConf+`"`))
	link := members(`"type": "bridge", "bridge": "br0", "capabilities": {"ips": true, "mac": true}`, `"ipam": {`+ipam+`}`,
		pick(`"isGateway": true`, `"isGateway": true, "ipMasq": true`, `"isDefaultGateway": true`, `"isGateway": true, "forceAddress": true`, ""),
		pick("", `"hairpinMode": false`, `"promiscMode": true`), pick("", "", `"portIsolation": true`), pick("", `"mtu": 1400`, `"vlan": 0`),
		pick("", `"dns": {}`, `"dns": {"nameservers": ["192.0.2.53"], "search": ["a.test", "b.test"], "domain": "c.test", "options": ["ndots:2"]}`))
	g.entries = delegates(`{`+link+`}`, `{`+members(`"type": "portmap"`, pick("", `"snat": false`, `"masqAll": true`, `"markMasqBit": 9`))+`}`)
	g.prepare = pick("", "", "ip link add br0 type bridge", "ip link add br0 type bridge; ip addr add 10.1.0.100/24 dev br0")

	switch addr := pick(fixed...); dice.IntN(3) {
	case 0:
		g.args = append(g.args, [2]string{"IP", addr})
	case 1:
		g.capabilities["ips"] = `["` + strings.Join(fixed, `", "`) + `"]`
	}
	if dice.IntN(2) == 0 {
		g.args = append(g.args, [2]string{"MAC", "02:00:00:00:00:0a"})
	}
	if dice.IntN(2) == 0 {
		g.capabilities["mac"] = `"02:00:00:00:00:0b"`
	}
	return g
}

// arbitrary matches what either driver leaves to chance or to the kernel's own time.
var arbitrary = regexp.MustCompile(`veth[0-9a-f]{8}|@if\d+|(?m:^.*(fe80::|ff00::).*\n)|(?m:^\d+:)|link-netnsid \d+| tentative| \w+_timer +[\d.]+|` +
	`\b[0-9a-f]{4}\.[0-9a-f:]+|\b[0-9a-f]{2}(:[0-9a-f]{2}){5}\b`)

// play attaches and detaches a few containers, and returns all that can be seen of it.
func (g generated) play(h *lab.Host, containers []*lab.Container, builtin bool) (seen []string) {
	path := h.Path
	defer func() { h.Path = path }()
	if builtin {
		h.Path = []string{lab.BinDir()}
	}
	h.Sh(g.prepare)
	n := h.Network("apps", g.entries, fmt.Sprintf(`"builtin": %t`, builtin))
	note := func(what, text string) {
		text = arbitrary.ReplaceAllStringFunc(text, func(match string) string {
			if strings.HasPrefix(match, "02:00:00:00:00:0") {
				return match // a MAC that was asked for
			}
			return ""
		})
		for line := range strings.Lines(text) {
			seen = append(seen, what+": "+strings.TrimSpace(line))
		}
	}
	const leaseFiles = `find /var/lib/cni/networks /run/cni -mindepth 1 ! -name lock -printf '%p %m ' -type f -exec sed -z 's/\r\n/ CRLF /' {} \; -printf '\n' 2>/dev/null | sort`
	containers[1].Args, containers[1].Capabilities = g.args, g.capabilities
	for i, c := range containers {
		if i == 2 { // the round robin must pass the address that this frees
			n.Call("DEL", containers[0]).Must()
		}
		out, err := n.Call("ADD", c).Set("cniVersion", `"`+g.version+`"`).Run()
		if note(c.ID, fmt.Sprint("attached: ", err == nil)); err == nil {
			var res struct{ Interfaces []struct{ Name, Mac string } }
			h.Must(json.Unmarshal(out, &res))
			for at, iface := range res.Interfaces {
				contains(h, []*lab.Netns{h.Netns, h.Netns, c.Netns}[at].Sh("ip link show "+iface.Name), iface.Mac)
			}
			note(c.ID+"'s result", string(out))
			note(c.ID+"'s port", h.Sh(fmt.Sprintf("ip -d link show %s | sed 's/port_[a-z]* [0-9a-fx]*//g; s/designated_port [0-9]*//'; cd /proc/sys/net/ipv6/conf/%[1]s; grep . accept_ra", res.Interfaces[1].Name)))
		}
		note(c.ID, c.Sh(`ip -d link; ip -o addr; ip route show table all; cd /proc/sys/net; grep -r . ipv?/conf 2>/dev/null | sort`))
	}
	note("host", h.Sh(leaseFiles+`; ip -d link show br0 | head -2; ip -o addr show br0 | cut -d' ' -f2-; grep . /proc/sys/net/ipv6/conf/br0/accept_ra`))
	note("host", h.Sh("iptables -t nat -S | grep -e -DN- || :; ip6tables -t nat -S | grep -e -DN- || :"))
	for _, c := range containers {
		n.Call("DEL", c).Must()
		bare(h, c)
	}
	note("after DEL", h.Sh(leaseFiles))
	h.Sh("ip link del br0; rm -rf /var/lib/cni/networks /run/cni; " + lab.Binary() + " repair")
	return seen
}

// TestBuiltinEqualsStock runs each configuration under both drivers. The builtin one
// has no stock plugin to fall back on.
func TestBuiltinEqualsStock(t *testing.T) {
	lab.Both(t, func(h *lab.Host) {
		h.Write(generatedResolvConf, "# x\nnameserver 192.0.2.1 ; y\n; nameserver 192.0.2.9\n nameserver\t192.0.2.2\r\nsearch a b\nsearch c\ndomain d\ndomain\noptions e f", 0o644)
		attached := 0
		seeds := refusedSeeds[h.Firewall]
		for i := range *differentialSeeds {
			seeds = append(seeds, 2*i+map[lab.Firewall]uint64{lab.NFTables: 1}[h.Firewall])
		}
		for _, seed := range seeds {
			g := generate(seed)
			var seen [2]lab.Snapshot
			for driver := range seen {
				containers := []*lab.Container{h.Container("a", 8000), h.Container("b", 8001), h.Container("c")}
				seen[driver] = g.play(h, containers, driver == 1)
				for _, c := range containers {
					c.StopServing()
					c.Unmount()
				}
			}
			if err := seen[0].Diff(seen[1]); err != nil {
				h.T.Errorf("seed %d: %+v\nstock (-1) and builtin (+1) differ: %v", seed, g, err)
			}
			attached += strings.Count(strings.Join(seen[1], "\n"), "attached: true")
		}
		if total := 3 * int(*differentialSeeds); attached < total/2 {
			h.T.Errorf("only %d of %d ADDs succeeded, so little was compared", attached, total)
		}
	})
}
