package spec

import (
	"fmt"
	"slices"
	"strings"
)

// Party is an endpoint with the rules that limit it.
type Party struct {
	Endpoint
	// Names are those by which the client of a connection may reach a server outside.
	Names []string
	// isolated means that "isolateNamespaces" applies to it.
	isolated bool
	// rules holds those that limit each Direction.
	rules [2][]*Rule
}

// Party looks up the rules that select an endpoint.
func (p *Policy) Party(e Endpoint) Party {
	party := Party{Endpoint: e, isolated: p.IsolateNamespaces && e.Kind == Container && e.Job.Identified()}
	if e.Kind != Container {
		return party
	}
	for i := range p.Rules {
		rule := &p.Rules[i]
		if !rule.Select.Matches(e.Job) {
			continue
		}
		for _, d := range Directions() {
			if rule.Limits(d) {
				party.rules[d] = append(party.rules[d], rule)
			}
		}
	}
	return party
}

// Reason is why one end of a connection agrees to it, or does not.
type Reason int

// The reasons. Those from NotListed on deny.
const (
	Unlimited Reason = iota
	FromHost
	Itself
	ToResolver
	Listed
	Elsewhere
	NotListed
	NameNotListed
	OtherNamespace
	NotKnown
	OtherNetwork
	MayBeContainer
	AddrNotTold
	MayBeNode
	MayRunElsewhere
)

// Consent is one end's answer.
type Consent struct {
	Direction Direction
	Reason    Reason
	// Rules holds the rule that has Entry if the reason is Listed, and otherwise all that limit this end.
	Rules []*Rule
	Entry *Entry
}

// Given reports whether this end agrees.
func (c Consent) Given() bool { return c.Reason < NotListed }

// consent returns p's answer to a peer. It passes each entry that names the peer to listed,
// which says whether the entry has the port in question.
func (p Party) consent(d Direction, peer Party, listed func(*Entry) bool) Consent {
	if d == Ingress && peer.Kind == Host {
		return Consent{Direction: d, Reason: FromHost}
	}
	if p.Kind == Unknown {
		return Consent{Direction: d, Reason: Elsewhere}
	}
	if p.Kind == Container && peer.Kind == Unknown {
		return Consent{Direction: d, Reason: NotKnown}
	}

	foreign := d == Ingress && p.isolated && peer.isolated && p.Job.Namespace != peer.Job.Namespace
	// Only a selector can name a container of another namespace.
	namesPeer := func(q Peer) bool { return (q.Kind.BySelector() || !foreign) && q.matches(d, peer) }
	for i, rule := range p.rules[d] {
		for j := range rule.Entries[d] {
			entry := &rule.Entries[d][j]
			if slices.ContainsFunc(entry.Peers, namesPeer) && listed(entry) {
				return Consent{d, Listed, p.rules[d][i : i+1], entry}
			}
		}
	}
	c := Consent{Direction: d, Rules: p.rules[d]}
	switch {
	case foreign:
		c.Reason = OtherNamespace
	case len(c.Rules) > 0:
		c.Reason = NotListed
	}
	return c
}

// Verdict holds the source's egress, and then the target's ingress.
type Verdict [2]Consent

// Allowed reports whether both ends agree.
func (v Verdict) Allowed() bool { return v[0].Given() && v[1].Given() }

// Judge decides a connection between two different containers or machines.
func Judge(from, to Party, port Port) Verdict {
	listed := func(e *Entry) bool { return e.Ports.Contains(port) }
	return Verdict{from.consent(Egress, to, listed), to.consent(Ingress, from, listed)}
}

// openPorts returns every port that Judge allows.
func openPorts(from, to Party) Ports {
	out := from.consentedPorts(Egress, to)
	if len(out) == 0 {
		return nil
	}
	return out.without(to.consentedPorts(Ingress, from).complement())
}

// consentedPorts returns every port for which p consents to a peer.
func (p Party) consentedPorts(d Direction, peer Party) Ports {
	var ports Ports
	collect := func(e *Entry) bool {
		ports = ports.union(e.Ports)
		return false // That keeps consent going through all the entries.
	}
	unlimited := p.consent(d, peer, collect).Given()
	if unlimited {
		return AllPorts()
	}
	return ports
}

// Explain puts the answer into words. text is the policy's, for the line numbers.
func (c Consent) Explain(text string) string {
	var limits []string
	for _, rule := range c.Rules {
		limits = append(limits, cite(text, rule, rule.Offset))
	}
	switch c.Reason {
	case Itself:
		return "a container may always connect to itself"
	case ToResolver:
		return "a container may always ask the agent's resolver"
	case FromHost:
		return "the host may always connect in"
	case Listed:
		return "listed by " + cite(text, c.Rules[0], c.Entry.Offset)
	case NotListed:
		return "not listed by " + strings.Join(limits, " or ")
	case NameNotListed:
		return "neither the name nor the host's port 53 is listed by " + strings.Join(limits, " or ")
	case OtherNamespace:
		return `"isolateNamespaces" refuses another namespace, and no ingress entry names the client by a selector for this port`
	case NotKnown:
		return "the other end is an address for which its node has published no container"
	case OtherNetwork:
		return "only a container of the cluster network may connect to its other nodes"
	case MayBeContainer:
		return "the client's node has not confirmed this node's addresses, so this may be any of its containers; start its agent"
	case AddrNotTold:
		return "other nodes have not been told of this address, so the client may be any of their containers; start this node's agent"
	case MayBeNode:
		return "this node has lost its list of the other nodes, so the target may be any of them; start its agent"
	case MayRunElsewhere:
		return "the other job does not run on this node, which has lost its list of the other nodes and refuses their containers; start its agent"
	case Elsewhere:
		return "its own node decides"
	default:
		return "no rule limits it"
	}
}

// Denial says why the connection is denied. text is as for Explain.
func (v Verdict) Denial(text string) string {
	var reasons []string
	for _, c := range v {
		if !c.Given() {
			reasons = append(reasons, c.Direction.String()+": "+c.Explain(text))
		}
	}
	return strings.Join(reasons, "; ")
}

// Admits says who may connect to a port of a container, or returns "" if anyone may. text
// is as for Explain.
func (p Party) Admits(port Port, text string) string {
	var limits, peers []string
	anyone := len(p.rules[Ingress]) == 0
	for _, rule := range p.rules[Ingress] {
		limits = append(limits, cite(text, rule, rule.Offset))
		for _, entry := range rule.Entries[Ingress] {
			if !entry.Ports.Contains(port) {
				continue
			}
			for _, peer := range entry.Peers {
				anyone = anyone || peer.Kind == AnyPeer
				if words := peer.clientWords(); words != "" {
					peers = append(peers, words)
				}
			}
		}
	}
	switch {
	case anyone && p.isolated:
		return `"isolateNamespaces" closes it to containers of other namespaces, unless an ingress entry names them`
	case anyone:
		return ""
	}
	return "under " + strings.Join(limits, " and ") + " it is closed to all but: " + strings.Join(append(peers, "the host"), "; ")
}

func cite(text string, rule *Rule, at Offset) string {
	line, _ := at.In(text)
	if rule.Name == "" {
		return fmt.Sprintf("the rule at line %d", line)
	}
	return fmt.Sprintf("rule %q (line %d)", rule.Name, line)
}
