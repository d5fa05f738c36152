package resolver

import (
	"net/netip"
	"sync"

	"golang.org/x/time/rate"

	"nomad-bridge-cni/internal/feature/services"
)

// client is the sender of a query.
type client struct {
	// addr is not valid for the host, whose programs count as one client.
	addr netip.Addr
	// gateway is the address that it has asked.
	gateway netip.Addr
}

func (c client) isHost() bool { return !c.addr.IsValid() }

// identify returns false for an address that is neither the host's nor in the gateway's subnet.
func (s *Server) identify(addr, gateway netip.Addr) (c client, known bool) {
	addr = addr.Unmap()
	if addr == gateway {
		return client{gateway: gateway}, true
	}
	for _, g := range s.config.Load().Gateways {
		if g.Addr == gateway && g.Subnet.Contains(addr) {
			return client{addr: addr, gateway: gateway}, true
		}
	}
	return client{gateway: gateway}, s.sources.IsLocal(addr)
}

// usage is what one client holds, or all of them together.
type usage struct{ lookups, connections int }

var (
	mostOfOneClient  = usage{lookups: 256, connections: 64}
	mostOfAllClients = usage{lookups: 2048, connections: 1024}
)

func (u usage) plus(o usage) usage {
	return usage{u.lookups + o.lookups, u.connections + o.connections}
}

func (u usage) exceeds(most usage) bool {
	return u.lookups > most.lookups || u.connections > most.connections
}

// clients keeps each client within its share. It knows only those that hold something now.
type clients struct {
	mu     sync.Mutex
	shares map[netip.Addr]*share
	total  usage
}

type share struct {
	usage
	// limiter paces the client's queries over TCP. The kernel does that for UDP.
	limiter *rate.Limiter
}

// beginLookup reports whether the client may wait for one more upstream answer. If so, endLookup must follow.
func (cs *clients) beginLookup(c client) bool { return cs.change(c, usage{lookups: 1}) != nil }
func (cs *clients) endLookup(c client)        { cs.change(c, usage{lookups: -1}) }

// connect returns nil if the client may not have another connection. Otherwise disconnect must follow.
func (cs *clients) connect(c client) *rate.Limiter { return cs.change(c, usage{connections: 1}) }
func (cs *clients) disconnect(c client)            { cs.change(c, usage{connections: -1}) }

// change returns the client's limiter, or nil if the change would exceed a limit.
func (cs *clients) change(c client, by usage) *rate.Limiter {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	held := cs.shares[c.addr]
	if held == nil {
		held = &share{limiter: rate.NewLimiter(services.QueryRate, services.QueryBurst)}
	}
	if held.plus(by).exceeds(mostOfOneClient) || cs.total.plus(by).exceeds(mostOfAllClients) {
		return nil
	}
	held.usage = held.plus(by)
	cs.total = cs.total.plus(by)
	if cs.shares == nil {
		cs.shares = map[netip.Addr]*share{}
	}
	cs.shares[c.addr] = held
	if held.usage == (usage{}) {
		delete(cs.shares, c.addr)
	}
	return held.limiter
}
