package resolver

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"

	"nomad-bridge-cni/internal/feature/services/catalog"
)

func serviceOf(namespace, name, addr string, instances ...string) catalog.Service {
	s := catalog.Service{Name: catalog.Name{Namespace: namespace, Service: name}, Addrs: []netip.Addr{netip.MustParseAddr(addr)}}
	for _, text := range instances {
		at, unready := strings.CutPrefix(text, "!")
		instance := catalog.Instance{At: netip.MustParseAddrPort(at), State: catalog.Ready}
		if unready {
			instance.State = catalog.NotReady
		}
		s.Instances = append(s.Instances, instance)
	}
	return s
}

// testServer has no sockets, so nothing is ever forwarded.
func testServer() *Server {
	var crowd []string
	for i := range 200 {
		crowd = append(crowd, fmt.Sprintf("10.0.1.%d:80", i))
	}
	view := &catalog.View{}
	view.SetComplete(true)
	view.Put(
		serviceOf("prod", "api", "172.26.128.1", "10.0.0.1:8001", "10.0.0.1:8002", "[fd00::2]:8003", "!10.0.0.3:8004"),
		serviceOf("Prod", "api", "172.26.128.2"),
		serviceOf("prod", "v1.api", "172.26.128.3"),
		serviceOf("prod", "crowd", "172.26.128.4", crowd...))
	s := New(Sources{Services: func() *catalog.View { return view }})
	s.config.Store(&Config{Domains: []string{"service.nomad"}})
	return s
}

// ask returns the reply as it is sent. It is nil if there is none.
func ask(t *testing.T, s *Server, message []byte, overTCP bool) (reply *dns.Msg, forward bool) {
	t.Helper()
	q := &query{overTCP: overTCP}
	reply, forward = s.answer(q, message)
	if forward {
		s.clients.endLookup(q.client)
	}
	if reply == nil {
		return nil, forward
	}
	return sent(t, q, reply), false
}

func sent(t *testing.T, q *query, reply *dns.Msg) *dns.Msg {
	t.Helper()
	packed := q.pack(reply, nil)
	got := &dns.Msg{}
	if err := got.Unpack(packed); err != nil || !got.Response || got.Id != q.Id || len(packed) > q.longestReply() {
		t.Fatalf("a reply of %d bytes, %v:\n%v", len(packed), err, got)
	}
	return got
}

func packed(tb testing.TB, m *dns.Msg) []byte {
	tb.Helper()
	message, err := m.Pack()
	if err != nil {
		tb.Fatal(err)
	}
	return message
}

func queryFor(name string, recordType uint16) *dns.Msg {
	return new(dns.Msg).SetQuestion(name, recordType)
}

func summary(reply *dns.Msg) string {
	var data []string
	for _, record := range slices.Concat(reply.Answer, withoutEDNS(reply.Extra)) {
		data = append(data, strings.TrimPrefix(record.String(), record.Header().String()))
	}
	slices.Sort(data)
	return strings.Join(append([]string{dns.RcodeToString[reply.Rcode]}, data...), ", ")
}

func TestNamesOfTheZone(t *testing.T) {
	const (
		target    = ".instances.api.prod.service.nomad."
		locations = "NOERROR, 0 1 8001 0a000001" + target + ", 0 1 8002 0a000001" + target +
			", 0 1 8003 fd000000000000000000000000000002" + target + ", 10.0.0.1, fd00::2"
	)
	s := testServer()
	for question, want := range map[string]string{
		"A api.prod":                    "NOERROR, 172.26.128.1",
		"A aPi.pRod":                    "NOERROR, 172.26.128.1",
		"A api.Prod":                    "NOERROR, 172.26.128.2",
		"A v1.api.prod":                 "NOERROR, 172.26.128.3",
		"AAAA api.prod":                 "NOERROR",
		"TXT api.prod":                  "NOERROR",
		"SRV api.prod":                  locations,
		"SRV _api._tcp.prod":            locations,
		"SRV _grpclb._udp.api.prod":     locations,
		"A instances.api.prod":          "NOERROR, 10.0.0.1",
		"AAAA instances.api.prod":       "NOERROR, fd00::2",
		"A 0a000003.instances.api.prod": "NOERROR, 10.0.0.3",
		"A 0a000009.instances.api.prod": "NXDOMAIN",
		"A prod":                        "NOERROR",
		"A _tcp.prod":                   "NOERROR",
		"A web.prod":                    "NXDOMAIN",
		"A api.test":                    "NXDOMAIN",
		"A example.com.prod":            "NXDOMAIN",
	} {
		recordType, name, _ := strings.Cut(question, " ")
		reply, _ := ask(t, s, packed(t, queryFor(name+".service.nomad.", dns.StringToType[recordType])), true)
		if got := summary(reply); got != want {
			t.Errorf("%s: got %s, want %s", question, got, want)
		}
		if len(reply.Answer) == 0 && len(reply.Ns) != 1 {
			t.Errorf("%s: the empty reply has no SOA record", question)
		}
	}
	for _, name := range []string{"example.com.", "myservice.nomad.", "nomad.", "."} {
		if _, forward := ask(t, s, packed(t, queryFor(name, dns.TypeA)), false); !forward {
			t.Errorf("%s is not forwarded", name)
		}
	}
}

func TestLongRepliesAreCutToTheClientsSize(t *testing.T) {
	s := testServer()
	plain := queryFor("instances.crowd.prod.service.nomad.", dns.TypeA)
	small, _ := ask(t, s, packed(t, plain), false)
	large, _ := ask(t, s, packed(t, plain.Copy().SetEdns0(4096, false)), false)
	whole, _ := ask(t, s, packed(t, plain), true)
	if !small.Truncated || !large.Truncated || len(small.Answer) == 0 || len(large.Answer) <= len(small.Answer) {
		t.Errorf("over UDP: %d and %d addresses, cut %v and %v", len(small.Answer), len(large.Answer), small.Truncated, large.Truncated)
	}
	if whole.Truncated || len(whole.Answer) != 200 {
		t.Errorf("over TCP: %d addresses, cut %v", len(whole.Answer), whole.Truncated)
	}
}

func TestOnlyPlainQueriesAreServed(t *testing.T) {
	s := testServer()
	for want, change := range map[int]func(*dns.Msg){
		dns.RcodeNotImplemented: func(m *dns.Msg) { m.Opcode = dns.OpcodeUpdate },
		dns.RcodeRefused:        func(m *dns.Msg) { m.Question[0].Qtype = dns.TypeAXFR },
		dns.RcodeFormatError:    func(m *dns.Msg) { m.Question = append(m.Question, m.Question[0]) },
		dns.RcodeBadVers:        func(m *dns.Msg) { m.SetEdns0(512, false).IsEdns0().SetVersion(1) },
	} {
		m := queryFor("example.com.", dns.TypeA)
		change(m)
		if reply, _ := ask(t, s, packed(t, m), false); reply == nil || reply.Rcode != want {
			t.Errorf("got %v, want %s", reply, dns.RcodeToString[want])
		}
	}
	response := new(dns.Msg).SetReply(queryFor("example.com.", dns.TypeA))
	if reply, forward := ask(t, s, packed(t, response), false); reply != nil || forward {
		t.Error("a response is answered, so two servers could keep each other busy")
	}
}

func responseWith(tb testing.TB, name string, records ...string) *dns.Msg {
	tb.Helper()
	response := new(dns.Msg).SetReply(queryFor(name, dns.TypeA))
	for _, text := range records {
		record, err := dns.NewRR(text)
		if err != nil {
			tb.Fatal(err)
		}
		response.Answer = append(response.Answer, record)
	}
	return response
}

func TestJudgesHearOnlyOfTheAddressesAtTheEndOfTheChain(t *testing.T) {
	response := responseWith(t, "a.example.", "c.example. 30 A 192.0.2.1", "other.example. 900 A 192.0.2.2",
		"A.example. 5 CNAME b.example.", "b.example. 5 CNAME C.example.", "c.example. 60 A 192.0.2.3")
	addrs, ttl := addressesOf("a.example.", response.Answer)
	if fmt.Sprint(addrs) != "[192.0.2.1 192.0.2.3]" || ttl != time.Minute {
		t.Errorf("got %v for %v", addrs, ttl)
	}
	loop := responseWith(t, "a.example.", "a.example. 5 CNAME b.example.", "b.example. 5 CNAME a.example.")
	if addrs, _ := addressesOf("a.example.", loop.Answer); addrs != nil {
		t.Errorf("a loop leads to %v", addrs)
	}
}

// FuzzQuery gives the resolver any message from a client, and any response from an upstream.
func FuzzQuery(f *testing.F) {
	response := packed(f, responseWith(f, "example.com.", "example.com. 5 CNAME b.example.", "b.example. 5 A 192.0.2.1"))
	for _, name := range []string{"api.prod", "_api._tcp.prod", "0a000001.instances.api.prod", "instances.crowd.prod"} {
		f.Add(packed(f, queryFor(name+".service.nomad.", dns.TypeA)), response, false)
		f.Add(packed(f, queryFor(name+".service.nomad.", dns.TypeSRV).SetEdns0(4096, true)), response, true)
	}
	f.Add(packed(f, queryFor("example.com.", dns.TypeA).SetEdns0(1232, false)), response, false)
	s := testServer()
	f.Fuzz(func(t *testing.T, message, fromUpstream []byte, overTCP bool) {
		if _, forward := ask(t, s, message, overTCP); !forward {
			return
		}
		q, response := &query{overTCP: overTCP}, &dns.Msg{}
		if q.Unpack(message) != nil || response.Unpack(fromUpstream) != nil {
			return
		}
		asked := questionOf(q)
		packed(t, asked.message())
		addressesOf(asked.name, response.Answer)
		if reply := q.pack(q.relay(response), nil); len(reply) < headerSize || len(reply) > q.longestReply() {
			t.Errorf("a reply of %d bytes for a client that takes %d", len(reply), q.longestReply())
		}
	})
}
