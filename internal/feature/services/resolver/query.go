package resolver

import (
	"slices"

	"github.com/miekg/dns"
)

const (
	headerSize = 12
	// ednsSize is the longest datagram that we send or ask for. It needs no fragments on any link that can carry IPv6.
	ednsSize = 1232
)

// query is a client's message.
type query struct {
	dns.Msg
	client  client
	overTCP bool
	// response is the room for the reply.
	response dns.Msg
}

// answer reads a message into q, and returns the reply, or nil for a message that deserves none. If the reply must
// come from an upstream it returns forward, and the caller must call lookUp. It never waits.
func (s *Server) answer(q *query, message []byte) (reply *dns.Msg, forward bool) {
	err := q.Unpack(message)
	if len(message) < headerSize || q.Response {
		s.counts.add(malformed)
		return nil, false
	}
	if err != nil || len(q.Question) != 1 {
		s.counts.add(malformed)
		q.Question = nil
		return q.reply(dns.RcodeFormatError), false
	}
	if rcode := q.refusal(); rcode != dns.RcodeSuccess {
		s.counts.add(unsupported)
		return q.reply(rcode), false
	}
	if z, ours := s.zoneOf(q.Question[0].Name); ours {
		reply = z.answer(q)
		s.counts.add(outcomeInZone(reply))
		return reply, false
	}
	if !s.clients.beginLookup(q.client) {
		s.counts.add(overLimit)
		return q.reply(dns.RcodeServerFailure), false
	}
	return nil, true
}

// refusal returns the response code for a query that is not a plain lookup, and otherwise that of success.
func (q *query) refusal() int {
	question := q.Question[0]
	edns := q.IsEdns0()
	switch {
	case q.Opcode != dns.OpcodeQuery:
		return dns.RcodeNotImplemented
	case edns != nil && edns.Version() != 0:
		return dns.RcodeBadVers
	case question.Qclass != dns.ClassINET, question.Qtype == dns.TypeAXFR, question.Qtype == dns.TypeIXFR:
		return dns.RcodeRefused
	}
	return dns.RcodeSuccess
}

// reply returns a reply with no records, in place of any earlier one.
func (q *query) reply(rcode int) *dns.Msg {
	q.response = dns.Msg{
		MsgHdr: dns.MsgHdr{
			Id: q.Id, Response: true, Opcode: q.Opcode, Rcode: rcode,
			RecursionDesired: q.RecursionDesired, RecursionAvailable: true, CheckingDisabled: q.CheckingDisabled,
		},
		Question: q.Question,
	}
	return &q.response
}

// longestReply returns how many bytes the client can take.
func (q *query) longestReply() int {
	edns := q.IsEdns0()
	switch {
	case q.overTCP:
		return dns.MaxMsgSize
	case edns == nil:
		return dns.MinMsgSize
	}
	return min(max(int(edns.UDPSize()), dns.MinMsgSize), ednsSize)
}

func (q *query) wantsDNSSEC() bool {
	edns := q.IsEdns0()
	return edns != nil && edns.Do()
}

// pack encodes a reply, in buffer if that has room, and cuts it to what the client can take.
func (q *query) pack(reply *dns.Msg, buffer []byte) []byte {
	if q.IsEdns0() != nil && reply.IsEdns0() == nil {
		reply.SetEdns0(ednsSize, q.wantsDNSSEC())
	}
	truncate(reply, q.longestReply())
	packed, err := reply.PackBuffer(buffer)
	if err != nil { // An upstream has sent a record that can be read, but not written.
		packed, _ = q.reply(dns.RcodeServerFailure).Pack()
	}
	return packed
}

// truncate is Msg.Truncate, except that the lack of additional records alone does not send the client to TCP (RFC 2181).
func truncate(reply *dns.Msg, size int) {
	wasTruncated := reply.Truncated
	essential := len(reply.Answer) + len(reply.Ns)
	reply.Truncate(size)
	reply.Truncated = wasTruncated || len(reply.Answer)+len(reply.Ns) < essential
}

// withoutEDNS returns the records that are not the OPT record, which holds for one hop only.
func withoutEDNS(records []dns.RR) []dns.RR {
	return slices.DeleteFunc(records, func(rr dns.RR) bool { return rr.Header().Rrtype == dns.TypeOPT })
}
