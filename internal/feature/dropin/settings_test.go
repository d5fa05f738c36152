package dropin

import (
	"strings"
	"testing"
	"time"
)

func TestParseSettings(t *testing.T) {
	for _, text := range []string{"", " \n", `{"comment": "ours"}`, `{"backend": "nftables", "portConflict": "refuse",
		"ingress": "published", "allowFrom": ["10.0.0.0/8"], "mtuFrom": "tun0", "lockTimeout": "1s", "timeout": "2s",
		"logFile": "/var/log/cni", "logLevel": "info"}`} {
		if s := parseSettings(nil, []byte(text)); s.err != nil || s.keys == nil {
			t.Errorf("%q: got %+v", text, s)
		}
	}
	for _, text := range []string{`{"timeout": "5s"}`, `{"timeout": "5s", "backend": "none"}`} {
		if s := parseSettings(nil, []byte(text)); s.options.Timeout != 5*time.Second {
			t.Errorf("%q: got a timeout of %s", text, s.options.Timeout)
		}
	}
	for text, want := range map[string]string{
		"\n\n{,}":            "line 3, column 2",
		`{"mtu": 1300}`:      "mtu: cannot be set here; the file takes backend,",
		`{"subnet": "x"}`:    "subnet: cannot be set here",
		`{"hostAccess": {}}`: "hostAccess: cannot be set here",
		`{"name": "x"}`:      "name: cannot be set here",
		`{"mtu_from": "x"}`:  `did you mean "mtuFrom"`,
	} {
		err := parseSettings(nil, []byte(text)).err
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), settingsFile) || strings.Contains(err.Error(), "conflist") {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}
