package serve

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"nomad-bridge-cni/internal/core/duty"
	"nomad-bridge-cni/internal/core/metrics"
	"nomad-bridge-cni/internal/core/reconcile"
	"nomad-bridge-cni/internal/feature/services"
	"nomad-bridge-cni/internal/feature/services/catalog"
	"nomad-bridge-cni/internal/feature/services/resolver"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/fdstore"
	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/linux/resolvconf"
	"nomad-bridge-cni/internal/model"
)

var (
	_ duty.EarlyBringer    = Feature{}
	_ metrics.LiveMeasurer = Feature{}
)

// EarlyDuties implements duty.EarlyBringer. Running containers wait for their answers while the agent starts.
func (f Feature) EarlyDuties(a duty.Agent) []duty.Duty {
	n := f.nameserver
	n.agent = a
	n.keeper = f.keeper
	n.networks.store = a.Store
	n.server = resolver.New(resolver.Sources{
		Services:   n.services,
		Judges:     reconcile.Implementing[model.LookupJudge](a.Features),
		IsLocal:    hostnet.IsLocal,
		ResolvConf: resolvconf.Host,
		Sockets:    fdstore.Open(),
		Log:        a.Log,
	})
	reloads := duty.Reloads()
	return []duty.Duty{
		func(ctx context.Context) error { return n.run(ctx, reloads) },
		followConfig(a, n.takeSettings, func(context.Context) { n.retired.Store(true) }),
	}
}

// LiveMetrics implements metrics.LiveMeasurer.
func (f Feature) LiveMetrics(ctx context.Context) []*metrics.Family {
	return f.nameserver.server.Metrics(ctx)
}

// nameserver runs the resolver on the gateways that the ledger asks for. It takes no lock of the host's.
type nameserver struct {
	agent  duty.Agent
	keeper *Keeper
	server *resolver.Server
	// retired means that no conflist has the key any more, though containers may still ask.
	retired atomic.Bool

	mu       sync.Mutex
	networks askingNetworks
	// settings are the latest that the operator's files have had, or nil. The resolver uses them at once, although
	// a stored network gets them only at its next ADD.
	settings *services.Settings
	// fault is the last that was logged.
	fault   string
	stopped bool
}

func (n *nameserver) run(ctx context.Context, reloads <-chan struct{}) error {
	status := statusSocket{log: n.agent.Log, status: func() services.ResolverStatus { return n.update(false) }}
	pace.Runner{Wake: reloads, Period: n.agent.Interval}.Run(ctx, func(bool) pace.Next {
		faults := n.update(true).Faults
		status.ensure()
		if len(faults) > 0 {
			return pace.Next{Due: time.Now().Add(time.Second)}
		}
		return pace.Next{}
	})
	status.close()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.stopped = true
	n.server.Stop()
	return nil
}

// takeSettings is the task that passes each new configuration on.
func (n *nameserver) takeSettings(_ context.Context, config services.Config) error {
	n.retired.Store(false)
	n.mu.Lock()
	n.settings = &config.Settings
	n.mu.Unlock()
	n.update(false)
	return nil
}

// services returns the services for which the resolver answers. Once the key is removed it returns an empty view that is
// complete, so that their names get NXDOMAIN and not SERVFAIL. Running containers still search that domain first.
func (n *nameserver) services() *catalog.View {
	if n.retired.Load() {
		return noServices()
	}
	return n.keeper.View()
}

var noServices = sync.OnceValue(func() *catalog.View {
	view := &catalog.View{}
	view.SetComplete(true)
	return view
})

// update brings the resolver in line with the ledger. With thorough it also notices containers that have gone.
func (n *nameserver) update(thorough bool) services.ResolverStatus {
	n.mu.Lock()
	defer n.mu.Unlock()
	status := services.ResolverStatus{}
	if n.stopped {
		return status
	}
	networks := n.networks.read(thorough)

	var errs []error
	faults := n.server.Configure(n.configFor(networks))
	status.Faults = map[netip.Addr]string{}
	for _, gateway := range slices.SortedFunc(maps.Keys(faults), netip.Addr.Compare) {
		if err := faults[gateway]; err != nil {
			status.Faults[gateway] = err.Error()
			errs = append(errs, err)
		} else {
			status.Listening = append(status.Listening, gateway)
		}
	}
	n.report(errors.Join(errs...))
	return status
}

// configFor returns the resolver's configuration. The stored networks must come first, since the first network's upstreams count.
func (n *nameserver) configFor(networks []model.Network) resolver.Config {
	config := resolver.Config{Gateways: services.Nameservers(networks)}
	if len(networks) == 0 {
		return config
	}
	for _, network := range networks {
		config.Domains = model.Union(config.Domains, network.Nameserver.Domain)
	}
	config.Upstreams = networks[0].Nameserver.Upstreams
	if n.settings != nil {
		config.Domains = model.Union(config.Domains, n.settings.Domain)
		config.Upstreams = n.settings.Upstreams
	}
	return config
}

// report needs n.mu.
func (n *nameserver) report(fault error) {
	text := fmt.Sprint(fault)
	if fault != nil && text != n.fault {
		n.agent.Log.Warn("cannot answer DNS queries", "error", fault)
	}
	n.fault = text
	n.agent.SetHealth("resolver", fault)
}
