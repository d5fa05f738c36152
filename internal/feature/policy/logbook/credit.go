package logbook

import (
	"net/netip"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/feature/policy/inspect"
	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/feature/policy/tables"
	"nomad-bridge-cni/internal/feature/policy/traffic"
	"nomad-bridge-cni/internal/model"
)

// maxNames bounds the names that are kept of one address.
const maxNames = 16

// Meaning is what the addresses in a realm's counts stand for.
type Meaning struct {
	// Evaluator has the containers that have departed too.
	*spec.Evaluator
	// Ages says for how long each running container of this node has had its address.
	Ages map[netip.Addr]time.Duration
	// Doubtful are the addresses that more than one job has had since the last collection.
	Doubtful map[netip.Addr]bool

	trial *spec.Evaluator
}

// Clerk adds to a book.
type Clerk struct {
	now     time.Time
	began   time.Time
	flows   traffic.Tally
	denials []Denial
	// byEnds has the places in denials.
	byEnds map[deniedEnds][]int
}

// deniedEnds is a denial without its verdict and its count.
type deniedEnds struct {
	file, from, to, port string
	fromAddr, toAddr     netip.Addr
}

func (d Denial) ends() deniedEnds {
	return deniedEnds{d.File, d.From, d.To, d.Port, d.FromAddr, d.ToAddr}
}

// Open returns a clerk for the book. The ages of what it is given are as of now.
func (b Book) Open(now time.Time) *Clerk {
	c := &Clerk{now: now.UTC(), began: b.Began, byEnds: map[deniedEnds][]int{}}
	if c.began.IsZero() {
		c.began = c.now.Truncate(time.Second)
	}
	c.flows.AddRecord(b.Record)
	for _, d := range b.Denials {
		c.append(d)
	}
	return c
}

// Book returns the book with all that has been added.
func (c *Clerk) Book() Book {
	b := Book{Record: c.flows.Record(), Denials: c.denials}
	b.Began = c.began
	return b.bounded(c.now)
}

// Credit adds a realm's counts.
func (c *Clerk) Credit(m *Meaning, counts []tables.Count) {
	for _, count := range counts {
		last := c.now.Add(-count.Age)
		if count.Denied {
			c.deny(Denial{m.denied(count), last})
			continue
		}
		if count.From.IsUnspecified() && count.To.IsUnspecified() {
			c.flows.Overflow(last.Truncate(time.Second))
		}
		if f, known := m.flow(count); known {
			f.Last = last.Truncate(time.Second)
			c.flows.Add(f)
		}
	}
}

// CreditOpen adds a connection that is open now, unless its like has been counted. It may be older than the policy.
func (c *Clerk) CreditOpen(m *Meaning, client, server netip.AddrPort, protocol spec.Protocol) {
	flowOf := func(client, server netip.AddrPort) (traffic.Flow, bool) {
		var number uint16
		if slices.Contains(spec.PortProtocols(), protocol) {
			number = server.Port()
		}
		return m.flow(tables.Count{From: client.Addr(), To: server.Addr(), Port: spec.PortOf(protocol, number), Number: 1})
	}
	f, known := flowOf(client, server)
	if !known || c.flows.Has(f) {
		return
	}
	// If the kernel began to track it midway, it takes whichever end spoke first for the client.
	const firstEphemeral = 32768
	if f.Port.Number() >= firstEphemeral && client.Port() < firstEphemeral {
		f, known = flowOf(server, client)
	}
	if !known || c.flows.Has(f) {
		return
	}
	if f.Side != traffic.Alone {
		f.Connections = 0
	}
	f.Last = c.now.Truncate(time.Second)
	c.flows.Add(f)
}

// CreditRefusal adds a name that a container has asked for, and may not look up. The resolver goes on
// remembering it, so it may have been added before.
func (c *Clerk) CreditRefusal(m *Meaning, client netip.Addr, r spec.Refusal) {
	d := Denial{m.refused(client, r.Name), c.now.Add(-r.Age)}
	const precision = 2 * time.Second
	isThis := func(at int) bool { return d.Last.Sub(c.denials[at].Last) < precision }
	if !slices.ContainsFunc(c.byEnds[d.ends()], isThis) {
		c.deny(d)
	}
}

func (c *Clerk) append(d Denial) {
	c.byEnds[d.ends()] = append(c.byEnds[d.ends()], len(c.denials))
	c.denials = append(c.denials, d)
}

// deny merges a denial into the entry with the same ends and verdict, or else appends it. A denial that the policy
// has no reason for was made just before an edit took effect, so it joins the most recent entry with the same ends.
func (c *Clerk) deny(d Denial) {
	for _, at := range c.byEnds[d.ends()] {
		known := &c.denials[at]
		if d.Reason == "" || (known.Reason == d.Reason && known.Mode == d.Mode) {
			known.Packets += d.Packets
			if d.Last.After(known.Last) {
				known.Last = d.Last
			}
			return
		}
	}
	c.append(d)
}

// knows reports whether it is known who had an address some time ago.
func (m *Meaning) knows(addr netip.Addr, ago time.Duration) bool {
	const tick = 20 * time.Millisecond // The kernel's clock is that coarse.
	age, runs := m.Ages[addr]
	startedLater := runs && age+tick < ago
	return !m.Vacant(addr) && !m.Doubtful[addr] && !startedLater
}

// flow returns false for a count that is not between a container of this node and another end that is known.
func (m *Meaning) flow(count tables.Count) (f traffic.Flow, known bool) {
	client, server := m.Member(count.From), m.Member(count.To)
	f = traffic.Flow{Port: count.Port, Connections: count.Number}
	switch {
	case client == server: // Neither is here, or a container has connected to itself.
		return f, false
	case client != nil:
		f.Network = client.Network
	default:
		f.Network = server.Network
	}
	from, fromKnown := m.end(count.From)
	to, toKnown := m.end(count.To)
	f.From, f.To = from, to

	switch {
	case client == nil && from.Kind == traffic.Job:
		f.Side = traffic.Arriving
	case server == nil && to.Kind == traffic.Job:
		f.Side = traffic.Leaving
	case to.Kind == traffic.Node:
		f.To.Prefix = netip.Prefix{} // No rule tells one node from another as a server.
	case m.IsResolver(count.To, count.Port):
		f.To.Kind = traffic.Resolver
		f.Port = spec.PortOf(count.Port.Protocol(), model.DNSPort)
	case m.OpensByName(count.To):
		f.To.Names = strings.Join(m.namesOf(count), ",")
	}
	return f, fromKnown && toKnown
}

func (m *Meaning) namesOf(count tables.Count) []string {
	names := slices.Compact(m.NamesOf(count.From, count.To))
	names = slices.DeleteFunc(names, func(name string) bool { return strings.Contains(name, ",") })
	return names[:min(len(names), maxNames)]
}

func (m *Meaning) end(addr netip.Addr) (e traffic.End, known bool) {
	if addr.IsUnspecified() {
		return traffic.End{Kind: traffic.Outside, Prefix: netip.PrefixFrom(addr, 0)}, true
	}
	switch party := m.At(addr); party.Kind {
	case spec.Container:
		e = traffic.End{Kind: traffic.Job, Job: party.Job.Root().Identity()}
	case spec.Host:
		e = traffic.End{Kind: traffic.Host}
	case spec.OtherHost:
		e = traffic.End{Kind: traffic.Node, Prefix: model.HostPrefix(addr)}
	case spec.Outside:
		e = traffic.End{Kind: traffic.Outside, Prefix: model.HostPrefix(addr)}
	case spec.Unknown:
		return e, false
	}
	return e, !m.Vacant(addr) && !m.Doubtful[addr]
}

func (m *Meaning) underTrial() *spec.Evaluator {
	if m.trial == nil {
		m.trial = m.UnderTrial()
	}
	return m.trial
}

func (m *Meaning) denied(count tables.Count) inspect.DeniedFlow {
	d := inspect.DeniedFlow{
		File: m.File, Mode: m.Mode(),
		FromAddr: count.From, ToAddr: count.To, Port: count.Port.String(), Packets: count.Number,
	}
	if m.knows(count.From, count.Age) {
		d.From = m.At(count.From).String()
	}
	if m.knows(count.To, count.Age) {
		d.To = m.At(count.To).String()
	}
	if d.From != "" && d.To != "" {
		d.Domains = m.namesOf(count)
		attempt := m.AttemptBetween(count.From, count.To, count.Port)
		m.giveReason(&d, func(e *spec.Evaluator) string { return e.JudgeNew(attempt).Denial(m.Text) })
	}
	return d
}

func (m *Meaning) refused(client netip.Addr, name string) inspect.DeniedFlow {
	d := inspect.DeniedFlow{File: m.File, Mode: m.Mode(), From: m.At(client).String(), FromAddr: client, To: name, Port: inspect.LookupPort}
	m.giveReason(&d, func(e *spec.Evaluator) string {
		if e.At(client).MayLookUp(name) {
			return ""
		}
		return spec.Verdict{e.At(client).LookupRefusal()}.Denial(m.Text)
	})
	return d
}

// giveReason asks the enforced rules, and then those whose own mode is "audit".
func (m *Meaning) giveReason(d *inspect.DeniedFlow, reasonUnder func(*spec.Evaluator) string) {
	d.Reason = reasonUnder(m.Evaluator)
	if d.Reason != "" || len(m.Audited) == 0 {
		return
	}
	d.Reason = reasonUnder(m.underTrial())
	if d.Reason != "" {
		d.Mode = spec.Audit
	}
}
