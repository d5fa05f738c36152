package spec_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/model"
)

var both = []model.Family{model.IPv4, model.IPv6}

func parse(t *testing.T, text string) *spec.Policy {
	t.Helper()
	p, err := spec.Parse(text)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func jobs(names ...string) (all []model.Job) {
	for _, name := range names {
		namespace, id, _ := strings.Cut(name, "/")
		all = append(all, model.Job{Namespace: namespace, ID: id})
	}
	return all
}

func TestSelectorsMatchJobs(t *testing.T) {
	for pattern, c := range map[string]struct{ yes, no string }{
		"db":            {"db db/periodic-17 db/dispatch-17-0a db/dispatch-17-0a/periodic-18 db/dispatch-x/dispatch-17-0a db/dispatch-x/periodic-17-0a", "db2 DB db/other mydb/periodic-17 /periodic-17 db/periodic-x db/periodic- db/dispatch- db/dispatch-17"},
		"db/periodic-*": {"db/periodic-17", "db db/dispatch-17"},
		"*":             {"db *", ""},
		"a*a":           {"aa aba a/a aa/periodic-1", "a ab"},
		"*-b*c*":        {"-bc a-b-c-d", "-cb a-b"},
		"a?[b].":        {"a?[b].", "axb. a?[b]x"},
	} {
		for want, ids := range map[bool]string{true: c.yes, false: c.no} {
			for id := range strings.FieldsSeq(ids) {
				if got := (spec.Selector{Namespace: "*", Job: pattern}).Matches(model.Job{Namespace: "n", ID: id}); got != want {
					t.Errorf("%q against %q: got %t", pattern, id, got)
				}
			}
		}
	}
	if (spec.Selector{Namespace: "n", Job: "db"}).Matches(model.Job{Namespace: "n", ID: "db/periodic-17", Standalone: true}) {
		t.Error("a job that only looks like a launch counts as its parent")
	}
	if (spec.Selector{Namespace: "*"}).Matches(model.Job{}) {
		t.Error("a wildcard selects a container with no identity")
	}
}

const sample = `{"version": 1, "isolateNamespaces": true, "rules": [
	{"name": "db", "select": {"namespace": "prod", "job": "db"}, "egress": [],
	 "ingress": [{"from": [{"namespace": "ops"}, {"cidr": "10.0.0.0/8"}], "ports": ["5432/tcp"]}, {"ports": [9100]}]},
	{"select": {"namespace": "ops"}, "egress": [{"to": [{"namespace": "*"}]}, {"to": [{"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}], "ports": ["443/tcp", "440-444/tcp"]}]}]}`

func TestJudgeByAddress(t *testing.T) {
	realm := spec.Realm{Subnets: []netip.Prefix{netip.MustParsePrefix("10.1.0.0/24")}, Gateways: []netip.Addr{netip.MustParseAddr("10.1.0.1")}}
	at := map[string]netip.Addr{"host": realm.Gateways[0], "lan": netip.MustParseAddr("10.2.0.1"), "far": netip.MustParseAddr("192.0.2.1")}
	for i, name := range []string{"prod/db", "prod/web", "ops/tool", "dev/x", "/"} {
		at[name] = netip.AddrFrom4([4]byte{10, 1, 0, byte(2 + i)})
		realm.Members = append(realm.Members, spec.Member{Job: jobs(name)[0], Addrs: []netip.Addr{at[name]}})
	}
	d := parse(t, sample).In(realm, nil)
	for question, want := range map[string]string{
		"ops/tool prod/db 5432": "",
		"ops/tool prod/db 9100": `ingress: "isolateNamespaces"`, // an entry without "from" names nobody
		"prod/web prod/db 9100": "",
		"prod/web prod/db 5432": `ingress: not listed by rule "db" (line 2)`, // a cidr matches no container
		"/ prod/db 5432":        "ingress: not listed",
		"/ prod/web 80":         "",
		"lan prod/db 5432":      "",
		"far prod/web 80":       "",
		"host prod/db 22":       "",
		"dev/x prod/web 80":     `ingress: "isolateNamespaces"`,
		"prod/db prod/db 80":    "",
		"prod/db dev/x 80":      `egress: not listed by rule "db" (line 2); ingress: "isolateNamespaces"`,
		"ops/tool far 443":      "",
		"ops/tool lan 443":      "egress: not listed by the rule at line 4",
		"ops/tool host 443":     "egress: not listed",
	} {
		var from, to string
		var port uint16
		if _, err := fmt.Sscan(question, &from, &to, &port); err != nil {
			t.Fatal(err)
		}
		verdict := d.Judge(at[from], at[to], spec.PortOf(spec.TCP, port))
		if got := verdict.Denial(sample); verdict.Allowed() != (want == "") || !strings.HasPrefix(got, want) {
			t.Errorf("%s: got %q, want %q", question, got, want)
		}
	}
}

func TestPathsAndGains(t *testing.T) {
	p, running := parse(t, sample), jobs("prod/db", "ops/tool", "ops/tool")
	for got, want := range map[string]string{
		fmt.Sprint(slices.Collect(p.Paths(running, both))): "[{0.0.0.0/0 ::/0 except 10.0.0.0/8 prod/db 9100/tcp, 9100/udp} {10.0.0.0/8 prod/db 5432/tcp, 9100/tcp, 9100/udp} " +
			"{ops/tool 0.0.0.0/0 except 10.0.0.0/8 440-444/tcp} {ops/tool ops/tool any port} {ops/tool prod/db 5432/tcp} {outside ops/tool any port}]",
		fmt.Sprint((&spec.Policy{}).Gains(p, running[1:], both[:1])): "[{ops/tool 0.0.0.0/0 except 10.0.0.0/8 any port but 440-444/tcp} " +
			"{ops/tool 10.0.0.0/8 any port} {ops/tool host any port}]",
	} {
		if got != want {
			t.Errorf("got  %s\nwant %s", got, want)
		}
	}
}
