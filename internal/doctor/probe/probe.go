// Package probe sends real packets, and says what came back. It sends no payload to a
// service: a TCP connection is closed as soon as it is made.
package probe

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"nomad-bridge-cni/internal/sandbox"
)

// Patience is how long a probe waits. TCP and neighbour discovery each repeat a lost
// packet after a second, so one loss of either does not count as silence.
const Patience = 2500 * time.Millisecond

// Kind is what a probe sends.
type Kind int

// The kinds.
const (
	// Connect is a TCP handshake.
	Connect Kind = iota
	// Ping is a small ICMP echo request.
	Ping
	// FullPing is one as large as the route allows, which may not be fragmented.
	FullPing
)

// Probe is one path to try.
type Probe struct {
	Kind Kind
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

// Run makes the probes, and returns their outcomes in order. They wait side by side, so
// some thousands of them take hardly longer than Patience.
func Run(ctx context.Context, probes []Probe) []Outcome {
	var limit syscall.Rlimit
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) // without it they run one by one
	const most = 8192                                    // well within the ephemeral ports
	sockets := make(chan struct{}, max(1, min(limit.Cur/2, most)))
	outcomes := make([]Outcome, len(probes))
	var wg sync.WaitGroup
	for i, p := range probes {
		sockets <- struct{}{}
		wg.Go(func() {
			defer func() { <-sockets }()
			ctx, cancel := context.WithTimeout(ctx, Patience)
			defer cancel()
			if p.Kind == Connect {
				outcomes[i] = connect(ctx, p.To)
			} else {
				outcomes[i] = ping(ctx, p)
			}
		})
	}
	wg.Wait()
	return outcomes
}

func connect(ctx context.Context, to netip.AddrPort) Outcome {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", to.String())
	if err != nil {
		return failure(err)
	}
	_ = conn.Close() // nothing was written
	return Outcome{Result: Answered}
}

// failure tells what an error says about the path from one that is the prober's own.
func failure(err error) Outcome {
	errno, _ := errors.AsType[syscall.Errno](err)
	switch errno {
	case syscall.ECONNREFUSED, syscall.ECONNRESET:
		return Outcome{Result: Refused}
	case syscall.EHOSTUNREACH, syscall.ENETUNREACH, syscall.ENETDOWN, syscall.EHOSTDOWN, syscall.EMSGSIZE,
		syscall.EACCES, syscall.EPERM, syscall.EINVAL: // the last three are a firewall's, or a route's that drops
		return Outcome{Result: Silent, Reason: errno}
	default:
		if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
			return Outcome{Result: Silent}
		}
		return Outcome{Err: err}
	}
}
