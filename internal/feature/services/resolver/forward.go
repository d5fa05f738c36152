package resolver

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/singleflight"
)

const (
	// forwardTime bounds the wait for all upstreams together.
	forwardTime = 4 * time.Second
	// patience is how long an upstream may stay silent before the next one is asked too, and the datagram sent again.
	patience = time.Second
)

// question is all of a query that goes upstream. Nothing else of a client's message leaves the host.
type question struct {
	// name is in lower case.
	name       string
	recordType uint16

	overTCP, edns, dnssec, unchecked bool
}

func questionOf(q *query) question {
	return question{
		name: strings.ToLower(q.Question[0].Name), recordType: q.Question[0].Qtype,
		overTCP: q.overTCP, edns: q.IsEdns0() != nil, dnssec: q.wantsDNSSEC(), unchecked: q.CheckingDisabled,
	}
}

// message returns a query with a random ID.
func (q question) message() *dns.Msg {
	m := new(dns.Msg).SetQuestion(q.name, q.recordType)
	m.CheckingDisabled = q.unchecked
	m.AuthenticatedData = true
	if q.edns {
		m.SetEdns0(ednsSize, q.dnssec)
	}
	return m
}

// forwarder asks the upstreams.
type forwarder struct {
	upstreams *upstreams
	flights   singleflight.Group
}

// ask returns a response that must not be changed, or nil if no upstream has sent one.
//
// Equal questions share one exchange. That also ends a loop: if an upstream sends our question back to us, it
// waits for itself, and goes no further.
func (f *forwarder) ask(ctx context.Context, q question, config *Config) *dns.Msg {
	response, _, _ := f.flights.Do(fmt.Sprint(q), func() (any, error) {
		return f.askInTurn(ctx, q, f.upstreams.inOrder(ctx, config)), nil
	})
	return response.(*dns.Msg)
}

// askInTurn goes on to the next server when one fails or is slow, and takes the first response that settles the
// question. If none does, it returns the last.
func (f *forwarder) askInTurn(ctx context.Context, q question, servers []netip.AddrPort) (last *dns.Msg) {
	exchanges, cancel := context.WithTimeout(ctx, forwardTime)
	defer cancel()
	if len(servers) == 1 {
		return f.upstreams.exchange(exchanges, servers[0], q)
	}
	responses := make(chan *dns.Msg, len(servers))
	for asked, waiting := 0, 0; asked < len(servers) || waiting > 0; {
		var slow <-chan time.Time
		if asked < len(servers) {
			server := servers[asked]
			go func() { responses <- f.upstreams.exchange(exchanges, server, q) }()
			asked++
			waiting++
			slow = time.After(min(patience, forwardTime/time.Duration(len(servers))))
		}
		select {
		case <-slow:
			f.upstreams.suspect(ctx, servers[asked-1])
		case response := <-responses:
			waiting--
			last = cmp.Or(response, last)
			if response != nil && settles(response) {
				return response
			}
		}
	}
	return last
}

// settles reports whether a response says what the name has. After any other, libc would ask its next server.
func settles(response *dns.Msg) bool {
	return response.Rcode == dns.RcodeSuccess || response.Rcode == dns.RcodeNameError
}
