package member

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"os"
	"slices"
	"time"

	"nomad-bridge-cni/internal/feature/cluster"
	"nomad-bridge-cni/internal/model/cnierr"
)

const (
	// peersWait is how long a node that comes under a policy waits for the other nodes' lists. It is
	// less than a call waits for the agent.
	peersWait = 3 * time.Second
	// policyNotice is how long a call makes the node count as under a policy. By then the ledger tells.
	policyNotice = time.Minute
)

// call is a request that has come in on the network's socket, and whose caller is still connected.
type call struct {
	cluster.Request
	at time.Time
	// reply takes the one answer.
	reply    chan cluster.Reply
	answered bool
}

// callSocket is where the plugin's calls reach a member.
type callSocket struct {
	path     string
	listener *net.UnixListener
	// began gets each call, and ended gets it again once its caller has gone.
	began, ended chan *call
}

func newCallSocket(network string) *callSocket {
	return &callSocket{path: cluster.SocketPath(network), began: make(chan *call), ended: make(chan *call)}
}

// ensure listens, and does so anew if someone has deleted the socket's file. Only root can enter its directory.
func (s *callSocket) ensure(ctx context.Context) error {
	info, err := os.Stat(s.path)
	if s.listener != nil && err == nil && info.Mode().Type() == os.ModeSocket {
		return nil
	}
	s.close()
	if err := os.MkdirAll(cluster.StatusDir, 0o700); err != nil {
		return err
	}
	if err := os.RemoveAll(s.path); err != nil { // An agent that was killed has left its file.
		return err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: s.path})
	if err != nil {
		return err
	}
	s.listener = listener
	go s.accept(ctx, listener)
	return nil
}

func (s *callSocket) close() {
	if s.listener != nil {
		_ = s.listener.Close()
		s.listener = nil
	}
}

// accept closes the listener at the first error. That deletes its file, so ensure makes another.
func (s *callSocket) accept(ctx context.Context, listener *net.UnixListener) {
	defer listener.Close()
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go s.serve(ctx, conn)
	}
}

func (s *callSocket) serve(ctx context.Context, conn net.Conn) {
	defer conn.Close()
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer stop()

	c := &call{at: time.Now(), reply: make(chan cluster.Reply, 1)}
	if err := json.NewDecoder(conn).Decode(&c.Request); err != nil {
		return
	}
	hungUp := make(chan struct{})
	go func() {
		defer close(hungUp)
		_, _ = io.Copy(io.Discard, conn)
	}()

	send(ctx, s.began, c)
	select {
	case reply := <-c.reply:
		_ = json.NewEncoder(conn).Encode(reply) // It fails only if the caller has gone.
		<-hungUp
	case <-hungUp:
	}
	send(ctx, s.ended, c)
}

func (m *member) noteCall(c *call) {
	m.calls = slices.Insert(m.calls, 0, c)
	m.lastCallAt = time.Now()
	m.local.isRead = false
}

// noteCallEnded has the node's list made again, since the call's container may have failed.
func (m *member) noteCallEnded(c *call) {
	m.calls = slices.DeleteFunc(m.calls, func(other *call) bool { return other == c })
	m.local.isRead = false
}

// takeMoreCalls takes what else is waiting, so that one step serves a whole burst of calls.
func (m *member) takeMoreCalls(socket *callSocket) {
	for {
		select {
		case c := <-socket.began:
			m.noteCall(c)
		case c := <-socket.ended:
			m.noteCallEnded(c)
		default:
			return
		}
	}
}

// waitingCalls returns those that have no answer yet.
func (m *member) waitingCalls() []*call {
	return slices.DeleteFunc(slices.Clone(m.calls), func(c *call) bool { return c.answered })
}

// arrivals returns the containers whose ADD is under way, newest first.
func (m *member) arrivals() (arriving []cluster.Arrival) {
	for _, c := range m.calls {
		if c.Arrival != nil {
			arriving = append(arriving, *c.Arrival)
		}
	}
	return arriving
}

// answerCalls ends a step. If that has succeeded, it has written the node's list, has then read the
// other nodes', and has put those into force.
func (m *member) answerCalls() {
	for _, c := range m.waitingCalls() {
		if reply, ready := m.replyTo(c); ready {
			c.reply <- reply
			c.answered = true
		}
	}
}

// replyTo returns the answer to a call, unless that is worth waiting for.
func (m *member) replyTo(c *call) (reply cluster.Reply, ready bool) {
	if err := m.introductionErr(); err != nil {
		return cluster.Reply{Failure: cnierr.Message(problemOf(err))}, true
	}
	if c.Arrival != nil {
		if !m.hasWritten(*c.Arrival) {
			reply.Failure = "the container does not fit into this node's variable; run fewer jobs on the node"
		}
		return reply, true
	}

	for _, peer := range m.mesh.Peers {
		hasHeardOfPolicy := peer.HasList() && !peer.ListsWithoutPolicy
		if !hasHeardOfPolicy {
			reply.Silent = append(reply.Silent, peer.Name)
		}
	}
	awaitsVariable := !m.policyLookedAt && m.settings().PolicyVariable != ""
	complete := len(reply.Silent) == 0 && !awaitsVariable
	return reply, complete || time.Since(c.at) >= peersWait
}
