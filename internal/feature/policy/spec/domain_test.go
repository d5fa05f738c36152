package spec_test

import (
	"net/netip"
	"testing"
	"time"

	"nomad-bridge-cni/internal/feature/policy/spec"
)

func TestWhichNamesMayBeLookedUp(t *testing.T) {
	p := parse(t, withRules(
		`{"select": {"namespace": "a"}, "egress": [{"to": [{"domain": "*.Example.COM."}, {"domain": "_sip.example.org"}]},
			{"to": [{"domain": "example.net"}], "ports": []}, {"to": [{"cidr": "0.0.0.0/0"}]}, {"to": [{"host": true}], "ports": ["80"]}]}`,
		`{"select": {"namespace": "b"}, "egress": [{"to": [{"host": true}], "ports": ["53"]}]}`))
	party := func(job string) spec.Party { return p.Party(spec.Endpoint{Kind: spec.Container, Job: jobs(job)[0]}) }
	for name, want := range map[string]bool{
		"www.example.com": true, "a.b.example.com": true, "_sip.example.org": true,
		"example.com": false, "badexample.com": false, "www.example.com.corp.test": false, `evil\.example.com`: false,
		"x._sip.example.org": false, "example.net": false, "": false,
	} {
		if got := party("a/x").MayLookUp(name); got != want {
			t.Errorf("%q: got %t", name, got)
		}
		if !party("b/x").MayLookUp(name) || !party("c/x").MayLookUp(name) {
			t.Errorf("%q is refused to a job that may use any resolver on its host", name)
		}
	}
}

func TestALookupOpensOnlyAMachineOutside(t *testing.T) {
	addr := netip.MustParseAddr
	lookup := func(name, to string, left time.Duration) spec.Lookup {
		return spec.Lookup{Name: name, Addr: addr(to), Left: left}
	}
	realm := spec.Realm{
		Subnets: []netip.Prefix{netip.MustParsePrefix("10.1.0.0/24")}, Gateways: []netip.Addr{addr("10.1.0.1")},
		Resolvers: []netip.Addr{addr("10.1.0.1")}, NotByName: spec.NeverByName(),
		Members: []spec.Member{{Job: jobs("a/x")[0], Addrs: []netip.Addr{addr("10.1.0.3")}}, {
			Job: jobs("a/x")[0], Addrs: []netip.Addr{addr("10.1.0.2")}, Lookups: []spec.Lookup{
				lookup("example.com", "192.0.2.7", time.Hour), lookup("example.com", "192.0.2.8", 0), lookup("example.org", "192.0.2.9", time.Hour),
				lookup("example.com", "10.1.0.3", time.Hour), lookup("example.com", "192.0.2.1", time.Hour), lookup("example.com", "169.254.7.7", time.Hour),
			},
		}},
	}
	e := parse(t, withEgress(`{"to": [{"domain": "example.com"}], "ports": ["443"]}`)).In(realm, []netip.Addr{addr("192.0.2.1")})
	for _, c := range []struct {
		from, to    string
		port        uint16
		opens, goes bool
	}{
		{"10.1.0.2", "192.0.2.7", 443, true, true},
		{"10.1.0.2", "192.0.2.8", 443, false, true},
		{"10.1.0.2", "10.1.0.1", 53, true, true},
		{"10.1.0.2", "192.0.2.7", 80, false, false},
		{"10.1.0.3", "192.0.2.7", 443, false, false},
		{"10.1.0.2", "192.0.2.9", 443, false, false},
		{"10.1.0.2", "10.1.0.3", 443, false, false},
		{"10.1.0.2", "192.0.2.1", 443, false, false},
		{"10.1.0.2", "192.0.2.1", 53, false, false},
		{"10.1.0.2", "169.254.7.7", 443, false, false},
	} {
		port := spec.PortOf(spec.TCP, c.port)
		opens := e.JudgeNew(e.AttemptBetween(addr(c.from), addr(c.to), port)).Allowed()
		goes := e.Judge(addr(c.from), addr(c.to), port).Allowed()
		if opens != c.opens || goes != c.goes {
			t.Errorf("%+v: a new connection is allowed: %t, an open one: %t", c, opens, goes)
		}
	}
}
