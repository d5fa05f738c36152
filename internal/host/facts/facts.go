// Package facts answers a plan's questions by looking at this host.
package facts

import (
	"context"
	"net/netip"

	"nomad-bridge-cni/internal/host/firewall/iptables"
	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/linux/sysctl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/plan"
)

// For returns the facts for a network's plan.
func For(ctx context.Context, store ledger.Store, network string) plan.Facts {
	return host{rtnl.Host, ctx, store, store.Network(network)}
}

type host struct {
	rtnl.Namespace
	ctx    context.Context
	store  ledger.Store
	stored *model.Network
}

func (h host) Stored() *model.Network              { return h.stored }
func (host) Uplink() (*model.Link, error)          { return hostnet.Uplink() }
func (host) LinkTo(addr netip.Addr) *model.Link    { return hostnet.LinkTo(addr) }
func (host) VLANs(index int) ([]model.VLAN, error) { return rtnl.VLANs(index) }
func (host) IsLocal(addr netip.Addr) bool          { return hostnet.IsLocal(addr) }
func (host) StrictReversePath(link string) bool    { return sysctl.StrictReversePath(link) }
func (host) StableMAC(link string) string          { return hostnet.StableMAC(link) }

// HasIPTables runs the command only for a network that has not used it yet.
func (h host) HasIPTables() bool {
	if h.stored != nil && h.stored.Backend == model.IPTables {
		return iptables.Installed()
	}
	return iptables.TakesExtensions(h.ctx)
}

// DefaultBackend is iptables unless that is known not to work.
func (h host) DefaultBackend() model.Backend {
	if !iptables.Installed() {
		return model.NFTables
	}
	probe := iptables.Usable
	if h.stored != nil && h.stored.Backend == model.IPTables {
		// Looking again is worth its cost only after a comparison that failed.
		if digest := h.store.Digest(); digest == nil || digest.Stamp != "" {
			return model.IPTables
		}
		probe = iptables.Legible
	}
	if works, err := probe(h.ctx); !works && err == nil {
		return model.NFTables
	}
	return model.IPTables
}
