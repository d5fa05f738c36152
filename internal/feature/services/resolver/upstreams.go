package resolver

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/miekg/dns"

	"nomad-bridge-cni/internal/linux/resolvconf"
	"nomad-bridge-cni/internal/linux/textfile"
	"nomad-bridge-cni/internal/model"
)

const (
	// rereadTime is how old the list of the host's resolvers may be.
	rereadTime = time.Second
	// probeTime is how long a server has to answer a probe.
	probeTime = 2 * time.Second
)

// probeQuestion is one that a resolver answers without asking others (RFC 6761). Any response will do.
var probeQuestion = question{name: "localhost.", recordType: dns.TypeA}

// upstreams knows which servers to ask, and in which order.
//
// Only a probe can declare a server dead. Its silence on a client's query proves nothing, since any client can
// ask for a name whose own servers are dead, and a later server may not know the first one's private names.
type upstreams struct {
	exchanger
	resolvConf string

	mu     sync.Mutex
	ofHost []netip.AddrPort
	readAt time.Time
	// dead has the servers that have failed their last probe, and probing those that are having one.
	dead, probing map[netip.AddrPort]bool
}

func newUpstreams(resolvConf string) *upstreams {
	return &upstreams{resolvConf: resolvConf, dead: map[netip.AddrPort]bool{}, probing: map[netip.AddrPort]bool{}}
}

// inOrder returns the servers in the operator's order, but the dead ones last. It leaves out the resolver itself.
func (u *upstreams) inOrder(ctx context.Context, config *Config) []netip.AddrPort {
	u.mu.Lock()
	defer u.mu.Unlock()
	servers := config.Upstreams
	if len(servers) == 0 {
		servers = u.hostResolvers()
	}
	var first, last []netip.AddrPort
	for _, server := range servers {
		switch {
		case server.Port() == model.DNSPort && config.listensOn(server.Addr()):
		case u.dead[server]:
			u.probe(ctx, server)
			last = append(last, server)
		default:
			first = append(first, server)
		}
	}
	return slices.Concat(first, last)
}

// suspect has a server probed that has left a query unanswered.
func (u *upstreams) suspect(ctx context.Context, server netip.AddrPort) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.probe(ctx, server)
}

// probe starts one in the background, unless the server has had one within probeTime. It needs u.mu.
func (u *upstreams) probe(ctx context.Context, server netip.AddrPort) {
	if u.probing[server] {
		return
	}
	u.probing[server] = true
	go func() {
		ctx, cancel := context.WithTimeout(ctx, probeTime)
		defer cancel()
		answers := u.exchange(ctx, server, probeQuestion) != nil
		u.mu.Lock()
		u.dead[server] = !answers
		u.mu.Unlock()

		<-ctx.Done()
		u.mu.Lock()
		delete(u.probing, server)
		u.mu.Unlock()
	}()
}

// hostResolvers needs u.mu. While the file names no server, as it may while it is being written, the last list
// holds. Without one, libc asks the loopback address.
func (u *upstreams) hostResolvers() []netip.AddrPort {
	if time.Since(u.readAt) > rereadTime {
		u.readAt = time.Now()
		if listed := readResolvers(u.resolvConf); len(listed) > 0 {
			u.ofHost = listed
		}
	}
	if len(u.ofHost) == 0 {
		return []netip.AddrPort{netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), model.DNSPort)}
	}
	return u.ofHost
}

func readResolvers(path string) (servers []netip.AddrPort) {
	text, _ := textfile.Read(path) // A file that cannot be read names none.
	for _, written := range resolvconf.Parse(string(text)).Nameservers {
		if addr, err := netip.ParseAddr(written); err == nil {
			servers = model.Union(servers, netip.AddrPortFrom(addr.Unmap(), model.DNSPort))
		}
	}
	return servers
}
