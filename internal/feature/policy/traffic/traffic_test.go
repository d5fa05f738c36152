package traffic_test

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"
	"time"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/traffic"
	"nomad-bridge-cni/internal/model"
)

// end reads "host", "node", "resolver", an address, NAME@ADDRESS, or NAMESPACE|JOB|GROUP.
func end(text string) traffic.End {
	if parts := strings.Split(text, "|"); len(parts) == 3 {
		return traffic.End{Kind: traffic.Job, Job: model.Job{Namespace: parts[0], ID: parts[1], Group: parts[2]}}
	}
	at := strings.LastIndex(text, "@")
	if addr, err := netip.ParseAddr(text[at+1:]); err == nil {
		return traffic.End{Kind: traffic.Outside, Prefix: model.HostPrefix(addr), Names: text[:max(at, 0)]}
	}
	return traffic.End{Kind: traffic.Kind(text)}
}

func flow(from, to string, port uint16) traffic.Flow {
	return traffic.Flow{From: end(from), To: end(to), Port: spec.PortOf(spec.TCP, port), Connections: 1}
}

func listing(flows []traffic.Flow) string {
	var lines []string
	for _, l := range traffic.Lines(flows) {
		lines = append(lines, fmt.Sprint(l.From, " ", l.To, " ", l.Port, " ", l.Connections))
	}
	return strings.Join(lines, "; ")
}

func expect(t *testing.T, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
}

func parse(t *testing.T, text string) *spec.Policy {
	t.Helper()
	p, err := spec.Parse(text)
	if err != nil {
		t.Fatalf("%v, in\n%s", err, text)
	}
	return p
}

func TestManyAddressesBecomeAPrefixOfTheirBlock(t *testing.T) {
	var tally traffic.Tally
	for i := range 1000 {
		tally.Add(flow(fmt.Sprintf("10.1.2.%d", i%100), "a|web|", 80))
		tally.Add(flow(fmt.Sprintf("%d.0.0.%d", 120+i%20, i/20), "a|web|", 80))
		tally.Add(flow("192.168.0.7", "a|web|", 80))
	}
	expect(t, listing(tally.Record().Flows), "0.0.0.0/0 a/web 80/tcp 1000; 10.1.2.0/25 a/web 80/tcp 1000; 192.168.0.7 a/web 80/tcp 1000")
}

func TestAConnectionBetweenNodesCountsOnce(t *testing.T) {
	var tally traffic.Tally
	add := func(server string, side traffic.Side, connections uint64) {
		f := flow("a|api|", server, 1)
		f.Side, f.Connections = side, connections
		tally.Add(f)
	}
	add("a|db|", traffic.Alone, 1)
	add("a|db|", traffic.Leaving, 20)
	add("a|db|", traffic.Arriving, 10)
	add("a|db|", traffic.Arriving, 10)
	add("a|unheard|", traffic.Arriving, 5)
	add("a|open|", traffic.Leaving, 0)
	add("a|open|", traffic.Arriving, 0)
	add("a|heir|", traffic.Leaving, 0)
	add("b|heir|", traffic.Arriving, 0)
	expect(t, listing(tally.ClusterRecord().Flows), "a/api a/db 1/tcp 21; a/api a/open 1/tcp 1; a/api a/unheard 1/tcp 5")
}

func TestAScanPushesOutNoOtherNamespace(t *testing.T) {
	r := traffic.Record{Flows: []traffic.Flow{flow("a|api|", "a|db|", 1), flow("a|api|", "a|db|", 2)}}
	for port := range uint16(100) {
		f := flow("b|scan|", "a|db|", port)
		f.Connections = 1000 - uint64(port)
		r.Flows = append(r.Flows, f)
	}
	r = r.Limited(4, time.Unix(7, 0))
	expect(t, listing(r.Flows), "a/api a/db 1/tcp 1; a/api a/db 2/tcp 1; b/scan a/db 0/tcp 1000; b/scan a/db 1/tcp 999")
	if r.Overflowed.IsZero() {
		t.Error("the record passes for complete")
	}
}

func TestSuggestion(t *testing.T) {
	ping := flow("a|api|main", "a|db|main", 0)
	ping.Port = spec.PortOf(spec.ICMP, 0)
	crawl := flow("a|api|main", "0.0.0.0", 80)
	crawl.To.Prefix = netip.MustParsePrefix("0.0.0.0/0")
	const inForce = `{"version": 1, "unidentified": "allow", "rules": [{"select": {"namespace": "a"}, "egress": [{}]},
		{"select": {"namespace": "b"}, "ingress": []}]}`
	got := traffic.Suggest(traffic.Request{
		Namespace: "a", InForce: parse(t, inForce), Text: inForce,
		Running: []model.Job{{Namespace: "a", ID: "db", Group: "backup"}},
		Flows: []traffic.Flow{
			flow("a|api|main", "a|db|main", 5432), flow("a|api|main", "a|db|main", 5433), flow("host", "a|db|main", 22),
			flow("b|tool|main", "a|db|main", 5432), flow("b|tool|main", "a|db|main", 5433), flow("b|tool|main", "192.0.2.1", 1),
			flow("a|api|main", "resolver", 53), flow("a|api|main", "*.example.com,pay.example.com@192.0.2.9", 443), crawl,
			flow("node", "a|api|main", 25000), ping, flow("b|*|main", "a|db|main", 1), flow("b|x\n}|main", "a|db|main", 1),
		},
	})
	parse(t, got.Text)
	expect(t, got.Text, `{
  "version": 1,
  "unidentified": "allow",
  "rules": [
    {"select": {"namespace": "b"}, "ingress": []},

    // What no other rule lists is closed, for new jobs too.
    {"name": "a closed by default", "select": {"namespace": "a"}, "ingress": [], "egress": []},

    {"name": "a/api",
     "select": {"namespace": "a", "job": "api"},
     "ingress": [
       // If Nomad picks the port anew for each allocation, give it a fixed "to" in the job, or list "20000-32000".
       {"from": [{"host": true}], "ports": ["25000/tcp"]},
     ],
     "egress": [
       {"to": [{"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16"]}], "ports": ["80/tcp"]},
       {"to": [{"domain": "pay.example.com"}], "ports": ["443/tcp"]},
       {"to": [{"namespace": "a", "job": "db", "group": "main"}], "ports": ["5432-5433/tcp"]},
     ]},

    {"name": "a/db/main",
     "select": {"namespace": "a", "job": "db", "group": "main"},
     "ingress": [
       {"from": [{"namespace": "a", "job": "api"},
                 {"namespace": "b", "job": "tool"}], "ports": ["5432-5433/tcp"]},
     ]},
  ],
  // Seen, and left closed: a/api/main to a/db/main, icmp: only an entry with no "ports" allows that, and it opens every port.
  // Seen, and left closed: b/*/main to a/db/main, 1/tcp: no selector matches just that job's name.
  // Seen, and left closed: b/x\n}/main to a/db/main, 1/tcp: no selector matches just that job's name.
}`)
}

func TestASuggestionAllowsJustWhatWasSeen(t *testing.T) {
	jobs := []string{"a|x|1", "a|x|2", "a|x/1|1", `a|"é\|1`, "b|x|1"}
	var possible []traffic.Flow
	for _, job := range jobs {
		for port := range uint16(3) {
			for _, server := range append(jobs, "host", "192.0.2.1", "2001:db8::1", "example.com@192.0.2.2") {
				possible = append(possible, flow(job, server, 1+port))
			}
			possible = append(possible, flow("node", job, 1+port), flow("192.0.2.1", job, 1+port))
		}
	}
	r := rand.New(rand.NewPCG(1, 2))
	for range 100 {
		r.Shuffle(len(possible), func(i, j int) { possible[i], possible[j] = possible[j], possible[i] })
		seen := r.IntN(len(possible))
		request := traffic.Request{Flows: possible[:seen], InForce: &spec.Policy{IsolateNamespaces: r.IntN(2) == 0}}
		for _, job := range jobs {
			request.Running = append(request.Running, end(job).Job)
		}
		suggested := parse(t, traffic.Suggest(request).Text)
		expect(t, listing(traffic.Broken(possible, &spec.Policy{}, suggested)), listing(possible[seen:]))
	}
}

func TestAFlowBreaksIfItsNameCannotBeLookedUp(t *testing.T) {
	flows := []traffic.Flow{flow("a|x|", "example.com@192.0.2.1", 443), flow("a|x|", "192.0.2.1", 443)}
	byAddress := parse(t, `{"version": 1, "rules": [{"select": {"namespace": "a"}, "egress": [{"to": [{"cidr": "192.0.2.0/24"}]}]}]}`)
	expect(t, listing(traffic.Broken(flows, &spec.Policy{}, byAddress)), "a/x example.com 443/tcp 1")
	expect(t, listing(traffic.Broken(flows, byAddress, byAddress)), "")
}

func TestAPartialSuggestionLeavesAnAuditedPolicyAudited(t *testing.T) {
	const inForce = `{"version": 1, "mode": "audit", "isolateNamespaces": true}`
	for name, c := range map[string]struct {
		request traffic.Request
		audited bool
	}{
		"one namespace": {traffic.Request{Namespace: "a"}, true},
		"a trial":       {traffic.Request{Audit: true}, true},
		"all jobs":      {traffic.Request{}, false},
	} {
		c.request.InForce, c.request.Text = parse(t, inForce), inForce
		c.request.Flows = []traffic.Flow{flow("a|api|main", "a|db|main", 5432)}
		if got := parse(t, traffic.Suggest(c.request).Text).Audit; got != c.audited {
			t.Errorf("%s: audited is %t, want %t", name, got, c.audited)
		}
	}
}
