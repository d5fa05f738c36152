package resolver

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"

	"nomad-bridge-cni/internal/model"
)

// lookupTime bounds the wait for a reply, so that a failure reaches a client before its own timeout of five seconds.
const lookupTime = 4500 * time.Millisecond

// lookUp sends the reply to a query that answer has said to forward. The lookup counts against the client's
// share until then, so a client that does not read cannot make replies pile up.
func (s *Server) lookUp(q *query, send func(reply []byte)) {
	defer s.clients.endLookup(q.client)
	reply, result := s.judgeAndForward(q)
	s.counts.add(result)
	send(q.pack(reply, nil))
}

func (s *Server) judgeAndForward(q *query) (*dns.Msg, outcome) {
	deadline := time.Now().Add(lookupTime)
	asked := questionOf(q)
	name := strings.TrimSuffix(asked.name, ".")
	forbids := func(judge model.LookupJudge) bool { return !judge.MayLookUp(q.client.addr, q.client.gateway, name) }
	if !q.client.isHost() && slices.ContainsFunc(s.sources.Judges, forbids) {
		return q.prohibition(), forbidden
	}
	response := s.forwarder.ask(s.lookups, asked, s.config.Load())
	if response == nil {
		return q.reply(dns.RcodeServerFailure), unanswered
	}
	reply := q.relay(response)
	if !settles(response) {
		return reply, upstreamError
	}
	if err := s.announce(deadline, q.client, name, response); err != nil {
		s.sources.Log.Debug("cannot let a client through to a name's addresses", "client", q.client.addr, "name", name, "error", err)
		return q.reply(dns.RcodeServerFailure), notOpened
	}
	return reply, forwarded
}

// prohibition is the reply for a name that the client may not look up. REFUSED would end musl's way through its
// search list. Without an SOA record the reply is not cached.
func (q *query) prohibition() *dns.Msg {
	reply := q.reply(dns.RcodeNameError)
	if q.IsEdns0() != nil {
		edns := reply.SetEdns0(ednsSize, q.wantsDNSSEC()).IsEdns0()
		edns.Option = []dns.EDNS0{&dns.EDNS0_EDE{InfoCode: dns.ExtendedErrorCodeProhibited}}
	}
	return reply
}

// relay makes a reply from an upstream's response, which other clients may share.
func (q *query) relay(response *dns.Msg) *dns.Msg {
	own := response.Copy()
	reply := q.reply(own.Rcode)
	reply.Truncated = own.Truncated
	reply.AuthenticatedData = own.AuthenticatedData && (q.AuthenticatedData || q.wantsDNSSEC())
	reply.Answer = own.Answer
	reply.Ns = own.Ns
	reply.Extra = withoutEDNS(own.Extra)
	return reply
}

// announce tells the judges which addresses a container is about to be given.
func (s *Server) announce(deadline time.Time, c client, name string, response *dns.Msg) error {
	addrs, ttl := addressesOf(name+".", response.Answer)
	if c.isHost() || len(addrs) == 0 {
		return nil
	}
	ctx, cancel := context.WithDeadline(s.lookups, deadline)
	defer cancel()
	for _, judge := range s.sources.Judges {
		if err := judge.Resolved(ctx, c.addr, name, addrs, ttl); err != nil {
			return err
		}
	}
	return nil
}

// addressesOf returns the addresses at the end of a name's chain of CNAMEs, and their longest TTL.
func addressesOf(name string, records []dns.RR) (addrs []netip.Addr, ttl time.Duration) {
	name = canonicalName(name, records)
	for _, rr := range records {
		var addr netip.Addr
		switch rr := rr.(type) {
		case *dns.A:
			addr, _ = netip.AddrFromSlice(rr.A)
		case *dns.AAAA:
			addr, _ = netip.AddrFromSlice(rr.AAAA)
		}
		if addr.IsValid() && strings.EqualFold(rr.Header().Name, name) {
			addrs = append(addrs, addr.Unmap())
			ttl = max(ttl, time.Duration(rr.Header().Ttl)*time.Second)
		}
	}
	return addrs, ttl
}

func canonicalName(name string, records []dns.RR) string {
	const longestChain = 16
	for range longestChain {
		at := slices.IndexFunc(records, func(rr dns.RR) bool {
			_, isAlias := rr.(*dns.CNAME)
			return isAlias && strings.EqualFold(rr.Header().Name, name)
		})
		if at < 0 {
			break
		}
		name = records[at].(*dns.CNAME).Target
	}
	return name
}
