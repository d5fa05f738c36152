package portmap_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/pkg/portmap"
)

func mapping(protocol portmap.Protocol, hostIP string, hostPort, containerPort uint16) portmap.Mapping {
	addr, _ := netip.ParseAddr(hostIP)
	return portmap.Mapping{Protocol: protocol, HostIP: addr, HostPort: hostPort, ContainerPort: containerPort}
}

func TestParse(t *testing.T) {
	const web = `"hostPort": 8080, "containerPort": 80`
	for input, want := range map[string]string{
		`null`: "[]",
		`[{"HostPort": 30172, "ContainerPort": 8080, "Protocol": "UDP", "HostIP": ""}]`: "[30172/udp]",
		`[{"hostPort": 65535, "containerPort": 1, "protocol": "Sctp"}]`:                 "[65535/sctp]",
		`[{` + web + `}, {` + web + `, "protocol": "tcp"}]`:                             "[8080/tcp]",
		`[{` + web + `}, {` + web + `, "hostIP": "2001:db8::1"}]`:                       "[[2001:db8::1]:8080/tcp 8080/tcp]",
		`[{` + web + `, "hostIP": "::ffff:192.0.2.1"}]`:                                 "[192.0.2.1:8080/tcp]",
	} {
		if got, err := portmap.Parse([]byte(input)); err != nil || fmt.Sprint(got) != want {
			t.Errorf("%s: got %v, %v; want %s", input, got, err, want)
		}
	}
	many := func(n int) string { return "[" + strings.Repeat("{"+web+"},", n-1) + "{" + web + "}]" }
	if _, err := portmap.Parse([]byte(many(portmap.MaxMappings))); err != nil {
		t.Errorf("at the limit: %v", err)
	}
	for _, c := range [][2]string{
		{`{}`, "portMappings: want a list"},
		{`[{"hostPort": "80"}]`, "portMappings: want a list"},
		{`[null]`, "portMappings[0].hostPort: 0 is not a port"},
		{`[{"hostPort": 65536, "containerPort": 80}]`, "portMappings[0].hostPort: 65536"},
		{`[{` + web + `}, {"hostPort": 1, "containerPort": -1}]`, "portMappings[1].containerPort: -1"},
		{`[{` + web + `, "protocol": "icmp"}]`, `portMappings[0].protocol: "icmp"`},
		{`[{` + web + `, "hostIP": "localhost"}]`, "portMappings[0].hostIP"},
		{`[{` + web + `, "hostIP": "fe80::1%eth0"}]`, "portMappings[0].hostIP"},
		{`[{` + web + `, "hostIP": "224.0.0.1"}]`, "portMappings[0].hostIP"},
		{`[{` + web + `}, {"hostPort": 8080, "containerPort": 81}]`, "portMappings[1].hostPort: 8080/tcp leads to both container port 80 and 81"},
		{many(portmap.MaxMappings + 1), "portMappings: 8193 entries exceed"},
	} {
		if _, err := portmap.Parse([]byte(c[0])); err == nil || !strings.HasPrefix(err.Error(), c[1]) {
			t.Errorf("%.100s: got %v, want %s", c[0], err, c[1])
		}
	}
}

func TestMappingsConflictExactlyWhenAPacketMatchesBoth(t *testing.T) {
	reaches := map[string][]string{
		"":            {"192.0.2.1", "192.0.2.2", "2001:db8::1", "2001:db8::2"},
		"0.0.0.0":     {"192.0.2.1", "192.0.2.2"},
		"::":          {"2001:db8::1", "2001:db8::2"},
		"192.0.2.1":   {"192.0.2.1"},
		"192.0.2.2":   {"192.0.2.2"},
		"2001:db8::1": {"2001:db8::1"},
	}
	for a, fromA := range reaches {
		for b, fromB := range reaches {
			want := slices.ContainsFunc(fromA, func(addr string) bool { return slices.Contains(fromB, addr) })
			m := mapping(portmap.TCP, a, 80, 1)
			if got := m.Conflicts(mapping(portmap.TCP, b, 80, 2)); got != want {
				t.Errorf("%q and %q: got %t", a, b, got)
			}
			if m.Conflicts(mapping(portmap.UDP, b, 80, 1)) || m.Conflicts(mapping(portmap.TCP, b, 81, 1)) {
				t.Errorf("%q and %q conflict across protocols or ports", a, b)
			}
		}
	}
}
