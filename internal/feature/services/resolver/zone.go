package resolver

import (
	"encoding/hex"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"nomad-bridge-cni/internal/feature/services/catalog"
)

// instancesLabel makes a service's name into that of its instances.
const instancesLabel = "instances"

// zone is the services' domain. With "api.prod" for a service, it has these names:
//
//	api.prod                       A and AAAA: the service's address. SRV: its instances.
//	_api._tcp.prod                 SRV, as RFC 2782 spells it; _udp too
//	_anything._tcp.api.prod        SRV, for programs that put their own protocol in front of a host's name
//	instances.api.prod             A and AAAA: the instances
//	ac1a4002.instances.api.prod    one instance, by its address in hexadecimal: the target of an SRV record
type zone struct {
	// domain has no dot at either end.
	domain   string
	services *catalog.View
}

// zoneOf returns the zone with the longest domain that a name is in.
func (s *Server) zoneOf(name string) (z zone, ours bool) {
	for _, domain := range s.config.Load().Domains {
		if _, in := relativeTo(domain, name); in && len(domain) > len(z.domain) {
			z = zone{domain, s.sources.Services()}
		}
	}
	return z, z.domain != ""
}

// relativeTo returns what a name, with its final dot, has before a domain.
func relativeTo(domain, name string) (relative string, in bool) {
	name = strings.TrimSuffix(name, ".")
	start := len(name) - len(domain)
	if start < 0 || !strings.EqualFold(name[start:], domain) {
		return "", false
	}
	relative, hasDot := strings.CutSuffix(name[:start], ".")
	return relative, hasDot || start == 0
}

// nodeKind says which records a name has.
type nodeKind int

const (
	missing nodeKind = iota
	// empty has no records, but there are names below it. A resolver that got NXDOMAIN would not ask for those (RFC 8020).
	empty
	apex
	wholeService
	serviceLocations
	allInstances
	oneInstance
)

// node is what a name stands for.
type node struct {
	kind    nodeKind
	service catalog.Service
	// name is the service's, relative to the domain and in the client's spelling.
	name string
	// addr is that of oneInstance.
	addr netip.Addr
}

func (z zone) answer(q *query) *dns.Msg {
	relative, _ := relativeTo(z.domain, q.Question[0].Name)
	n := z.find(relative)
	if n.kind == missing && !z.services.Complete() {
		return q.reply(dns.RcodeServerFailure)
	}
	reply := q.reply(dns.RcodeSuccess)
	reply.Authoritative = true
	if n.kind == missing {
		reply.Rcode = dns.RcodeNameError
	}
	z.addRecords(reply, n, q.longestReply())
	if len(reply.Answer) == 0 {
		reply.Ns = []dns.RR{z.soa()}
	}
	return reply
}

// find returns what a relative name stands for. A service's own name wins over any other reading.
func (z zone) find(name string) node {
	if name == "" {
		return node{kind: apex}
	}
	if n := z.nodeOf(wholeService, name); n.kind != missing {
		return n
	}
	if z.services.HasNamespace(name) {
		return node{kind: empty}
	}
	first, afterFirst, _ := strings.Cut(name, ".")
	second, afterSecond, _ := strings.Cut(afterFirst, ".")
	switch {
	case strings.EqualFold(first, instancesLabel):
		return z.nodeOf(allInstances, afterFirst)
	case strings.EqualFold(second, instancesLabel):
		return z.findInstance(first, afterSecond)
	case strings.HasPrefix(first, "_") && isProtocolLabel(second):
		if n := z.nodeOf(serviceLocations, afterSecond); n.kind != missing {
			return n
		}
		return z.nodeOf(serviceLocations, first[1:]+"."+afterSecond)
	case isProtocolLabel(first) && z.services.HasNamespace(afterFirst):
		return node{kind: empty}
	case isProtocolLabel(first):
		return z.nodeOf(empty, afterFirst)
	}
	return node{}
}

func isProtocolLabel(label string) bool {
	return strings.EqualFold(label, "_tcp") || strings.EqualFold(label, "_udp")
}

// nodeOf returns a node of the service that has this name, or a missing one. Both the service and its namespace
// may have dots, and the shortest namespace wins.
func (z zone) nodeOf(kind nodeKind, name string) node {
	for dot := strings.LastIndexByte(name, '.'); dot > 0; dot = strings.LastIndexByte(name[:dot], '.') {
		candidate := catalog.Name{Service: name[:dot], Namespace: name[dot+1:]}
		// A job's search domain has its namespace in Nomad's spelling, so it finds its own among several.
		service, found := z.services.Get(candidate)
		if !found {
			service, found = z.services.Lookup(candidate)
		}
		if found {
			return node{kind: kind, service: service, name: name}
		}
	}
	return node{}
}

// findInstance finds an instance that is not ready too, since a client may have its name from a moment ago.
func (z zone) findInstance(label, service string) node {
	n := z.nodeOf(oneInstance, service)
	decoded, err := hex.DecodeString(label)
	n.addr, _ = netip.AddrFromSlice(decoded)
	hasAddr := func(i catalog.Instance) bool { return i.At.Addr() == n.addr }
	if err != nil || !slices.ContainsFunc(n.service.Instances, hasAddr) {
		return node{}
	}
	return n
}

// instanceName returns the whole name of one of a node's instances.
func (z zone) instanceName(n node, addr netip.Addr) string {
	return hex.EncodeToString(addr.AsSlice()) + "." + instancesLabel + "." + n.name + "." + z.domain + "."
}
