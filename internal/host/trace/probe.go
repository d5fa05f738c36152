// Package probe sends real packets, and says what came back. It sends no payload to a
// service: a TCP connection is closed as soon as it is made.
//
// All probes are started from one thread and then waited for together. Each is judged by
// what the kernel holds for its socket, so an answer counts however late a busy host lets
// this process look.
package trace

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/host/sandbox"
)

// A probe is given up after so many intervals, and a ping is repeated in each. TCP and
// neighbour discovery repeat a lost packet after a second, so one loss of either does
// not count as silence.
const (
	interval  = 600 * time.Millisecond
	intervals = 4
)

// ProbeKind is what a probe sends.
type ProbeKind int

// The kinds.
const (
	// Connect is a TCP handshake.
	Connect ProbeKind = iota
	// Ping is a small ICMP echo request.
	Ping
	// FullPing is one as large as the route allows, which may not be fragmented.
	FullPing
)

// Probe is one path to try.
type Probe struct {
	Kind ProbeKind
	// From is the namespace to send from, or nil for the host.
	From *sandbox.Netns
	// To has no port for a ping.
	To netip.AddrPort
}

// Result is what came of a probe.
type Result string

// The results of a probe that was sent.
const (
	Answered Result = "answered"
	// Refused means that a reset came back.
	Refused Result = "refused"
	// Silent means no answer, or a report that there is no way.
	Silent Result = "silent"
)

// Outcome is a Result with what else is known of it.
type Outcome struct {
	Result Result
	// Size is that of a ping's IP packet.
	Size int
	// Reason is the kernel's, if it gave one for a Silent probe.
	Reason error
	// Err is why the probe could not be made. The rest then says nothing.
	Err error
}

// attempt is a probe under way. It has ended once it has a Result or an Err.
type attempt struct {
	Probe
	Outcome
	socket int
	// echo is a ping's request.
	echo []byte
}

func (a *attempt) ended() bool { return a.Result != "" || a.Err != nil }

// Send makes the probes, and returns their outcomes in order. Some thousands of them wait
// side by side, and so take hardly longer than one.
func Send(ctx context.Context, probes []Probe) []Outcome {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // without it they run one by one
	const most = 8192                              // well within the ephemeral ports
	outcomes := make([]Outcome, 0, len(probes))
	for batch := range slices.Chunk(probes, int(max(1, min(limit.Cur/2, most)))) {
		attempts := make([]*attempt, len(batch))
		for i, p := range batch {
			attempts[i] = &attempt{Probe: p, socket: -1}
			if attempts[i].Err = context.Cause(ctx); attempts[i].Err == nil {
				attempts[i].start()
			}
		}
		await(ctx, slices.Clone(attempts))
		for _, a := range attempts {
			outcomes = append(outcomes, a.Outcome)
		}
	}
	return outcomes
}

// start opens the socket, and sends the first packet.
func (a *attempt) start() {
	domain, to := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: a.To.Addr().As16(), Port: int(a.To.Port())})
	if a.To.Addr().Is4() {
		domain, to = unix.AF_INET, &unix.SockaddrInet4{Addr: a.To.Addr().As4(), Port: int(a.To.Port())}
	}
	kind, protocol := unix.SOCK_STREAM, unix.IPPROTO_TCP
	if a.Kind != Connect {
		kind, protocol = unix.SOCK_RAW, a.icmp().protocol
	}
	open := func() (err error) {
		a.socket, err = unix.Socket(domain, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
		return err
	}
	var err error
	if a.From == nil {
		err = open()
	} else {
		err = a.From.Do(open)
	}
	if err != nil {
		a.Err = fmt.Errorf("open a socket: %w", err)
	} else if err := unix.Connect(a.socket, to); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		a.fail(err)
	} else if a.Kind != Connect {
		a.startPing()
	}
}

// await ends every attempt, and closes its socket.
func await(ctx context.Context, pending []*attempt) {
	for round := range intervals {
		for _, a := range pending {
			if round > 0 && a.Kind != Connect {
				a.sendPing()
			}
		}
		// The last look is taken after the time is up.
		for deadline, last := time.Now().Add(interval), false; !last && ctx.Err() == nil; {
			last = time.Until(deadline) <= 0
			if pending = look(pending, max(0, time.Until(deadline))); len(pending) == 0 {
				return
			}
		}
	}
	for _, a := range pending {
		a.Result = Silent
	}
	look(pending, 0)
}

// look waits until a socket has news, takes in all that there is, and returns the
// attempts that go on. It closes the others.
func look(pending []*attempt, wait time.Duration) []*attempt {
	sockets := make([]unix.PollFd, len(pending))
	for i, a := range pending {
		if sockets[i] = (unix.PollFd{Fd: int32(a.socket), Events: unix.POLLIN}); a.Kind == Connect {
			sockets[i].Events = unix.POLLOUT
		}
		if a.ended() {
			wait = 0
		}
	}
	var err error = unix.EINTR
	for errors.Is(err, unix.EINTR) {
		_, err = unix.Poll(sockets, int((wait + time.Millisecond - 1).Milliseconds()))
	}
	for i, a := range pending {
		switch {
		case a.ended():
		case err != nil:
			a.Err = fmt.Errorf("wait for answers: %w", err)
		case sockets[i].Revents == 0:
		case a.Kind == Connect:
			a.finishHandshake()
		default:
			a.readReplies()
		}
		if a.ended() && a.socket >= 0 {
			_ = unix.Close(a.socket) // nothing was written to a service
		}
	}
	return slices.DeleteFunc(pending, (*attempt).ended)
}

func (a *attempt) finishHandshake() {
	code, err := unix.GetsockoptInt(a.socket, unix.SOL_SOCKET, unix.SO_ERROR)
	// These two errors come after the handshake, from a server that has hung up already.
	if errno := unix.Errno(code); err != nil {
		a.Err = err
	} else if errno == 0 || errno == unix.ECONNRESET || errno == unix.EPIPE {
		a.Result = Answered
	} else {
		a.fail(errno)
	}
}

// fail tells an error that says something about the path from one that is our own.
func (a *attempt) fail(err error) {
	switch errno, _ := errors.AsType[unix.Errno](err); errno {
	case unix.ECONNREFUSED:
		a.Result = Refused
	case unix.EHOSTUNREACH, unix.ENETUNREACH, unix.ENETDOWN, unix.EHOSTDOWN, unix.EMSGSIZE, unix.ETIMEDOUT, unix.ENOPROTOOPT,
		unix.EACCES, unix.EPERM, unix.EINVAL: // the last three are a firewall's, or a route's that drops
		a.Result, a.Reason = Silent, errno
	default:
		a.Err = err
	}
}
