package result_test

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/pkg/result"
)

const sandbox = "/run/netns/c1"

// parse reads "br0 *eth0 | 10.0.0.2/24@1": interfaces, starred if in the sandbox,
// then addresses with their interface index. "-" is no result.
func parse(t *testing.T, text string) *current.Result {
	t.Helper()
	if text == "-" {
		return nil
	}
	r := &current.Result{CNIVersion: current.ImplementedSpecVersion}
	interfaces, ips, _ := strings.Cut(text, "|")
	for word := range strings.FieldsSeq(interfaces) {
		name, inside := strings.CutPrefix(word, "*")
		r.Interfaces = append(r.Interfaces, &current.Interface{Name: name, Sandbox: map[bool]string{true: sandbox}[inside]})
	}
	for word := range strings.FieldsSeq(ips) {
		cidr, index, _ := strings.Cut(word, "@")
		addr, subnet, err := net.ParseCIDR(cidr)
		if err != nil {
			t.Fatal(err)
		}
		ip := &current.IPConfig{Address: net.IPNet{IP: addr, Mask: subnet.Mask}}
		if n, err := strconv.Atoi(index); err == nil {
			ip.Interface = &n
		}
		r.IPs = append(r.IPs, ip)
	}
	return r
}

func format(r *current.Result) string {
	var words []string
	for _, i := range r.Interfaces {
		words = append(words, map[bool]string{true: "*"}[i.Sandbox != ""]+i.Name)
	}
	words = append(words, "|")
	for _, ip := range r.IPs {
		words = append(words, fmt.Sprintf("%s@%d", &ip.Address, *ip.Interface))
	}
	return strings.Join(words, " ")
}

func encode(t *testing.T, r *current.Result) string {
	t.Helper()
	data, err := json.Marshal(r)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func decode(t *testing.T, text string) *current.Result {
	t.Helper()
	r, err := result.Decode([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestMerge(t *testing.T) {
	const bridged = "br0 *eth0 | 10.0.0.2/24@1"
	for _, c := range []struct{ name, prev, next, want string }{
		{"nothing", "-", "-", "|"},
		{"first plugin", "-", bridged, bridged},
		{"silent plugin", bridged, "|", bridged},
		{"plugin drops the addresses", bridged, "br0 *eth0 |", bridged},
		{"fresh plugin is added", "*eth1 | 10.1.0.2/24@0", bridged, "*eth1 br0 *eth0 | 10.1.0.2/24@0 10.0.0.2/24@2"},
		{"carrying plugin has the last word", bridged, "br0 *eth0 ifb0 | 10.0.0.9/24@1", "br0 *eth0 ifb0 | 10.0.0.9/24@1"},
		{"no index", "-", "br0 | 10.0.0.2/24", bridged},
		{"index too large", "-", "br0 *eth0 | 10.0.0.2/24@2", bridged},
		{"negative index", "-", "br0 *eth0 | 10.0.0.2/24@-1", bridged},
		{"sandbox omitted", "-", "eth0 | 10.0.0.2/24@0", "eth0 *eth0 | 10.0.0.2/24@1"},
		{"repeated address", bridged, "| 10.0.0.2/24", bridged},
	} {
		if got := format(result.Merge(parse(t, c.prev), parse(t, c.next), "eth0", sandbox)); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

func TestRoutesAndDNSAreKept(t *testing.T) {
	prev := decode(t, `{"routes": [{"dst": "0.0.0.0/0"}], "dns": {"nameservers": ["10.0.0.1"], "domain": "a", "options": ["ndots:2"]}}`)
	next := decode(t, `{"routes": [{"dst": "0.0.0.0/0"}, {"dst": "0.0.0.0/0", "gw": "10.1.0.1"}],
		"dns": {"nameservers": ["10.1.0.1", "10.0.0.1"], "domain": "b", "search": ["b"]}}`)
	want := decode(t, `{"routes": [{"dst": "0.0.0.0/0"}, {"dst": "0.0.0.0/0", "gw": "10.1.0.1"}],
		"dns": {"nameservers": ["10.0.0.1", "10.1.0.1"], "domain": "a", "search": ["b"], "options": ["ndots:2"]}}`)
	if got := encode(t, result.Advertise(result.Merge(prev, next, "eth0", sandbox), "eth0")); got != encode(t, want) {
		t.Errorf("got %s", got)
	}
}

func TestAdvertise(t *testing.T) {
	for _, c := range []struct{ name, in, ifName, want string }{
		{"loopback goes", "*lo *eth0 | 127.0.0.1/8@0 ::1/128@0 10.0.0.2/24@1", "eth0", "*eth0 | 10.0.0.2/24@0"},
		{"IPv4 first", "*eth0 | fd00::2/64@0 10.0.0.2/24@0", "eth0", "*eth0 | 10.0.0.2/24@0 fd00::2/64@0"},
		{"later name keeps its address", "*eth1 *eth0 | 10.1.0.2/24@0 fd00::2/64@1", "eth0", "*eth1 *eth0 | fd00::2/64@1 10.1.0.2/24@0"},
		{"earlier name loses it", "*eth0 *eth1 | 10.0.0.2/24@0 10.1.0.2/24@1", "eth1", "*eth0 *eth1 | 10.1.0.2/24@1"},
		{"host namesake goes", "eth0 br0 *eth0 | 10.0.0.2/24@2", "eth0", "br0 *eth0 | 10.0.0.2/24@1"},
	} {
		if got := format(result.Advertise(parse(t, c.in), c.ifName)); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

// nomadPicks follows go-cni, which files addresses under their interface's name,
// and Nomad, which takes the first sandbox interface by name that has one.
func nomadPicks(r *current.Result) string {
	var names []string
	first := map[string]string{}
	for _, ip := range r.IPs {
		if owner := r.Interfaces[*ip.Interface]; first[owner.Name] == "" {
			first[owner.Name] = ip.Address.String()
			if owner.Sandbox != "" {
				names = append(names, owner.Name)
			}
		}
	}
	return first[slices.Min(names)]
}

func TestEveryRuntimePicksTheChosenAddress(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(options ...string) string { return options[random.IntN(len(options))] }
	checked := 0
	for range 2000 {
		var merged *current.Result
		for step := range 1 + random.IntN(3) {
			var interfaces, ips string
			for range random.IntN(4) {
				interfaces += pick("*lo ", "*eth0 ", "*eth1 ", "*net1 ", "eth0 ", "eth1 ", "br0 ")
			}
			for i := range random.IntN(4) {
				ips += fmt.Sprintf(pick("10.0.%d.%d/16", "fd00::%d:%d/64", "127.0.%d.%d/8"), step, i+1) + pick(" ", "@-1 ", "@0 ", "@1 ", "@2 ")
			}
			prev, next := merged, parse(t, interfaces+"|"+ips)
			before := encode(t, prev) + encode(t, next)
			merged = result.Merge(prev, next, pick("eth0", "eth1"), sandbox)
			if encode(t, prev)+encode(t, next) != before {
				t.Fatalf("Merge changed its arguments: %s", before)
			}
		}
		ifName, before := pick("eth0", "eth1", "net1"), format(merged)
		want, out := result.Addresses(merged, ifName), result.Advertise(merged, ifName)
		if format(merged) != before {
			t.Fatalf("Advertise changed its argument: %s", before)
		}
		if len(want) == 0 {
			continue
		}
		checked++
		if want[0].Addr().IsLoopback() || out.IPs[0].Address.String() != want[0].String() || nomadPicks(out) != want[0].String() {
			t.Fatalf("%s for %s gave %s; want %s picked", before, ifName, format(out), want[0])
		}
	}
	if checked < 500 {
		t.Errorf("only %d results had an address to check", checked)
	}
}

func TestEveryVersionRoundTrips(t *testing.T) {
	r := parse(t, "br0 *eth0 | 10.0.0.2/24@1 fd00::2/64@1")
	before := encode(t, r)
	for _, version := range []string{"0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"} {
		data, err := result.Encode(r, version)
		text := string(data)
		if err != nil || !strings.Contains(text, `"cniVersion":"`+version+`"`) || strings.Contains(text, `"version":"6"`) != (version < "1") {
			t.Errorf("%s: got %s, %v", version, text, err)
		}
		if encode(t, decode(t, text)) != before || encode(t, r) != before {
			t.Errorf("%s: %s became %s", version, before, text)
		}
	}
	if _, err := result.Encode(r, "9.0.0"); err == nil {
		t.Error("an unknown version was encoded")
	}
}

func TestDecodeOfSloppyResults(t *testing.T) {
	for _, text := range []string{"", "[]", `{"interfaces": [null]}`, `{"ips": [{"address": "10.0.0.2"}]}`} {
		if _, err := result.Decode([]byte(text)); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
	// What Decode accepts becomes the next plugin's prevResult, so it must decode again.
	for _, text := range []string{`null`, `{"ips": [null], "routes": [null]}`, `{"ips": [{}]}`, `{"routes": [{"gw": "10.0.0.1"}]}`} {
		r, err := result.Decode([]byte(text))
		if err != nil {
			t.Fatalf("%s: %v", text, err)
		}
		data, err := result.Encode(r, "0.4.0")
		if _, again := result.Decode(data); err != nil || again != nil {
			t.Errorf("%s became %s: %v, %v", text, data, err, again)
		}
	}
}
