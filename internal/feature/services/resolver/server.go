package resolver

import (
	"context"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/linux/fdstore"
	"nomad-bridge-cni/internal/model"
)

// drainTime is how long a server that stops still waits for upstreams. New queries wait for as long.
const drainTime = 2 * time.Second

// Config is what a server does.
type Config struct {
	// Gateways are where it listens, and whom it answers there besides the host.
	Gateways []model.Gateway
	// Domains each have all services. There are several while containers run that were given an earlier one.
	Domains []string
	// Upstreams is empty for the host's own resolvers.
	Upstreams []netip.AddrPort
}

func (c *Config) listensOn(addr netip.Addr) bool {
	return slices.ContainsFunc(c.Gateways, func(g model.Gateway) bool { return g.Addr == addr })
}

// Sources are what a server depends on.
type Sources struct {
	// Services is called for each query in the services' domain.
	Services func() *catalog.View
	Judges   []model.LookupJudge
	// IsLocal reports whether an address is the host's own.
	IsLocal func(netip.Addr) bool
	// ResolvConf is the file that names the host's resolvers.
	ResolvConf string
	Sockets    *fdstore.Store
	Log        *slog.Logger
}

// Server is the resolver. Configure and Stop must not be called concurrently.
type Server struct {
	sources   Sources
	config    atomic.Pointer[Config]
	listeners map[endpoint]*listener
	// closing counts the listeners that are finishing their queries.
	closing sync.WaitGroup
	// lookups is the context of all work for which a client waits.
	lookups      context.Context
	abortLookups context.CancelFunc

	forwarder forwarder
	clients   clients
	counts    counts
}

// New returns a server that listens nowhere yet.
func New(sources Sources) *Server {
	s := &Server{sources: sources, listeners: map[endpoint]*listener{}}
	s.lookups, s.abortLookups = context.WithCancel(context.Background())
	s.forwarder.upstreams = newUpstreams(sources.ResolvConf)
	s.config.Store(&Config{})
	return s
}

// Configure opens and closes sockets as the configuration says. It returns, for each gateway, why the server does
// not listen there, or nil. The next call tries those again.
func (s *Server) Configure(config Config) map[netip.Addr]error {
	s.config.Store(&config)
	for at, l := range s.listeners {
		if !config.listensOn(at.Addr()) {
			s.warn("cannot take a socket back from systemd", s.sources.Sockets.Remove(at.storedName()))
			s.close(l)
		}
	}
	faults := map[netip.Addr]error{}
	for _, gateway := range config.Gateways {
		faults[gateway.Addr] = s.listenOn(gateway.Addr)
	}
	s.warn("cannot take a socket back from systemd", s.sources.Sockets.RemoveUntaken())
	return faults
}

// Stop answers the queries that have been read, and closes the sockets. systemd keeps its copies.
func (s *Server) Stop() {
	for _, l := range s.listeners {
		s.close(l)
	}
	abort := time.AfterFunc(drainTime, s.abortLookups)
	defer abort.Stop()
	s.closing.Wait()
}

func (s *Server) warn(what string, err error) {
	if err != nil {
		s.sources.Log.Warn(what, "error", err)
	}
}
