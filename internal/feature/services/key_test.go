package services

import (
	"fmt"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/model/config"
)

func TestKey(t *testing.T) {
	for value, want := range map[string]string{
		`{}`: "[172.26.128.0/18 fd6e:6f6d:6164:5300::/64] service.nomad []",
		`{"ranges": ["fd01::/112"], "domain": "Svc.Example.", "upstreams": ["::1", "127.0.0.1:8600"]}`: "[172.26.128.0/18 fd01::/112] svc.example [[::1]:53 127.0.0.1:8600]",

		`true`:                         "services",
		`{"range": []}`:                "range",
		`{"ranges": ["10.0.0.1/24"]}`:  "services.ranges: 10.0.0.1/24 has host bits set",
		`{"ranges": ["10.0.0.0/32"]}`:  "use /30 or larger",
		`{"ranges": ["fe80::/64"]}`:    "services.ranges: fe80::/64 is reserved",
		`{"domain": "a..b"}`:           `services.domain: "a..b" is not a domain`,
		`{"domain": "a b"}`:            `services.domain: "a b" is not a domain`,
		`{"upstreams": ["localhost"]}`: `services.upstreams: "localhost" is not the address of a resolver`,

		`{"ranges": ["10.0.0.0/24", "10.1.0.0/24"]}`: "services.ranges: has two IPv4 ranges",
	} {
		n, err := config.Schema{Feature{}}.Parse(fmt.Appendf(nil, `{"cniVersion": "1.0.0", "name": "apps", "services": %s}`, value))
		got := fmt.Sprint(err)
		if err == nil {
			s := SettingsOf(n)
			got = fmt.Sprint(s.Ranges, " ", s.Domain, " ", s.Upstreams)
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", value, got, want)
		}
	}
}
