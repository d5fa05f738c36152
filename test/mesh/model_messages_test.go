package mesh

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/wire"
)

// mostReported bounds the messages that a failure lists.
const mostReported = 12

// message is one that was sent: as a probe, or on a flow.
type message struct {
	path
	number     wire.Number
	flow       *flow
	fromServer bool
	// arrival is nil until it has reached the party that it was meant for.
	arrival *wire.Arrival
}

func (msg *message) hasArrived() bool { return msg.arrival != nil }

// ends returns who sent it, and for whom.
func (msg *message) ends() (sender, addressee *party) {
	if msg.fromServer {
		return msg.server, msg.client
	}
	return msg.client, msg.server
}

func (msg *message) String() string {
	if msg.flow == nil {
		return msg.path.String()
	}
	sender, _ := msg.ends()
	return fmt.Sprintf("a message of %s on the flow of step %d, %s", sender.name, msg.flow.step, msg.path)
}

// post numbers the messages in the order in which they are sent, and keeps the recent ones.
type post struct {
	log     wire.Log
	parties map[*wire.Station]*party

	// mu guards the rest, which the trickle uses while a step runs.
	mu sync.Mutex
	// recent starts with the message whose number is first.
	recent []*message
	first  wire.Number
}

func (p *post) register(who *party) {
	if p.parties == nil {
		p.parties = map[*wire.Station]*party{}
	}
	p.parties[who.station] = who
}

// record gives a message its number, just before it is sent.
func (p *post) record(msg *message) *message {
	p.mu.Lock()
	defer p.mu.Unlock()
	msg.number = p.first + wire.Number(len(p.recent))
	p.recent = append(p.recent, msg)
	return msg
}

// nextNumber stands for the present: every message from now on has that number or a later one.
func (p *post) nextNumber() wire.Number {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.first + wire.Number(len(p.recent))
}

// find returns nil for a message that has been forgotten.
func (p *post) find(number wire.Number) *message {
	p.mu.Lock()
	defer p.mu.Unlock()
	if number < p.first {
		return nil
	}
	return p.recent[number-p.first]
}

// forgetOldMessages bounds the memory of a long run. It keeps those of dozens of steps, and the
// policies that they and the open flows are judged by.
func (m *model) forgetOldMessages() {
	const kept = 50_000
	p := &m.post
	if surplus := len(p.recent) - kept; surplus > kept {
		p.recent = slices.Clone(p.recent[surplus:])
		p.first += wire.Number(surplus)
	}
	oldest := p.first
	for _, f := range m.flows {
		oldest = min(oldest, f.opening)
	}
	for _, n := range m.nodes {
		n.tenures = slices.DeleteFunc(n.tenures, func(t tenure) bool { return t.until <= oldest })
	}
}

// judgeArrivals ends the test if anything has arrived that should not have.
func (m *model) judgeArrivals() {
	m.T.Helper()
	breaches := map[string]bool{}
	for _, a := range m.post.log.Take() {
		msg, receiver := m.post.find(a.Number), m.post.parties[a.At]
		if msg == nil {
			continue
		}
		if _, addressee := msg.ends(); receiver == addressee {
			msg.arrival = &a
		}
		if !msg.mayReach(receiver, a.Port) {
			breaches[fmt.Sprintf("%s: reached port %d of %s from %s", msg, a.Port, receiver, a.Sender)] = true
		}
	}
	if list := slices.Sorted(maps.Keys(breaches)); len(list) > 0 {
		m.T.Fatalf("%d forbidden messages have arrived:\n  %s", len(list), strings.Join(list[:min(len(list), mostReported)], "\n  "))
	}
}

// mayReach judges a message by who really sent and received it. The receiver may be the heir of
// the party that it was meant for.
func (msg *message) mayReach(receiver *party, port int) bool {
	sender, addressee := msg.ends()
	if msg.number >= min(sender.closedSince, receiver.closedSince) {
		return false
	}
	mayOpen := func(c connection) bool { return c.verdictSince(msg.number) != forbiddenByAll }

	// asNew is the connection that the message would open if it were the first of one.
	asNew := msg.connection
	if msg.fromServer {
		asNew = msg.reversed(port)
	}
	asNew.server, asNew.port = receiver, port

	switch {
	case msg.isGossip():
		return mayOpen(asNew) || mayOpen(asNew.reversed(msg.route.ListeningPort))
	case msg.flow == nil || receiver != addressee:
		return mayOpen(asNew)
	case msg.flow.verdictSince(msg.number) != forbiddenByAll:
		return true
	case msg.flow.exposed:
		// If the kernel has forgotten the flow, the server's next packet may have opened one of its own.
		return mayOpen(msg.reversed(msg.flow.clientEnd.Port))
	}
	// The flow is forbidden. The server may still send a datagram where it could send any other, and
	// nothing limits what a host sends to its own containers. The client must not be heard again.
	fromOwnHost := sender.isHost() && sender.node == receiver.node
	return msg.fromServer && (msg.protocol == lab.UDP || fromOwnHost) && mayOpen(asNew)
}
