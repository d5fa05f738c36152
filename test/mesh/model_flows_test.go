package mesh

import (
	"net/netip"
	"slices"
	"time"

	"nomad-bridge-cni/test/lab"
	"nomad-bridge-cni/test/oracle"
	"nomad-bridge-cni/test/wire"
)

const (
	openFlows = 16
	// longestSilence is well below the 30 s after which the kernel may forget a UDP flow.
	longestSilence = 20 * time.Second
)

// flow is a TCP connection or a UDP flow that stays open from step to step, and on which both ends send.
type flow struct {
	path
	clientEnd *wire.Flow
	serverEnd func(wire.Number)
	// seenAs is the client's address as the server sees it. Masquerading may have chosen any of a node's.
	seenAs netip.Addr
	// opening is its first message, and step the one in which that was sent.
	opening wire.Number
	step    int
	// checked is when both ends last spoke.
	checked time.Time
	// exposed says that it has met a fault that may cost traffic, or that the kernel may have forgotten it.
	exposed bool
}

// verdictSince also asks the node of a host that uses a mapped port. Before a policy came, its
// containers had the host's address there, so only that node can tell whose flow it is.
func (f *flow) verdictSince(sent wire.Number) verdict {
	if f.client.isHost() && f.isMapped() {
		return f.verdictOf(f.nodes(), sent)
	}
	return f.connection.verdictSince(sent)
}

// openFlows replaces the flows that have been closed, on random paths that must work.
func (m *model) openFlows() {
	// A host would answer UDP from whichever of its addresses its routes prefer.
	paths := slices.DeleteFunc(slices.Clone(m.probed), func(p path) bool {
		return !m.mustWork(p) || p.isGossip() || (p.server.isHost() && p.protocol == lab.UDP)
	})
	for len(paths) > 0 && len(m.flows) < openFlows {
		p := oracle.OneOf(m.chance, paths...)
		// A flow between two listening ports would be the same one if it came again, so a pair has only one.
		pair := [2]*party{p.client, p.server}
		betweenContainers := p.client.isContainer() && p.server.isContainer() && p.client != p.server
		if betweenContainers && p.protocol == lab.UDP && p.port == lab.Port && !m.pairsUsed[pair] {
			m.pairsUsed[pair] = true
			p.route.ListeningPort = otherPort
		}
		m.openFlow(p)
	}
}

func (m *model) openFlow(p path) {
	f := &flow{path: p, opening: m.post.nextNumber(), step: len(m.history), checked: time.Now()}
	m.await(func() (err error) {
		f.clientEnd, err = wire.Open(p.route, time.Second)
		return err
	})
	arrival := m.deliver(f, false).arrival
	f.serverEnd = arrival.Reply
	sender, err := netip.ParseAddrPort(arrival.Sender)
	m.Must(err)
	f.seenAs = sender.Addr().Unmap()
	m.flows = append(m.flows, f)
}

// checkFlows has both ends of each flow speak, and leaves to chance which is first. An allowed flow
// must carry both messages. A forbidden one gets a second turn, in case the first has opened a way back.
func (m *model) checkFlows() {
	m.flows = slices.DeleteFunc(m.flows, func(f *flow) (over bool) {
		f.exposed = f.exposed || time.Since(f.checked) > longestSilence
		f.checked = time.Now()
		serverFirst := m.chance.IntN(2) == 0
		hasLostAnEnd := f.client.isClosed() || f.server.isClosed()
		mustSurvive := !hasLostAnEnd && !f.exposed && f.verdictSince(f.opening) == allowedByAll
		if mustSurvive {
			m.deliver(f, serverFirst)
			m.deliver(f, !serverFirst)
			m.counts["exchanges on open flows"]++
			// Some make room for flows of the newer jobs.
			over = m.chance.IntN(20) == 0
		} else {
			for _, fromServer := range []bool{serverFirst, !serverFirst, serverFirst, !serverFirst} {
				m.speak(f, fromServer)
			}
			forbidden := f.verdictSince(m.post.nextNumber()) == forbiddenByAll
			if forbidden {
				m.counts["flows that had to end"]++
			}
			over = hasLostAnEnd || forbidden || m.isSound()
		}
		if over {
			m.closing = append(m.closing, f)
		}
		return over
	})
}

// closeFlows closes those that were over at the last check, and have had time to show it.
func (m *model) closeFlows() {
	for _, f := range m.closing {
		f.clientEnd.Close()
	}
	m.closing = nil
}

// exposeFlows notes that a node's flows need not survive.
func (m *model) exposeFlows(n *member) {
	for _, f := range m.flows {
		f.exposed = f.exposed || slices.Contains(f.nodes(), n)
	}
}

// speak sends one message from one end.
func (m *model) speak(f *flow, fromServer bool) *message {
	msg := m.post.record(&message{path: f.path, flow: f, fromServer: fromServer})
	if fromServer {
		f.serverEnd(msg.number)
	} else {
		f.clientEnd.Send(msg.number)
	}
	return msg
}

// deliver has one end speak until it is heard, and returns the message that was.
func (m *model) deliver(f *flow, fromServer bool) (heard *message) {
	sent, retry := []*message{m.speak(f, fromServer)}, newPacer()
	m.await(func() error {
		if i := slices.IndexFunc(sent, (*message).hasArrived); i >= 0 {
			heard = sent[i]
			return nil
		}
		if retry.isDue() {
			sent = append(sent, m.speak(f, fromServer))
		}
		return missing("allowed flow is dead", sent[:1])
	})
	return heard
}
