package clusteripam

import (
	"strings"
	"testing"

	"nomad-bridge-cni/internal/model/cnierr"
)

func parse(t *testing.T, ipam string) *Config {
	t.Helper()
	c, err := ParseConfig([]byte(`{"cniVersion": "1.0.0", "name": "lan", "ipam": {` + ipam + `}}`))
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestDefaults(t *testing.T) {
	c := parse(t, `"subnet": "192.0.2.0/24"`)
	o, err := c.offer()
	if err != nil {
		t.Fatal(err)
	}
	got := strings.Join([]string{c.Nomad.Address, c.Nomad.Namespace, string(c.Journal), o.sets[0][0].Subnet.String(), o.sets[0].String(), o.timeout.String()}, " ")
	if want := "http://127.0.0.1:4646 default /var/lib/cni/networks/lan@cluster 192.0.2.0/24 192.0.2.1-192.0.2.254 5s"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

// Each of these must still parse, or it would fail a DEL.
func TestFaultsNameTheirField(t *testing.T) {
	const ranges = `"ranges": [[{"subnet": "192.0.2.0/24"}]], `
	for ipam, field := range map[string]string{
		`"routes": []`:   "ipam.ranges",
		`"ranges": [[]]`: "ipam.ranges",
		`"ranges": [[{"subnet": "192.0.2.1/24"}]]`:                               "ipam.ranges",
		`"ranges": [[{"subnet": "192.0.2.0/24"}], [{"subnet": "192.0.2.0/25"}]]`: "ipam.ranges",
		`"ranges": "all"`:                                                   "ipam.ranges",
		ranges + `"routes": [null]`:                                         "ipam.routes",
		ranges + `"timeout": 5`:                                             "ipam.timeout",
		ranges + `"tls": true`:                                              "ipam.tls",
		ranges + `"tls": {"caFile": 1}`:                                     "ipam.tls.caFile",
		ranges + `"address": 4646`:                                          "ipam.address",
		ranges + `"dataDir": []`:                                            "ipam.dataDir",
		ranges + `"timeout": "0s"`:                                          "ipam.timeout",
		ranges + `"token": "hunter2"`:                                       "ipam.tokenFile",
		ranges + `"tokenPath": "/x"`:                                        "ipam.tokenPath",
		ranges + `"tls": {"insecure": true}`:                                "ipam.tls.insecure",
		ranges + `"address": "127.0.0.1:4646"`:                              "ipam.address",
		ranges + `"address": "http://a:hunter2@nomad.test"`:                 "ipam.address",
		ranges + `"address": "http://nomad.test/?t=hunter2"`:                "ipam.address",
		ranges + `"address": "http://nomad.test", "tls": {"caFile": "/ca"}`: "https",
	} {
		_, err := parse(t, ipam).offer()
		if cnierr.CodeOf(err) != cnierr.Config || !strings.Contains(err.Error(), field) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want a configuration error about %s, with no secret", ipam, err, field)
		}
	}
}

func TestNetworkNameStaysInDataDir(t *testing.T) {
	if _, err := ParseConfig([]byte(`{"name": "../x"}`)); cnierr.CodeOf(err) != cnierr.Config {
		t.Errorf("got %v", err)
	}
}
