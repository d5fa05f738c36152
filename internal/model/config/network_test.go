package config_test

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	clusterfeature "nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/feature/policy"

	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

// entry returns our plugin entry with further members, as a runtime passes it.
func entry(members string) []byte {
	return []byte(strings.TrimSuffix(`{"cniVersion": "1.0.0", "name": "apps", "type": "nomad-bridge-cni", `+members, ", ") + "}")
}

func parse(t *testing.T, members string) *config.Network {
	t.Helper()
	n, err := schema.Parse(entry(members))
	if err != nil {
		t.Fatalf("%s: %v", members, err)
	}
	return n
}

// wantPrinted compares values with how they print, separated by spaces.
func wantPrinted(t *testing.T, want string, values ...any) {
	t.Helper()
	if got := strings.TrimSuffix(fmt.Sprintln(values...), "\n"); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestSmallestNetwork(t *testing.T) {
	n := parse(t, "")
	var types []string
	for _, d := range n.Delegates {
		types = append(types, d.Type)
	}
	wantPrinted(t, "[loopback bridge firewall portmap]", types)
	wantPrinted(t, "30s 1m0s WARN true []", n.LockTimeout, n.Timeout, n.LogLevel, n.PortConflict == config.SpareHost, n.Warnings)
	link := n.Find("bridge").Link
	wantPrinted(t, "nomad-cni0 true true true", link.Bridge, link.Gateway, link.Masquerade, link.Hairpin)
	wantPrinted(t, "/var/lib/cni/networks/apps [{172.26.80.0/20 172.26.80.1 172.26.95.254 172.26.80.1}]", link.IPAM.LeaseDir, link.IPAM.Ranges)
	wantPrinted(t, "hairpin 13 CNI-ADMIN", n.Find("portmap").Portmap.SNAT, n.Find("portmap").Portmap.MarkBit, n.Find("firewall").Firewall.AdminChain)
}

func TestKeysAndChoicesInAnyLetterCase(t *testing.T) {
	n := parse(t, `"BACKEND": "NFTables", "portconflict": "Refuse", "Ingress": "PUBLISHED", "LockTimeout": "1.5s", "loglevel": "Debug",
		"AllowFrom": ["192.0.2.7/24", " 2001:db8::1", "::ffff:198.51.100.1"], "Bridge": "br7", "mtuFrom": null`)
	wantPrinted(t, "nftables refuse published 1.5s DEBUG br7 []", n.Backend, n.PortConflict, n.Ingress, n.LockTimeout, n.LogLevel, n.Find("bridge").Link.Bridge, n.Warnings)
	wantPrinted(t, "[192.0.2.0/24 2001:db8::1/128 198.51.100.1/32]", n.AllowFrom)
}

func TestKeysThatRuntimesAdd(t *testing.T) {
	n := parse(t, `"cniVersions": ["1.0.0"], "ipam": {}, "dns": {}, "args": 7, "prevResult": {}, "example.com/x": 1, "kubeconfig": "a"`)
	wantPrinted(t, `[the key "kubeconfig" is not one of ours and is ignored]`, n.Warnings)
}

func TestGCListTellsEmptyFromAbsent(t *testing.T) {
	wantPrinted(t, "true false [{c1 eth0}]", parse(t, "").Valid == nil, parse(t, `"cni.dev/valid-attachments": []`).Valid == nil,
		parse(t, `"cni.dev/attachments": [{"containerID": "c1", "ifname": "eth0"}]`).Valid)
}

func TestDelCanGoOnWithAFaultyConfiguration(t *testing.T) {
	if n, err := schema.Parse(entry(`"timout": "5s"`)); n == nil || cnierr.CodeOf(err) != cnierr.Config {
		t.Errorf("a mistyped key alone: got %v, %v; want both", n, err)
	}
	want := config.Options{LockTimeout: 30 * time.Second, Timeout: 5 * time.Second, LogLevel: slog.LevelWarn}
	if got := config.OptionsOf(entry(`"timeout": "5s", "lockTimeout": 3, "logFile": "log", "subnets": 1`)); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	if got := config.OptionsOf([]byte("{")); got != config.DefaultOptions {
		t.Errorf("malformed JSON: got %+v", got)
	}
}

func TestWhatOnlyStockPluginsCanHonour(t *testing.T) {
	for text, want := range map[string]bool{
		`"type": "portmap", "conditionsV4": []`:                              false,
		`"type": "portmap", "conditionsV6": ["!", "-d", "fc00::/7"]`:         true,
		`"type": "portmap", "externalSetMarkChain": "KUBE-MARK-MASQ"`:        true,
		`"type": "firewall", "backend": "iptables", "ingressPolicy": "open"`: false,
		`"type": "firewall", "backend": "firewalld"`:                         true,
		`"type": "firewall", "ingressPolicy": "same-bridge"`:                 true,
	} {
		d := parse(t, `"delegates": [{"type": "bridge"}, {`+text+`}]`).Delegates[1]
		if got := (d.Portmap != nil && d.Portmap.Opaque) || (d.Firewall != nil && d.Firewall.Opaque); got != want {
			t.Errorf("%s: opaque is %t", text, got)
		}
	}
}

func TestKeysOfUnknownPluginsAreTheirOwnBusiness(t *testing.T) {
	link := parse(t, `"delegates": [{"type": "other", "mtu": "auto", "ipam": {"type": "other-ipam", "ranges": "all"}}]`).Delegates[0].Link
	wantPrinted(t, "other-ipam [] 0", link.IPAM.Type, link.IPAM.Ranges, link.MTU)
}

func TestRangeSize(t *testing.T) {
	for members, want := range map[string]string{
		`"subnet": "10.0.0.0/30"`: "1",
		`"subnet": "10.0.0.0/24"`: "253",
		`"subnet": "fd00::/64"`:   "18446744073709551614",
		`"subnet": "10.0.0.0/24", "rangeStart": "10.0.0.10", "rangeEnd": "10.0.0.19"`: "10",
	} {
		wantPrinted(t, want, parse(t, hostLocal(members)).Delegates[0].Link.IPAM.Ranges[0].Size())
	}
}

func FuzzParse(f *testing.F) {
	for _, c := range refusals() {
		if len(c.members) < 1000 {
			f.Add(entry(c.members), "IP=10.0.0.5")
		}
	}
	examples, _ := filepath.Glob("../../../conflist/*.conflist")
	for _, path := range examples {
		data, _ := os.ReadFile(path)
		_, members, found := strings.Cut(string(data), `"type": "nomad-bridge-cni",`)
		if end := strings.LastIndex(members, "]"); found && end > 0 {
			members = strings.TrimSuffix(strings.TrimSpace(members[:end]), "}")
			f.Add(entry(members+`, "runtimeConfig": {"portMappings": [{"hostPort": 1, "containerPort": 2}]}`), "a=b=c")
		}
	}
	f.Fuzz(func(t *testing.T, data []byte, args string) {
		if o := config.OptionsOf(data); o.Timeout <= 0 || o.LockTimeout <= 0 {
			t.Errorf("unbounded options: %+v", o)
		}
		n, err := schema.Parse(data)
		if n != nil {
			checkUsable(t, n)
			_, err = n.Request(config.Args(args))
		} else if err == nil {
			t.Fatal("neither a network nor an error")
		}
		if code := cnierr.CodeOf(err); err != nil && code != cnierr.Config && code != cnierr.Decode && code != cnierr.Version {
			t.Errorf("code %d: %v", code, err)
		}
	})
}

// checkUsable holds a network to what the code that writes paths and rules assumes.
func checkUsable(t *testing.T, n *config.Network) {
	t.Helper()
	words := []string{n.Name, n.Advertise, n.MTUFrom}
	for _, d := range n.Delegates {
		words = append(words, d.IfName)
		if d.Firewall != nil {
			words = append(words, d.Firewall.AdminChain)
		}
		if d.Link == nil {
			continue
		}
		words = append(words, d.Link.Bridge)
		for _, r := range d.Link.IPAM.Ranges {
			if !r.Subnet.Contains(r.First) || !r.Subnet.Contains(r.Last) || r.Size().Sign() < 0 ||
				r.Gateway.BitLen() != r.First.BitLen() || r.Gateway.Zone() != "" {
				t.Errorf("accepted the range %v", r)
			}
		}
	}
	for _, word := range words {
		if strings.ContainsAny(word, "/ \t\r\n\x00\"'\\") || strings.IndexAny(word, "-.") == 0 {
			t.Errorf("accepted the name %q", word)
		}
	}
}

// schema has the keys that the plugin has.
var schema = config.Schema{policy.Feature{}, clusterfeature.Feature{}}
