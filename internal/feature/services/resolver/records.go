package resolver

import (
	"iter"
	"math/rand/v2"
	"net/netip"

	"github.com/miekg/dns"

	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/model"
)

// How many seconds a client may keep an answer.
const (
	// stableTTL is for a service's address.
	stableTTL = 30
	// changingTTL is for instances, and for the absence of a name or of a record.
	changingTTL = 1
)

// shortestRecord is the size of an A record with a compressed name.
const shortestRecord = 16

// addRecords adds a node's records of the type that was asked for. It stops once they are sure to exceed size.
func (z zone) addRecords(reply *dns.Msg, n node, size int) {
	question := reply.Question[0]
	family, wantsAddr := familyAskedBy(question.Qtype)
	wantsSRV := question.Qtype == dns.TypeSRV
	most := size/shortestRecord + 1
	switch {
	case n.kind == apex && question.Qtype == dns.TypeSOA:
		reply.Answer = []dns.RR{z.soa()}
	case n.kind == wholeService && wantsAddr:
		if addr, ok := n.service.Answer(family); ok {
			reply.Answer = []dns.RR{addrRecord(question.Name, addr, stableTTL)}
		}
	case (n.kind == wholeService || n.kind == serviceLocations) && wantsSRV:
		z.addLocations(reply, n, most)
	case n.kind == allInstances && wantsAddr:
		addInstances(reply, n.service, family, most)
	case n.kind == oneInstance && wantsAddr && model.FamilyOf(n.addr) == family:
		reply.Answer = []dns.RR{addrRecord(question.Name, n.addr, changingTTL)}
	}
}

// familyAskedBy takes a query for any type as one for A records, which RFC 8482 allows.
func familyAskedBy(recordType uint16) (family model.Family, ok bool) {
	if recordType == dns.TypeAAAA {
		return model.IPv6, true
	}
	return model.IPv4, recordType == dns.TypeA || recordType == dns.TypeANY
}

func addInstances(reply *dns.Msg, service catalog.Service, family model.Family, most int) {
	listed := map[netip.Addr]bool{}
	for at := range rotated(service.Counted()) {
		if len(reply.Answer) == most {
			return
		}
		if model.FamilyOf(at.Addr()) == family && !listed[at.Addr()] {
			listed[at.Addr()] = true
			reply.Answer = append(reply.Answer, addrRecord(reply.Question[0].Name, at.Addr(), changingTTL))
		}
	}
}

// addLocations adds an SRV record for each instance, and the addresses of their targets.
func (z zone) addLocations(reply *dns.Msg, n node, most int) {
	listed := map[netip.Addr]bool{}
	for at := range rotated(n.service.Counted()) {
		if len(reply.Answer) == most {
			return
		}
		target := z.instanceName(n, at.Addr())
		location := &dns.SRV{Hdr: header(reply.Question[0].Name, dns.TypeSRV, changingTTL), Weight: 1, Port: at.Port(), Target: target}
		reply.Answer = append(reply.Answer, location)
		if !listed[at.Addr()] {
			listed[at.Addr()] = true
			reply.Extra = append(reply.Extra, addrRecord(target, at.Addr(), changingTTL))
		}
	}
}

// rotated yields the instances from a random one on, since many clients use only the first.
func rotated(instances []catalog.Instance) iter.Seq[netip.AddrPort] {
	return func(yield func(netip.AddrPort) bool) {
		start := rand.IntN(max(len(instances), 1)) //nolint:gosec // it spreads load, and hides nothing
		for i := range instances {
			if !yield(instances[(start+i)%len(instances)].At) {
				return
			}
		}
	}
}

func header(name string, recordType uint16, ttl uint32) dns.RR_Header {
	return dns.RR_Header{Name: name, Rrtype: recordType, Class: dns.ClassINET, Ttl: ttl}
}

func addrRecord(name string, addr netip.Addr, ttl uint32) dns.RR {
	if addr.Is4() {
		return &dns.A{Hdr: header(name, dns.TypeA, ttl), A: addr.AsSlice()}
	}
	return &dns.AAAA{Hdr: header(name, dns.TypeAAAA, ttl), AAAA: addr.AsSlice()}
}

// soa tells a client for how long a name or record stays absent (RFC 2308). The zone has no secondaries, which
// would need the other fields.
func (z zone) soa() dns.RR {
	name := z.domain + "."
	return &dns.SOA{Hdr: header(name, dns.TypeSOA, changingTTL), Ns: name, Mbox: ".", Serial: 1, Minttl: changingTTL}
}
