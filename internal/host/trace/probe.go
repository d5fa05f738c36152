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
	"nomad-bridge-cni/internal/model"
)

// A probe is given up after four intervals, and a ping is repeated in each. TCP and
// neighbour discovery repeat a lost packet after a second, so one loss of either does
// not count as silence.
const (
	interval  = 600 * time.Millisecond
	intervals = 4
)

// ProbeKind is what a probe sends.
type ProbeKind int

// The kinds of probe.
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
	// Limit, if not 0, bounds the size of a FullPing.
	Limit int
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

// Send sends the probes, and returns their outcomes in order. It sends no payload to a service:
// a TCP connection is closed as soon as it is made.
//
// All probes are started from one thread and then waited for together, so some thousands take
// hardly longer than one. Each is judged by what the kernel holds for its socket, so an answer
// counts however late a busy host lets this process look.
func Send(ctx context.Context, probes []Probe) []Outcome {
	outcomes := make([]Outcome, 0, len(probes))
	for batch := range slices.Chunk(probes, batchSize()) {
		attempts := make([]*attempt, len(batch))
		for i, p := range batch {
			a := &attempt{Probe: p, socket: -1}
			a.Err = context.Cause(ctx)
			if a.Err == nil {
				a.start()
			}
			attempts[i] = a
		}
		await(ctx, slices.Clone(attempts))
		for _, a := range attempts {
			outcomes = append(outcomes, a.Outcome)
		}
	}
	return outcomes
}

// batchSize returns how many sockets may be open at once.
func batchSize() int {
	const most = 8192 // This is well within the range of ephemeral ports.
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) // If this fails, the probes run one by one.
	return int(max(1, min(limit.Cur/2, most)))
}

// start opens the socket, and sends the first packet.
func (a *attempt) start() {
	if err := a.openSocket(); err != nil {
		a.Err = fmt.Errorf("open a socket: %w", err)
		return
	}
	err := unix.Connect(a.socket, sockaddrOf(a.To))
	if err != nil && !errors.Is(err, unix.EINPROGRESS) {
		a.fail(err)
		return
	}
	if a.Kind != Connect {
		a.startPing()
	}
}

// openSocket opens it in the namespace that the probe is sent from.
func (a *attempt) openSocket() error {
	domain := addressFamily(model.FamilyOf(a.To.Addr()))
	kind, protocol := unix.SOCK_STREAM, unix.IPPROTO_TCP
	if a.Kind != Connect {
		kind = unix.SOCK_RAW
		protocol = a.icmp().protocol
	}
	open := func() (err error) {
		a.socket, err = unix.Socket(domain, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
		return err
	}
	if a.From == nil {
		return open()
	}
	return a.From.Do(open)
}

func sockaddrOf(to netip.AddrPort) unix.Sockaddr {
	if to.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: to.Addr().As4(), Port: int(to.Port())}
	}
	return &unix.SockaddrInet6{Addr: to.Addr().As16(), Port: int(to.Port())}
}

// await ends every attempt, and closes its socket.
func await(ctx context.Context, pending []*attempt) {
	for round := range intervals {
		for _, a := range pending {
			if round > 0 && a.Kind != Connect {
				a.sendPing()
			}
		}
		pending = awaitInterval(ctx, pending)
		if len(pending) == 0 {
			return
		}
	}
	for _, a := range pending {
		a.Result = Silent
	}
	poll(pending, 0)
}

// awaitInterval returns the attempts that have no answer after one interval. It polls once more
// after the time is up, so that an answer counts even if this process was held up.
func awaitInterval(ctx context.Context, pending []*attempt) []*attempt {
	deadline := time.Now().Add(interval)
	for ctx.Err() == nil {
		left := max(0, time.Until(deadline))
		pending = poll(pending, left)
		if len(pending) == 0 || left == 0 {
			break
		}
	}
	return pending
}

// poll waits until a socket is ready, reads every one that is, and returns the attempts that
// go on. It closes the sockets of the others.
func poll(pending []*attempt, wait time.Duration) []*attempt {
	sockets := make([]unix.PollFd, len(pending))
	for i, a := range pending {
		sockets[i] = unix.PollFd{Fd: int32(a.socket), Events: unix.POLLIN}
		if a.Kind == Connect {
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
			_ = unix.Close(a.socket) // No data was written, so none can be lost.
		}
	}
	return slices.DeleteFunc(pending, (*attempt).ended)
}

func (a *attempt) finishHandshake() {
	code, err := unix.GetsockoptInt(a.socket, unix.SOL_SOCKET, unix.SO_ERROR)
	if err != nil {
		a.Err = err
		return
	}
	errno := unix.Errno(code)
	// These two errors come after the handshake, from a server that has hung up already.
	if errno == 0 || errno == unix.ECONNRESET || errno == unix.EPIPE {
		a.Result = Answered
		return
	}
	a.fail(errno)
}

// fail tells an error that says something about the path from one that is our own.
func (a *attempt) fail(err error) {
	switch errno, _ := errors.AsType[unix.Errno](err); errno {
	case unix.ECONNREFUSED:
		a.Result = Refused
	case unix.EHOSTUNREACH, unix.ENETUNREACH, unix.ENETDOWN, unix.EHOSTDOWN, unix.EMSGSIZE, unix.ETIMEDOUT, unix.ENOPROTOOPT,
		unix.EACCES, unix.EPERM, unix.EINVAL: // These three come from a firewall, or from a route that drops.
		a.Result, a.Reason = Silent, errno
	default:
		a.Err = err
	}
}
