package model

import (
	"context"
	"net/netip"
	"time"
)

// ResolverMark is the SO_MARK of the sockets on which the agent's resolver listens. By it a rule can tell
// them from another program's on the same port.
const ResolverMark uint32 = 0x50

// LookupJudge is a feature with a say in which names the resolver looks up for a container, and that
// hears of the answers. Names are in lower case, and have no final dot. It is safe for concurrent use.
type LookupJudge interface {
	// MayLookUp reports whether a client's question may go upstream. at is the address that it has asked.
	MayLookUp(client, at netip.Addr, name string) bool
	// Resolved is called before the client gets an upstream's answer. name is that of the question, and addrs
	// are at the end of its chain of CNAMEs. It returns once the client can connect to those that it may.
	Resolved(ctx context.Context, client netip.Addr, name string, addrs []netip.Addr, ttl time.Duration) error
}
