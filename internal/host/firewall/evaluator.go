package firewall

import (
	"cmp"
	"net/netip"
	"slices"

	"nomad-bridge-cni/internal/model"
)

// Packet is the first packet of a connection that the host forwards.
type Packet struct {
	Src netip.Addr
	// Asked is where the client sent it.
	Asked Socket
	// Dst is where it ends. That is a container's address if the port is mapped, and
	// otherwise the address of Asked.
	Dst netip.Addr
	// In and Out are the links by which it arrives and leaves. An empty name stands for a
	// link that no rule names, such as the uplink.
	In, Out string
}

func (p Packet) mapped() bool { return p.Dst != p.Asked.Addr() }

// Decide returns the first rule of a stage that ends the packet's way through that stage.
// rules are those of one backend. The packet is taken to carry no mark.
func Decide(rules []Rule, stage Stage, p Packet) (rule Rule, decided bool) {
	for _, rule := range rules {
		passesOn := rule.Action == ClampMSS || rule.Action == SetMark
		if rule.Stage == stage && !passesOn && rule.matches(p) {
			return rule, true
		}
	}
	return Rule{}, false
}

func (r Rule) matches(p Packet) bool {
	dst := p.Dst
	if r.Stage == Exempt { // which comes before DNAT
		dst = p.Asked.Addr()
	}
	addrs := matchesAddr(r.Src, p.Src) && matchesAddr(r.Dst, dst)
	links := matchesLink(r.In, p.In) && matchesLink(r.Out, p.Out)
	port := r.Port == 0 || (r.Protocol.Number() == p.Asked.Protocol && r.Port == p.Asked.Port())
	return addrs && links && port && r.Conn.matches(p) && !r.FromHost && !r.Marked
}

func matchesAddr(m Match[netip.Prefix], addr netip.Addr) bool {
	if !m.Set() {
		return true
	}
	// Even a negated match applies only to packets of its own family.
	return m.Value.Addr().Is4() == addr.Is4() && m.Value.Contains(addr) != m.Not
}

func matchesLink(m Match[string], link string) bool {
	return !m.Set() || model.LinkPattern(m.Value).Matches(link) != m.Not
}

func (c Conn) matches(p Packet) bool {
	switch c {
	case AnyConn, Unanswered:
		return true
	case Mapped, MappedInbound, Solicited, Translated:
		return p.mapped()
	case MappedLoopback:
		return p.mapped() && model.Loopback.Contains(p.Asked.Addr())
	case Invalid, Settled, SettledDirect:
	}
	return false
}

// Evaluator says what the host's rules do to new connections, by running their packets
// through the very rules that the backends write. It knows nothing of other programs' rules.
type Evaluator struct {
	subnets []model.Subnet
	// rules holds each backend's. A packet must pass both.
	rules    [][]Rule
	forwards Forwards
}

// NewEvaluator returns the evaluator of a host whose rules match want.
func NewEvaluator(want Target) *Evaluator {
	return &Evaluator{
		subnets:  want.Subnets,
		rules:    [][]Rule{want.RulesOf(model.NFTables), want.RulesOf(model.IPTables)},
		forwards: Resolve(want.PortSets),
	}
}

// Way is one way by which a client may reach a server.
type Way struct {
	// Asked is where the client connects, and To is where that leads. They are equal for
	// the direct way.
	Asked, To Socket
}

// Direct returns the way straight to a socket.
func Direct(to Socket) Way { return Way{Asked: to, To: to} }

// Mapped reports whether the way leads through a mapped port.
func (w Way) Mapped() bool { return w.Asked != w.To }

// Follow returns the way of a connection to one of the host's own sockets. It is direct
// unless a mapping takes the connection to a container.
func (e *Evaluator) Follow(asked Socket) Way {
	forward, mapped := e.forwards.Lookup(asked)
	if !mapped || e.exempt(asked) {
		return Direct(asked)
	}
	return Way{Asked: asked, To: Socket{asked.Protocol, forward.To}}
}

// exempt reports whether a rule leaves a socket to the host although its port is mapped.
func (e *Evaluator) exempt(asked Socket) bool {
	return slices.ContainsFunc(e.rules, func(rules []Rule) bool {
		_, decided := Decide(rules, Exempt, Packet{Asked: asked, Dst: asked.Addr()})
		return decided
	})
}

// Mappings returns the way through each mapped port, ordered by the host's sockets.
func (e *Evaluator) Mappings() []Way {
	var ways []Way
	for socket := range e.forwards {
		if way := e.Follow(socket); way.Mapped() {
			ways = append(ways, way)
		}
	}
	slices.SortFunc(ways, func(a, b Way) int {
		return cmp.Or(a.Asked.Compare(b.Asked.AddrPort), cmp.Compare(a.Asked.Protocol, b.Asked.Protocol))
	})
	return ways
}

// Drops returns the rule that drops a client's connection along a way, if any does. The
// client must not be the host, whose own packets are never forwarded.
func (e *Evaluator) Drops(client netip.Addr, way Way) (rule Rule, dropped bool) {
	p := Packet{Src: client, Asked: way.Asked, Dst: way.To.Addr(), In: e.linkTo(client), Out: e.linkTo(way.To.Addr())}
	for _, rules := range e.rules {
		rule, decided := Decide(rules, Guard, p)
		if decided && rule.Action == Drop {
			return rule, true
		}
	}
	return Rule{}, false
}

// Serves reports whether addr is in one of the host's subnets, so that these rules decide
// who may connect to it.
func (e *Evaluator) Serves(addr netip.Addr) bool {
	return slices.ContainsFunc(e.subnets, func(s model.Subnet) bool { return s.Prefix.Contains(addr) })
}

// linkTo returns the name of the link behind which an address lies, as Packet takes it.
func (e *Evaluator) linkTo(addr netip.Addr) string {
	for _, s := range e.subnets {
		switch {
		case !s.Prefix.Contains(addr):
		case s.Link == "" && s.Routed:
			start, _ := model.PTPLinks.Prefix()
			return start
		default:
			return s.Link
		}
	}
	return ""
}
